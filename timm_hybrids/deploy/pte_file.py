"""The ExecuTorch back end, with XNNPACK."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import Job, Outputs, Written
from .graph import capture
from .int8 import Int8Layer, geometry, int8_graph, spell
from .ranges import Grid
from .xnnpack import delegable

NAME, EXTRA, PACKAGES = "ExecuTorch", "executorch", ("executorch",)
_ONE_AT_A_TIME = threading.Lock()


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


@contextmanager
def contained() -> Iterator[None]:
    """ExecuTorch's imports configure the root logger and add warning filters, and its passes warn of themselves."""
    root = logging.getLogger()
    with _ONE_AT_A_TIME, ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.disable, root.manager.disable)
        undo.callback(root.setLevel, root.level)
        undo.callback(setattr, root, "handlers", list(root.handlers))
        logging.disable(logging.CRITICAL)
        yield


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


def write(job: Job, path: Path) -> Written:
    """The file takes one image at a time: XNNPACK gets no reshape or slice of a tensor whose size may vary."""
    if job.calibration is None:
        graph, written = capture(job.model, job.example), Written()
    else:
        graph, written = int8_graph(job, job.calibration, for_onnx=False)
        spell(graph, _Int8)
    delegable(graph)
    with contained():
        import executorch.exir  # noqa: F401  It registers the quantised operators.

        program = torch.export.export(graph, (job.example[:1].clone(memory_format=torch.contiguous_format),))
        return replace(written, undelegated=lower(program, path, job.metadata))


class Runtime:
    def __init__(self, path: Path) -> None:
        with contained(), redirect_stderr(io.StringIO()):  # It reports on the CPU when it starts its threads.
            from executorch.runtime import Runtime, Verification

            # From bytes, because Windows cannot rename a file that is open.
            self.program = Runtime.get().load_program(path.read_bytes(), verification=Verification.Minimal)
            self.method = self.program.load_method("forward")

    def __call__(self, batch: Tensor) -> Outputs:
        images = (image[None].clone(memory_format=torch.contiguous_format) for image in batch)
        return tuple(map(torch.cat, zip(*(self.method.execute([image]) for image in images), strict=True)))
