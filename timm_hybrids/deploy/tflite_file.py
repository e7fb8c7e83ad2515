"""The LiteRT back end. A file takes one image at a time, as 1×H×W×C."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import HybridsError
from .backend import Conversion, OutputTensors, Written, require_extra
from .child import Child
from .graph import WeightLayer, aten, nodes_of, serialized
from .int8 import graph_of
from .int8_layer import GELU_SLOPE
from .ranks import without_topk
from .rounding import round_ahead
from .xnnpack import delegable

NAME = "LiteRT"
_MOST_JOINED = 10  # By one operator, in Micro.


def require_packages() -> None:
    require_extra("litert", "ai_edge_litert")
    if not find_spec("litert_torch") or not find_spec("ai_edge_quantizer"):
        raise HybridsError(
            "LiteRT's converter is not installed. The `litert` extra has it only on x86-64 Linux "
            "and on Apple silicon; export there, or in WSL, or choose .onnx."
        )


class _ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> OutputTensors:
        return self.model(images.permute(0, 3, 1, 2))


def _sigmoid_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Micro has no GELU. Written so, both factors fold into the layers on either side."""
    x = x * GELU_SLOPE
    return x * x.sigmoid() * (1 / GELU_SLOPE)


def _join_in_groups(parts: list[Tensor], dim: int = 0) -> Tensor:
    if len(parts) <= _MOST_JOINED:
        return torch.cat(parts, dim)
    dim %= parts[0].ndim
    groups = []
    for start in range(0, len(parts), _MOST_JOINED):
        # The added axis keeps the converter from merging the joins again.
        group = [part[..., None] for part in parts[start : start + _MOST_JOINED]]
        groups.append(torch.cat(group, dim).squeeze(-1))
    return torch.cat(groups, dim)


_FOR_MICRO: dict[object, Callable[..., Tensor]] = {
    aten.gelu.default: _sigmoid_gelu,
    aten.cat.default: _join_in_groups,
}


def _channels_last(batch: Tensor) -> np.ndarray:
    return batch.permute(0, 2, 3, 1).contiguous().numpy()


def _input_range(conversion: Conversion) -> tuple[float, float]:
    batches = [one for one in (conversion.example, conversion.calibration) if one is not None]
    low = min(float(batch.min()) for batch in batches)
    high = max(float(batch.max()) for batch in batches)
    # Otherwise pixels would fall halfway between two bytes, and be rounded up or down at random.
    stretch = 1.001 if low < 0 else 1
    return stretch * low, stretch * high


def convert(model: nn.Module, conversion: Conversion, path: Path) -> None:
    """Write a model as it is."""
    from . import kernel_rules, tflite_metadata
    from .tflite_graph import LiteGraph

    calibration = conversion.calibration
    content = Child("tflite_converter.py")(
        "convert",
        serialized(_ChannelsLast(model), conversion.example.permute(0, 2, 3, 1)),
        output_names=conversion.output_names,
        images=None if calibration is None else _channels_last(calibration),
        input_range=_input_range(conversion),
        float_head=conversion.float_head,
    )
    graph = LiteGraph.read(content)
    if conversion.for_micro:
        kernel_rules.mend(graph)
    if calibration is not None:
        graph.order_for_memory()
        graph.set_int8_versions()
    graph.name_only_the_ends()
    for name, text in conversion.metadata.items():
        graph.set_metadata(name, text.encode())
    if conversion.scaling is not None:
        description = tflite_metadata.describe(
            conversion.scaling, conversion.output_names, has_labels=bool(conversion.labels)
        )
        graph.set_metadata(tflite_metadata.NAME, description)
    content = graph.to_bytes()
    if conversion.scaling is not None and conversion.labels:
        content = tflite_metadata.with_labels(content, conversion.labels)
    path.write_bytes(content)


def write(conversion: Conversion, path: Path) -> Written:
    graph = graph_of(conversion)
    layers = len(nodes_of(graph, WeightLayer))
    if conversion.for_micro:
        for node in graph.graph.nodes:
            node.target = _FOR_MICRO.get(node.target, node.target)
    without_topk(graph)
    delegable(graph, own_layout=False)
    if conversion.calibration is not None:
        round_ahead(graph, conversion.calibration[:256])
    convert(graph, conversion, path)
    return Written(int8_layers=0 if conversion.calibration is None else layers, layers=layers)


@dataclass(frozen=True)
class Port:
    """A file's input, or one of its outputs. If it is int8, byte b stands for (b - zero) × step."""

    name: str
    shape: tuple[int, ...]
    dtype: type
    step: float
    zero: int

    def to_floats(self, array: np.ndarray) -> Tensor:
        values = torch.tensor(array)
        return (values.float() - self.zero) * self.step if self.step else values


def _port(details: dict) -> Port:
    step, zero = details["quantization"]
    shape = tuple(details["shape"].tolist())
    return Port(name=details["name"], shape=shape, dtype=details["dtype"], step=step, zero=zero)


class Runtime:
    """Takes and gives floats, whatever the file does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.child = Child("tflite_runner.py")
        ports = [_port(details) for details in self.child("ends", path, torch.get_num_threads())]
        self.input = ports[0]
        self.outputs = ports[1:]

    def to_input(self, batch: Tensor) -> np.ndarray:
        """N×C×H×W floats as the file takes them."""
        images = _channels_last(batch)
        if not self.input.step:
            return images
        as_bytes = np.rint(images / self.input.step) + self.input.zero
        return as_bytes.clip(-128, 127).astype(np.int8)

    def from_outputs(self, arrays: list[np.ndarray]) -> OutputTensors:
        return tuple(port.to_floats(one) for port, one in zip(self.outputs, arrays, strict=True))

    def __call__(self, batch: Tensor) -> OutputTensors:
        arrays = self.child("run", self.path, torch.get_num_threads(), self.to_input(batch))
        return self.from_outputs(arrays)
