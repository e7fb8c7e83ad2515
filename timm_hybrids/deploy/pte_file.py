"""The ExecuTorch back end, with XNNPACK."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .graph import capture
from .int8 import Int8Layer, geometry, spell
from .quiet import quiet
from .ranges import Grid
from .xnnpack import delegable

NAME, PACKAGES = "ExecuTorch", ("executorch",)
NARROW_SUMS = False


def _snap(x: Tensor, grid: Grid) -> Tensor:
    operators, how = torch.ops.quantized_decomposed, (grid.step, grid.zero - 128, -128, 127, torch.int8)
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *how), *how)


class _Int8(nn.Module):
    """Quantise and dequantise around a layer, which the delegate turns into one integer kernel."""

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        self.geometry = geometry(layer.exact) if isinstance(layer.exact, nn.Conv2d) else None
        self.grid_in, self.grid_out = None if layer.fed_bytes else layer.grid_in, layer.grid_out
        zeros = torch.zeros(len(layer.steps), dtype=torch.int64)
        tensors = {
            "levels": layer.levels,
            "steps": layer.steps,
            "zeros": zeros,
            "bias": layer.bias,
            "scale": layer.scale,
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self: Any, x: Tensor) -> Tensor:
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(
            self.levels, self.steps, self.zeros, 0, -127, 127, torch.int8
        )
        x = _snap(x, self.grid_in) if self.grid_in else x
        x = F.conv2d(x, weight, self.bias, *self.geometry) if self.geometry else F.linear(x, weight, self.bias)
        x = _snap(x, self.grid_out)
        return x if self.scale is None else x * self.scale


def adapt_int8(model: fx.GraphModule) -> None:
    spell(model, _Int8)


def lower(program: torch.export.ExportedProgram, path: Path, metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Write a program as it is. Returns the operators that XNNPACK did not take."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(
        program,
        partitioner=[XnnpackPartitioner()],
        constant_methods=dict(metadata),
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    calls = [node.target for node in edge.exported_program().graph.nodes if node.op == "call_function"]
    with path.open("wb") as file:
        edge.to_executorch().write_to_file(file)
    return tuple(call.__name__ for call in calls if hasattr(call, "_schema"))


def write(model: nn.Module, example: Tensor, path: Path, metadata: Mapping[str, str]) -> tuple[str, ...]:
    """The file takes one image at a time: XNNPACK gets no reshape or slice of a tensor whose size may vary."""
    with quiet():
        import executorch.exir  # noqa: F401  It registers the quantised operators.

        graph = model if isinstance(model, fx.GraphModule) else capture(model, example)
        delegable(graph)
        program = torch.export.export(graph, (example[:1].clone(memory_format=torch.contiguous_format),))
        return lower(program, path, metadata)


class Runtime:
    def __init__(self, path: Path) -> None:
        with quiet(), redirect_stderr(io.StringIO()):  # It reports on the CPU when it starts its threads.
            from executorch.runtime import Runtime, Verification

            # From bytes, because Windows cannot rename a file that is open.
            self.program = Runtime.get().load_program(path.read_bytes(), verification=Verification.Minimal)
            self.method = self.program.load_method("forward")

    def __call__(self, batch: Tensor) -> Tensor:
        images = (image[None].clone(memory_format=torch.contiguous_format) for image in batch)
        return torch.cat([self.method.execute([image])[0] for image in images])
