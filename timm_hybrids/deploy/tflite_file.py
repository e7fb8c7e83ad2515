"""The LiteRT back end. A file takes one image at a time, as 1×H×W×C."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .backend import Job, Outputs, Written
from .child import Child
from .graph import aten, nodes_of, serialized
from .int8 import GELU_SLOPE, graph_of
from .ranks import without_topk
from .rounding import round_ahead
from .xnnpack import delegable

NAME, EXTRA, PACKAGES = "LiteRT", "litert", ("litert_torch", "ai_edge_litert", "ai_edge_quantizer")


class _ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Outputs:
        return self.model(images.permute(0, 3, 1, 2))


def _sigmoid_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Micro has no GELU. Written so, both factors fold into the layers on either side."""
    x = x * GELU_SLOPE
    return x * x.sigmoid() * (1 / GELU_SLOPE)


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Micro joins at most ten tensors at once. The added axis keeps the converter from merging the joins again."""
    if len(parts) <= 10:
        return torch.cat(parts, dim)
    tens = (
        [part[..., None] for part in parts[start : start + 10]]
        for start in range(0, len(parts), 10)
    )
    return torch.cat([torch.cat(ten, dim % parts[0].ndim).squeeze(-1) for ten in tens], dim)


_FOR_MICRO: dict[Any, Any] = {aten.gelu.default: _sigmoid_gelu, aten.cat.default: _cat}


def convert(model: nn.Module, job: Job, path: Path) -> None:
    """Write a model as it is."""
    span = [float(job.example.min()), float(job.example.max())]
    if (
        span[0] < 0
    ):  # Pixels would fall halfway between two bytes, and be rounded up or down at random.
        span = [1.001 * end for end in span]
    program = serialized(_ChannelsLast(model), job.example.permute(0, 2, 3, 1))
    images = (
        None
        if job.calibration is None
        else job.calibration.permute(0, 2, 3, 1).contiguous().numpy()
    )
    path.write_bytes(
        Child("tflite_converter.py")(
            "convert", program, job.outputs, dict(job.metadata), images, span
        )
    )


def write(job: Job, path: Path) -> Written:
    graph = graph_of(job)
    layers = len(list(nodes_of(graph, nn.Conv2d | nn.Linear)))
    for node in graph.graph.nodes if job.for_micro else ():
        node.target = _FOR_MICRO.get(node.target, node.target)
    without_topk(graph)
    delegable(graph, own_layout=False)
    if job.calibration is not None:
        round_ahead(graph, job.calibration[:256])
    convert(graph, job, path)
    return Written(0 if job.calibration is None else layers, layers)


class Runtime:
    """Takes and gives floats, whatever the file does."""

    def __init__(self, path: Path) -> None:
        self.path, self.child = path, Child("tflite_runner.py")
        self.input, self.outputs = self.child("ends", path, torch.get_num_threads())

    def to_input(self, batch: Tensor) -> np.ndarray:
        """N×C×H×W floats as the file takes them."""
        images, (step, zero) = (
            batch.permute(0, 2, 3, 1).contiguous().numpy(),
            self.input["quantization"],
        )
        return (np.rint(images / step) + zero).clip(-128, 127).astype(np.int8) if step else images

    def from_outputs(self, arrays: list[np.ndarray]) -> Outputs:
        grids = (output["quantization"] for output in self.outputs)
        return tuple(
            (torch.tensor(array).float() - zero) * step if step else torch.tensor(array)
            for array, (step, zero) in zip(arrays, grids, strict=True)
        )

    def __call__(self, batch: Tensor) -> Outputs:
        return self.from_outputs(
            self.child("run", self.path, torch.get_num_threads(), self.to_input(batch))
        )
