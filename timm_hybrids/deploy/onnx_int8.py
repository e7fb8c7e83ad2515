"""int8 in ONNX: a layer between quantising and dequantising, which runtimes make one kernel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .graph import arguments, aten, calls_of, nodes_of, respell
from .int8_layer import GELU_SLOPE, SIGMOID_GRID, Grid, Int8Layer
from .skips import Int8Skip


def _operator(name: str, *inputs: Tensor, dtype: torch.dtype, **attributes: int) -> Tensor:
    """An ONNX operator whose output has the shape of its first input."""
    return torch.onnx.ops.symbolic(name, inputs, {**attributes}, dtype=dtype, shape=inputs[0].shape)


class _Bytes(nn.Module):
    """The way onto a grid and back."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.step = nn.Buffer(torch.tensor(grid.step))
        self.zero = nn.Buffer(torch.tensor(grid.zero, dtype=torch.uint8))

    def quantize(self, x: Tensor) -> Tensor:
        return _operator("QuantizeLinear", x, self.step, self.zero, dtype=torch.uint8)

    def dequantize(self, x: Tensor) -> Tensor:
        return _operator("DequantizeLinear", x, self.step, self.zero, dtype=torch.float32)

    def forward(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        as_bytes = self.quantize(x)
        return self.dequantize(as_bytes.permute(*order) if order else as_bytes)


class _SigmoidGate(nn.Module):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        # The same bytes with a longer step, which saves a product.
        self.steep = _Bytes(Grid(step=grid.step * GELU_SLOPE, zero=grid.zero))
        self.gate = _Bytes(SIGMOID_GRID)

    def forward(self, as_bytes: Tensor) -> Tensor:
        return self.gate(self.steep.dequantize(as_bytes).sigmoid())


class _RampGate(nn.Module):
    def __init__(self, ramp_bytes: int) -> None:
        super().__init__()
        self.bottom = nn.Buffer(torch.tensor(0, dtype=torch.uint8))
        self.top = nn.Buffer(torch.tensor(min(ramp_bytes, 255), dtype=torch.uint8))
        self.gate = _Bytes(Grid(step=1 / ramp_bytes, zero=0))

    def forward(self, as_bytes: Tensor) -> Tensor:
        clipped = _operator("Clip", as_bytes, self.bottom, self.top, dtype=torch.uint8)
        return self.gate.dequantize(clipped)


class _Int8Pointwise(nn.Module):
    """A 1×1 convolution. Subclasses give `convolve`, and the weights in the shape that it wants."""

    def __init__(self, layer: Int8Layer, integers: Tensor) -> None:
        super().__init__()
        self.input = _Bytes(layer.grid_in)
        self.weight = nn.Buffer(integers.contiguous())
        self.weight_steps = nn.Buffer(layer.weights.steps)
        self.weight_zeros = nn.Buffer(torch.zeros(len(integers), dtype=torch.int8))
        self.bias_steps = nn.Buffer(layer.weights.steps * layer.grid_in.step)
        self.bias = nn.Buffer((layer.weights.bias / self.bias_steps).round().int())
        self.output = _Bytes(layer.grid_out)
        self.gelu = layer.activation == "gelu"
        self.gate: nn.Module | None = None
        if layer.ramp_bytes is not None:
            self.gate = _RampGate(layer.ramp_bytes)
        elif layer.gated:
            self.gate = _SigmoidGate(layer.grid_out)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(self.input(x), weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = _by_row(self.weight, self.weight_steps, self.weight_zeros)
        bias = _by_row(self.bias, self.bias_steps)
        as_bytes = self.output.quantize(self.convolve(x, weight, bias))
        x = self.output.dequantize(as_bytes)
        if self.gate is not None:
            return x * self.gate(as_bytes)
        return F.gelu(x) if self.gelu else x


def _by_row(integers: Tensor, *grid: Tensor) -> Tensor:
    return _operator("DequantizeLinear", integers, *grid, dtype=torch.float32, axis=0)


class _Int8Conv(_Int8Pointwise):
    def __init__(self, layer: Int8Layer) -> None:
        super().__init__(layer, layer.weights.integers)
        conv = layer.exact
        self.geometry: tuple = (conv.stride, conv.padding, conv.dilation, conv.groups)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(self.input(x), weight, bias, *self.geometry)


class _Int8Patches(_Int8Pointwise):
    """A patch embedding that reads the image where it lies, with no transpose.

    The fast integer kernel wants channels last, and four of them at least. So a row of a patch
    stands in for the channels, and dilation finds the patch's other rows and colours.
    """

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__(layer, layer.weights.integers.permute(0, 3, 1, 2))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        _, patch_width, colours, patch_height = weight.shape
        rows = x.shape[2] // patch_height
        columns = x.shape[3] // patch_width
        shape = (-1, colours * rows, patch_height * columns, patch_width)
        as_bytes = self.input.quantize(x).reshape(shape).permute(0, 3, 1, 2)
        return F.conv2d(self.input.dequantize(as_bytes), weight, bias, dilation=(rows, columns))


class _Int8Linear(_Int8Pointwise):
    """As a 1×1 convolution, whose integer kernel is the faster one and adds the bias itself.

    That kernel works channels-last, so ONNX Runtime cancels these transposes.
    """

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__(layer, layer.weights.integers[..., None, None])

    def forward(self, x: Tensor) -> Tensor:
        token_axes = x.shape[1:-1]
        grid = x if x.ndim == 4 else x.reshape(-1, token_axes.numel(), 1, x.shape[-1])
        y = super().forward(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return y if x.ndim == 4 else y.reshape(-1, *token_axes, y.shape[-1])


def spell_layer(layer: Int8Layer) -> nn.Module:
    if isinstance(layer.exact, nn.Linear):
        return _Int8Linear(layer)
    return _Int8Patches(layer) if layer.embeds_patches else _Int8Conv(layer)


def spell_skips(model: fx.GraphModule) -> None:
    for call, skip in nodes_of(model, Int8Skip):
        model.set_submodule(str(call.target), _Bytes(skip.grid) if skip.active else nn.Identity())
        reader, *others = call.users
        # A transpose moves onto the bytes, or ONNX Runtime would go through floats there.
        if skip.active and not others and reader.target is aten.permute.default:
            call.args += reader.args[1:]
            call.meta = reader.meta
            reader.replace_all_uses_with(call)
            model.graph.erase_node(reader)


def _mean_of_cells(x: Tensor) -> Tensor:
    _, height, width, channels = x.shape
    shares = torch.full((1, height * width), 1 / (height * width))
    return (shares @ x.reshape(-1, height * width, channels)).reshape(-1, 1, 1, channels)


def means_as_products(model: fx.GraphModule) -> None:
    """ONNX Runtime's own mean over the cells of a channels-last map is several times slower."""
    for node in calls_of(model, aten.mean.dim):
        source, axes, keeps_axes = arguments(node)[:3]
        if axes == [1, 2] and keeps_axes and len(source.meta.get("sides", ())) == 3:
            respell(node, _mean_of_cells, source)


def _add_by_rows(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.repeat(*x.shape[2:4], 1)


def _multiply_by_rows(tokens: Tensor, window: Tensor) -> Tensor:
    repeated = torch.cat([tokens] * window.shape[2], 3)
    return repeated * window.repeat(1, tokens.shape[2], 1, 1)


def _constant_operand(model: fx.GraphModule, node: fx.Node) -> Tensor | None:
    """The second operand of a sum or product of five axes, if it is a constant."""
    operands = node.all_input_nodes
    if len(node.meta.get("sides", ())) != 4 or len(operands) != 2 or node.kwargs:
        return None
    return model.get_buffer(str(operands[1].target)) if operands[1].op == "get_attr" else None


def propagate_by_rows(model: fx.GraphModule) -> None:
    """EdgeViT's local propagation on whole rows, since broadcasting costs a call for each cell."""
    for node in calls_of(model, aten.mul.Tensor):
        window = _constant_operand(model, node)
        if window is None:
            continue
        rate, columns, _, channels = node.meta["sides"]
        spreads_tokens = node.all_input_nodes[0].meta["sides"] == (1, columns, 1, channels)
        if spreads_tokens and window.shape == (rate, 1, rate, channels):
            respell(node, _multiply_by_rows, *node.all_input_nodes)
    for node in calls_of(model, aten.add.Tensor):
        bias = _constant_operand(model, node)
        if bias is not None and bias.ndim == 1:
            respell(node, _add_by_rows, *node.all_input_nodes)


def drop_empty_shifts(model: fx.GraphModule) -> None:
    for _, norm in nodes_of(model, nn.LayerNorm):
        if not norm.bias.any():
            norm.bias = None
