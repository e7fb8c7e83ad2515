"""The ExecuTorch back end, with XNNPACK."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # It registers the quantised operators that ExecuTorch reads.
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import Job, Outputs, Written
from .child import Child
from .graph import serialized
from .int8 import Int8Layer, geometry, lowered
from .ranges import Grid
from .xnnpack import delegable

NAME, EXTRA, PACKAGES = "ExecuTorch", "executorch", ("executorch",)


def _snap(x: Tensor, grid: Grid) -> Tensor:
    operators, how = (
        torch.ops.quantized_decomposed,
        (grid.step, grid.zero - 128, -128, 127, torch.int8),
    )
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *how), *how)


class _Int8(nn.Module):
    """Quantise and dequantise around a layer, which the delegate turns into one integer kernel."""

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        self.geometry = geometry(layer.exact) if isinstance(layer.exact, nn.Conv2d) else None
        self.grid_in, self.grid_out = None if layer.fed_bytes else layer.grid_in, layer.grid_out
        zeros = torch.zeros(len(layer.steps), dtype=torch.int64)
        tensors = dict(levels=layer.levels, steps=layer.steps, zeros=zeros, bias=layer.bias)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self: Any, x: Tensor) -> Tensor:
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(
            self.levels, self.steps, self.zeros, 0, -127, 127, torch.int8
        )
        x = _snap(x, self.grid_in) if self.grid_in else x
        x = (
            F.conv2d(x, weight, self.bias, *self.geometry)
            if self.geometry
            else F.linear(x, weight, self.bias)
        )
        return _snap(x, self.grid_out)


def write(job: Job, path: Path) -> Written:
    """The file takes one image at a time: XNNPACK gets no reshape or slice of a tensor whose size may vary."""
    graph, written = lowered(job, _Int8, for_onnx=False)
    delegable(graph)
    content, undelegated = Child("pte_converter.py")(
        "lower", serialized(graph, job.example), dict(job.metadata)
    )
    path.write_bytes(content)
    return replace(written, undelegated=undelegated)


class Runtime:
    def __init__(self, path: Path) -> None:
        self.path, self.child = path, Child("pte_converter.py")

    def __call__(self, batch: Tensor) -> Outputs:
        return tuple(map(torch.from_numpy, self.child("run", self.path, batch.numpy())))
