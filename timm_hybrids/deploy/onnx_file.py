"""The ONNX back end."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..errors import HybridsError
from .graph import aten, module_at, only_reader
from .int8 import Int8Layer, geometry, spell
from .quiet import quiet
from .relayout import plain_attention

NAME, PACKAGES = "ONNX Runtime", ("onnx", "onnxscript", "onnxruntime")
NARROW_SUMS = True
# Protocol buffers end at 2 GiB, and the graph needs some of that.
MAX_WEIGHT_BYTES = 2**31 - 2**25


def require_room(weight_bytes: int) -> None:
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise HybridsError(
            f"The weights take {weight_bytes / 2**30:.1f} GiB, and an ONNX file holds under 2 GiB; export in int8 or "
            "to .pte, or call torch.onnx.export with external_data=True."
        )


def _operator(name: str, x: Tensor, *inputs: Tensor, dtype: torch.dtype, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, (x, *inputs), attributes, dtype=dtype, shape=x.shape)


class _Int8Conv(nn.Module):
    """Quantise and dequantise around a convolution, which runtimes turn into one integer kernel."""

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        linear = isinstance(layer.exact, nn.Linear)
        self.fed_bytes, self.geometry = layer.fed_bytes and not linear, () if linear else geometry(layer.exact)
        bias_steps = layer.steps * layer.grid_in.step
        tensors = {
            "weight": layer.levels[..., None, None] if linear else layer.levels,
            "weight_steps": layer.steps,
            "weight_zeros": torch.zeros(len(layer.steps), dtype=torch.int8),
            "bias": (layer.bias / bias_steps).round().int(),
            "bias_steps": bias_steps,
            "scale": layer.scale,
        }
        for side, grid in (("in", layer.grid_in), ("out", layer.grid_out)):
            tensors[f"step_{side}"] = torch.tensor(grid.step)
            tensors[f"zero_{side}"] = torch.tensor(grid.zero, dtype=torch.uint8)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def _snap(self, x: Tensor, *grid: Any) -> Tensor:
        as_bytes = _operator("QuantizeLinear", x, *grid, dtype=torch.uint8)
        return _operator("DequantizeLinear", as_bytes, *grid, dtype=torch.float32)

    def forward(self: Any, x: Tensor) -> Tensor:
        by_row: dict[str, Any] = {"dtype": torch.float32, "axis": 0}
        weight = _operator("DequantizeLinear", self.weight, self.weight_steps, self.weight_zeros, **by_row)
        bias = _operator("DequantizeLinear", self.bias, self.bias_steps, **by_row)
        x = x if self.fed_bytes else self._snap(x, self.step_in, self.zero_in)
        x = self._snap(F.conv2d(x, weight, bias, *self.geometry), self.step_out, self.zero_out)
        return x if self.scale is None else x * self.scale


class _OnTokens(nn.Sequential):
    """Linear layers as 1×1 convolutions, whose integer kernel is the faster one and adds the bias itself.

    That kernel works channels-last, so ONNX Runtime cancels these transposes.
    """

    def forward(self, x: Tensor) -> Tensor:
        grid = x if x.ndim == 4 else x.reshape(-1, x.shape[1:-1].numel(), 1, x.shape[-1])
        y = super().forward(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return y if x.ndim == 4 else y.reshape(-1, *x.shape[1:-1], y.shape[-1])


def adapt_int8(model: fx.GraphModule) -> None:
    """Rewrite a quantised graph in place, in the operators that the runtimes are fastest with."""
    spell(model, lambda layer: _OnTokens(_Int8Conv(layer)) if isinstance(layer.exact, nn.Linear) else _Int8Conv(layer))
    for node in list(model.graph.nodes):
        if node.target is aten.scaled_dot_product_attention.default:
            node.target = plain_attention
        elif node.target is aten.gelu.default:
            node.kwargs = {"approximate": "tanh"}  # It differs by under 0.0005, far less than a byte's step.
            source, reader = node.all_input_nodes[0], only_reader(node)
            before, after = module_at(model, source), module_at(model, reader)
            alone = len(source.users) == len(node.users) == 1
            if reader and alone and isinstance(before, _OnTokens) and isinstance(after, _OnTokens):
                # A whole MLP between one pair of transposes, since OpenVINO does not cancel them.
                model.set_submodule(str(reader.target), _OnTokens(*before, nn.GELU("tanh"), *after))
                node.replace_all_uses_with(source.all_input_nodes[0])
    model.graph.eliminate_dead_code()
    model.delete_all_unused_submodules()
    model.eval().recompile()


def write(model: nn.Module, example: Tensor, path: Path, metadata: Mapping[str, str]) -> tuple[str, ...]:
    """The file takes any batch size, and bytes of any height, width and number of channels."""
    require_room(sum(tensor.nbytes for tensor in model.state_dict().values()))
    axes = ("batch", "height", "width", "channels") if example.dtype == torch.uint8 else ("batch",)
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["output"]}
    with quiet():
        program = torch.onnx.export(model, (example,), dynamic_shapes=(dict(enumerate(axes)),), verbose=False, **names)
        assert program is not None
        for node in program.model.graph:  # The exporter's stack traces hold local paths.
            node.metadata_props.clear()
        program.model.metadata_props.update(metadata)
        program.save(path, external_data=False)
    return ()


class Runtime:
    def __init__(self, path: Path) -> None:
        with quiet():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
            options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch runs in between.
            # From bytes, because Windows cannot rename a file that is open.
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"images": batch.contiguous().numpy()})[0])
