"""The ONNX back end."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..errors import HybridsError
from .backend import Job, Outputs, Written
from .graph import aten, nodes_of
from .int8 import GATE, GELU_SLOPE, Int8Layer, geometry, lowered
from .ranges import Grid
from .relayout import plain_operators
from .resize import pixel_dtype
from .skips import Int8Skip

NAME, EXTRA, PACKAGES = "ONNX Runtime", "export", ("onnx", "onnxscript", "onnxruntime")
OPSET = 20  # The first with GELU, and the last that ONNX Runtime 1.17 reads.
# ONNX Runtime reads this once, when it starts. Without it, it reports usage to its publisher.
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
# Protocol buffers end at 2 GiB, and the graph needs some of that.
MAX_WEIGHT_BYTES = 2**31 - 2**25


def _require_room(weight_bytes: int) -> None:
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise HybridsError(
            f"The weights take {weight_bytes / 2**30:.1f} GiB, and an ONNX file holds under 2 GiB; export in int8 or "
            "to .pte, or call torch.onnx.export with external_data=True."
        )


def _operator(
    name: str, x: Tensor, *inputs: Tensor, dtype: torch.dtype, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(name, (x, *inputs), attributes, dtype=dtype, shape=x.shape)


def _snap(x: Tensor, *grid: Any, order: Sequence[int] | None = None) -> Tensor:
    as_bytes = _operator("QuantizeLinear", x, *grid, dtype=torch.uint8)
    return _operator(
        "DequantizeLinear",
        as_bytes.permute(*order) if order else as_bytes,
        *grid,
        dtype=torch.float32,
    )


class _Snap(nn.Module):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.step, self.zero = (
            nn.Buffer(torch.tensor(grid.step)),
            nn.Buffer(torch.tensor(grid.zero, dtype=torch.uint8)),
        )

    def forward(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        return _snap(x, self.step, self.zero, order=order)


def _spell_skips(graph: fx.GraphModule) -> None:
    """A transpose after one moves onto its bytes, or ONNX Runtime would go through floats there."""
    for call, skip in nodes_of(graph, Int8Skip):
        graph.set_submodule(str(call.target), _Snap(skip.grid) if skip.active else nn.Identity())
        if (
            skip.active
            and len(call.users) == 1
            and (reader := next(iter(call.users))).target is aten.permute.default
        ):
            call.args += reader.args[1:]
            call.meta = reader.meta
            reader.replace_all_uses_with(call)
            graph.graph.erase_node(reader)


class _Int8Conv(nn.Module):
    """Quantise and dequantise around a convolution, which runtimes turn into one integer kernel."""

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        linear = isinstance(layer.exact, nn.Linear)
        self.fed_bytes, self.geometry = (
            layer.fed_bytes and not linear,
            () if linear else geometry(layer.exact),
        )
        bias_steps = layer.steps * layer.grid_in.step
        tensors: dict[str, Tensor | None] = {
            "weight": layer.levels[..., None, None] if linear else layer.levels,
            "weight_steps": layer.steps,
            "weight_zeros": torch.zeros(len(layer.steps), dtype=torch.int8),
            "bias": (layer.bias / bias_steps).round().int(),
            "bias_steps": bias_steps,
        }
        tensors["step_steep"] = (
            torch.tensor(layer.grid_out.step * GELU_SLOPE) if layer.gelu else None
        )
        for side, grid in (("in", layer.grid_in), ("out", layer.grid_out), ("gate", GATE)):
            tensors[f"step_{side}"] = torch.tensor(grid.step)
            tensors[f"zero_{side}"] = torch.tensor(grid.zero, dtype=torch.uint8)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self: Any, x: Tensor) -> Tensor:
        by_row: dict[str, Any] = {"dtype": torch.float32, "axis": 0}
        weight = _operator(
            "DequantizeLinear", self.weight, self.weight_steps, self.weight_zeros, **by_row
        )
        bias = _operator("DequantizeLinear", self.bias, self.bias_steps, **by_row)
        x = x if self.fed_bytes else _snap(x, self.step_in, self.zero_in)
        x = F.conv2d(x, weight, bias, *self.geometry)
        as_bytes = _operator("QuantizeLinear", x, self.step_out, self.zero_out, dtype=torch.uint8)
        x = _operator(
            "DequantizeLinear", as_bytes, self.step_out, self.zero_out, dtype=torch.float32
        )
        if self.step_steep is not None:  # The same bytes with a longer step, which saves a product.
            steep = _operator(
                "DequantizeLinear", as_bytes, self.step_steep, self.zero_out, dtype=torch.float32
            )
            return x * _snap(steep.sigmoid(), self.step_gate, self.zero_gate)
        return x


class _OnTokens(nn.Sequential):
    """Linear layers as 1×1 convolutions, whose integer kernel is the faster one and adds the bias itself.

    That kernel works channels-last, so ONNX Runtime cancels these transposes.
    """

    def forward(self, x: Tensor) -> Tensor:
        grid = x if x.ndim == 4 else x.reshape(-1, x.shape[1:-1].numel(), 1, x.shape[-1])
        y = super().forward(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return y if x.ndim == 4 else y.reshape(-1, *x.shape[1:-1], y.shape[-1])


def _in_operators(layer: Int8Layer) -> nn.Module:
    return _OnTokens(_Int8Conv(layer)) if isinstance(layer.exact, nn.Linear) else _Int8Conv(layer)


def _add_tiny(x: Tensor, eps: float) -> Tensor:
    """The exporter's optimiser would take `eps` for zero and drop it, and a blank image would then give 0 / 0."""
    return (x * 2**40 + eps * 2**40) * 2**-40


def write(job: Job, path: Path) -> Written:
    """The file takes any batch size and, with `job.resize`, any height, width and number of channels."""
    import onnx

    from .onnx_shapes import drop_shape_arithmetic

    graph, written = lowered(job, _in_operators, for_onnx=True)
    _spell_skips(graph)
    for call in graph.graph.nodes:
        if (
            call.target is aten.add.Tensor
            and isinstance(call.args[1], float)
            and 0 < call.args[1] < 1e-7
        ):
            call.target = _add_tiny
    plain_operators(graph)
    model: nn.Module = graph.eval()
    example, axes = job.example, ["batch"]
    _require_room(sum(tensor.nbytes for tensor in model.state_dict().values()))
    if job.resize:
        model = nn.Sequential(job.resize, model).eval()
        example = torch.zeros(2, 5, 7, 3, dtype=pixel_dtype(job.resize.preprocessing))
        axes += ["height", "width", "channels"]
    program = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=job.outputs,
        opset_version=OPSET,
        dynamic_shapes=(dict(enumerate(axes)),),
        verbose=False,
    )
    assert program is not None
    drop_shape_arithmetic(program.model)
    for node in program.model.graph:  # The exporter's stack traces hold local paths.
        node.metadata_props.clear()
    program.model.metadata_props.update(job.metadata)
    program.model.ir_version = onnx.helper.find_min_ir_version_for(
        [onnx.helper.make_opsetid("", OPSET)]
    )
    program.save(path, external_data=False)
    return written


class Runtime:
    def __init__(self, path: Path) -> None:
        with ExitStack() as undo:
            if _NO_TELEMETRY not in os.environ:
                os.environ[_NO_TELEMETRY] = "1"
                undo.callback(os.environ.pop, _NO_TELEMETRY, None)
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
            options.add_session_config_entry(
                "session.force_spinning_stop", "1"
            )  # PyTorch runs in between.
            # From bytes, because Windows cannot rename a file that is open.
            self.session = onnxruntime.InferenceSession(
                path.read_bytes(), options, providers=["CPUExecutionProvider"]
            )

    def __call__(self, batch: Tensor) -> Outputs:
        return tuple(
            map(torch.from_numpy, self.session.run(None, {"images": batch.contiguous().numpy()}))
        )
