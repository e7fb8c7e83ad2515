"""The ExecuTorch back end, with XNNPACK."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import Conversion, OutputTensors, Written, require_extra
from .child import Child
from .graph import serialized
from .int8 import lowered
from .int8_layer import Grid, Int8Layer
from .xnnpack import delegable

NAME = "ExecuTorch"


def require_packages() -> None:
    require_extra("executorch", "executorch")


def _snap(x: Tensor, grid: Grid) -> Tensor:
    operators = torch.ops.quantized_decomposed
    signed_grid = (grid.step, grid.zero - 128, -128, 127, torch.int8)
    as_bytes = operators.quantize_per_tensor(x, *signed_grid)
    return operators.dequantize_per_tensor(as_bytes, *signed_grid)


class _Int8(nn.Module):
    """Quantise and dequantise around a layer, which the delegate turns into one integer kernel."""

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        # This registers the operators that ExecuTorch reads. No public module of torch does.
        import_module("torch.ao.quantization.fx._decomposed")
        exact = layer.exact
        self.geometry: tuple | None = None
        if isinstance(exact, nn.Conv2d):
            self.geometry = (exact.stride, exact.padding, exact.dilation, exact.groups)
        self.grid_in = None if layer.fed_bytes else layer.grid_in
        self.grid_out = layer.grid_out
        self.gelu = layer.activation == "gelu"
        self.integers = nn.Buffer(layer.weights.integers)
        self.steps = nn.Buffer(layer.weights.steps)
        self.zeros = nn.Buffer(torch.zeros(len(self.steps), dtype=torch.int64))
        self.bias = nn.Buffer(layer.weights.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(
            self.integers, self.steps, self.zeros, 0, -127, 127, torch.int8
        )
        if self.grid_in is not None:
            x = _snap(x, self.grid_in)
        if self.geometry is None:
            x = F.linear(x, weight, self.bias)
        else:
            x = F.conv2d(x, weight, self.bias, *self.geometry)
        x = _snap(x, self.grid_out)
        return F.gelu(x) if self.gelu else x


def write(conversion: Conversion, path: Path) -> Written:
    """The file takes one image at a time, since XNNPACK reshapes only tensors of a fixed size."""
    graph, written = lowered(conversion, _Int8, for_onnx=False)
    delegable(graph)
    program = serialized(graph, conversion.example)
    content, undelegated = Child("pte_converter.py")("lower", program, dict(conversion.metadata))
    path.write_bytes(content)
    return replace(written, undelegated=undelegated)


class Runtime:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.child = Child("pte_converter.py")

    def __call__(self, batch: Tensor) -> OutputTensors:
        arrays = self.child("run", self.path, batch.numpy())
        return tuple(torch.from_numpy(array) for array in arrays)
