"""Residual sums in bytes, which saves ONNX Runtime the way to floats and back."""

from typing import Any

from torch import Tensor, fx, nn

from .graph import aten, nodes_of, run_watched
from .int8_layer import Grid, Int8Layer, Span


class Int8Skip(nn.Module):
    """Puts the residual stream on a grid. While not `active`, it does nothing."""

    def __init__(self, grid: Grid | None) -> None:
        super().__init__()
        self.given_grid = grid
        self.span = Span()
        self.active = False

    @property
    def grid(self) -> Grid:
        return self.given_grid or self.span.grid()

    def forward(self, x: Tensor) -> Tensor:
        return self.grid.snap(x) if self.active else x


def _unpermuted(node: Any) -> Any:
    while getattr(node, "target", None) is aten.permute.default:
        node = node.args[0]
    return node


def _stream_before(
    end: fx.Node, layers: dict[fx.Node, Int8Layer], grids: dict[fx.Node, Grid]
) -> list[fx.Node]:
    """The stream, back to where it last was on a grid. Empty unless only layers add to it."""
    stream = [end]
    node = end
    while node.target is aten.add.Tensor and _unpermuted(node.args[1]) in layers:
        node = _unpermuted(node.args[0])
        stream.append(node)
        if node in grids:
            return stream
    return []


def add_skips(model: fx.GraphModule, images: Tensor) -> None:
    """Put an inactive `Int8Skip` on each side of the sums between int8 layers.

    Where a layer reads or writes the stream, the skip takes that layer's grid.
    """
    layers = dict(nodes_of(model, Int8Layer))
    read = {_unpermuted(node.args[0]): layer.grid_in for node, layer in layers.items()}
    written = {node: layer.grid_out for node, layer in layers.items() if not layer.activation}
    grids = written | read
    stream = [node for end in read for node in _stream_before(end, layers, grids)]
    skips = {node: Int8Skip(grids.get(node)) for node in stream}
    for node, skip in skips.items():
        name = f"{node.name}_skip"
        model.add_module(name, skip)
        with model.graph.inserting_after(node):
            call = model.graph.call_module(name)
        node.replace_all_uses_with(call, propagate_meta=True)
        call.args = (node,)
    model.recompile()
    unmeasured = [skip for skip in skips.values() if skip.given_grid is None]
    if unmeasured:
        run_watched(model, images, unmeasured, lambda skip, x, _: skip.span.add(x))


def sums_in_bytes(model: fx.GraphModule) -> bool:
    return any(skip.active for _, skip in nodes_of(model, Int8Skip))
