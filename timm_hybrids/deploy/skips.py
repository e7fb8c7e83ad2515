"""Residual sums in bytes, which saves ONNX Runtime the way to floats and back."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from .graph import aten, run_watched
from .ranges import Grid


class Int8Skip(nn.Module):
    """Puts the residual stream on a grid: that of the int8 layer that reads it there, if one does."""

    def __init__(self, reader: Any) -> None:
        super().__init__()
        self.reader, self.active, self.low, self.high = reader, False, 0.0, 0.0

    @property
    def grid(self) -> Grid:
        return self.reader.grid_in if self.reader else Grid.over(self.low, self.high)

    def forward(self, x: Tensor) -> Tensor:
        return self.grid.snap(x) if self.active else x


def _unpermuted(node: Any) -> Any:
    return (
        _unpermuted(node.args[0]) if getattr(node, "target", None) is aten.permute.default else node
    )


def _sums_up_to(
    end: fx.Node, layers: Mapping[fx.Node, Any], readers: Mapping[fx.Node, Any]
) -> list[fx.Node]:
    """The stream, back to where an int8 layer last read it. Empty unless only int8 layers add to it in between."""
    stream: list[Any] = [end]
    while (
        getattr(node := stream[-1], "target", None) is aten.add.Tensor
        and _unpermuted(node.args[1]) in layers
    ):
        stream.append(_unpermuted(node.args[0]))
        if stream[-1] in readers:
            return stream
    return []


def _observe(skip: Any, x: Tensor, _: Tensor) -> None:
    skip.low, skip.high = min(skip.low, float(x.min())), max(skip.high, float(x.max()))


def add_skips(
    model: fx.GraphModule, layers: Mapping[fx.Node, Any], images: Tensor
) -> list[Int8Skip]:
    """Put an inactive `Int8Skip` on each side of the sums between these int8 layers."""
    readers = {_unpermuted(node.args[0]): layer for node, layer in layers.items()}
    stream = dict.fromkeys(node for end in readers for node in _sums_up_to(end, layers, readers))
    skips = [Int8Skip(readers.get(node)) for node in stream]
    for node, skip in zip(stream, skips, strict=True):
        model.add_module(f"{node.name}_skip", skip)
        with model.graph.inserting_after(node):
            added = model.graph.call_module(f"{node.name}_skip")
        node.replace_all_uses_with(added, propagate_meta=True)
        added.args = (node,)
    model.recompile()
    if unread := [skip for skip in skips if not skip.reader]:
        run_watched(model, images, unread, _observe)
    return skips
