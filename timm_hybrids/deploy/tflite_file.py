"""The LiteRT back end. A file takes one image at a time, as 1×H×W×C."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..errors import HybridsError
from .backend import Job, Outputs, Written
from .child import run_script
from .equalize import equalize
from .graph import aten, capture, nodes_of
from .int8 import GELU_SLOPE
from .relayout import unfold_skips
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


def _for_micro(graph: fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        if node.target is aten.gelu.default:
            node.target = _sigmoid_gelu
    graph.recompile()


def convert(model: nn.Module, job: Job, path: Path) -> None:
    """Write a model as it is."""
    example = job.example[:1].permute(0, 2, 3, 1).contiguous()
    span = [float(job.example.min()), float(job.example.max())]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.export.save(torch.export.export(_ChannelsLast(model), (example,)), folder / "program.pt2")
        settings = {"outputs": job.outputs, "metadata": dict(job.metadata), "input_range": span}
        (folder / "job.json").write_text(json.dumps(settings), encoding="utf-8")
        if job.calibration is not None:
            np.save(folder / "calibration.npy", job.calibration.permute(0, 2, 3, 1).contiguous().numpy())
        if failure := run_script("tflite_converter.py", folder):
            raise HybridsError(f"This model cannot be exported for {NAME}: {failure}")
        path.write_bytes((folder / "model.tflite").read_bytes())


def write(job: Job, path: Path) -> Written:
    if job.calibration is not None:
        unfold_skips(job.model)
    graph = capture(job.model, job.example)
    layers = len(list(nodes_of(graph, nn.Conv2d | nn.Linear)))
    if job.calibration is not None:
        equalize(graph, job.calibration)
    if job.for_micro:
        _for_micro(graph)
    delegable(graph, own_layout=False)
    convert(graph, job, path)
    return Written(0 if job.calibration is None else layers, layers)


class Runtime:
    """Takes and gives floats, whatever the file does."""

    def __init__(self, path: Path) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(model_content=path.read_bytes(), num_threads=torch.get_num_threads())
        self.interpreter.allocate_tensors()
        (self.input,), self.outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()

    def to_input(self, batch: Tensor) -> np.ndarray:
        """N×C×H×W floats as the file takes them."""
        images, (step, zero) = batch.permute(0, 2, 3, 1).contiguous().numpy(), self.input["quantization"]
        return (np.rint(images / step) + zero).clip(-128, 127).astype(np.int8) if step else images

    def from_outputs(self, arrays: list[np.ndarray]) -> Outputs:
        grids = (output["quantization"] for output in self.outputs)
        return tuple(
            (torch.tensor(array).float() - zero) * step if step else torch.tensor(array)
            for array, (step, zero) in zip(arrays, grids, strict=True)
        )

    def __call__(self, batch: Tensor) -> Outputs:
        rows = []
        for image in self.to_input(batch):
            self.interpreter.set_tensor(self.input["index"], image[None])
            self.interpreter.invoke()
            rows.append([self.interpreter.get_tensor(output["index"]) for output in self.outputs])
        return self.from_outputs([np.concatenate(column) for column in zip(*rows, strict=True)])
