"""What a layer's inputs and outputs span on the calibration images, and the byte grids that follow from that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from .graph import RELUS, SUMS, aten, module_at, only_reader
from .watch import channels_last

# GELU is within 0.001 of zero below this, so no levels are spent there.
_GELU_FLOOR = -3.5


@dataclass(frozen=True)
class Grid:
    """Byte b stands for (b - zero) × step."""

    step: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float) -> Self:
        low, high = min(low, 0.0), max(high, 0.0)
        step = max((high - low) / 255, 1e-6)
        return cls(step, round(-low / step))

    def snap(self, x: Tensor) -> Tensor:
        return (x / self.step).round_().clamp_(-self.zero, 255 - self.zero).mul_(self.step)


def _reads(node: fx.Node | None, targets: tuple[Any, ...]) -> fx.Node | None:
    """The node's only reader, if it is one of these."""
    reader = only_reader(node) if node is not None else None
    return reader if reader is not None and reader.target in targets else None


class Ranges:
    def __init__(self, node: fx.Node, layer: Any) -> None:
        self.layer, self.work = layer, 0.0
        self.relu, self.gelu = _reads(node, RELUS), _reads(node, (aten.gelu.default,))
        self.low_in = self.high_in = self.common_in = 0.0
        self.low = self.high = torch.zeros(len(layer.weight))
        self.floor: Tensor | None = None  # For each channel, the lowest output that a sum and a ReLU let through.

    def add(self, x: Tensor, output: Tensor) -> None:
        self.low_in, self.high_in = min(self.low_in, float(x.min())), max(self.high_in, float(x.max()))
        sample = x.flatten()[:: x.numel() // 20_000 * 2 + 1]
        self.common_in = max(self.common_in, float(sample.topk(len(sample) // 1000 + 1).values[-1]))
        rows = channels_last(self.layer, output)
        others = tuple(range(rows.ndim - 1))
        self.low, self.high = self.low.minimum(rows.amin(others)), self.high.maximum(rows.amax(others))
        self.work = output.numel() / len(output) * self.layer.weight[0].numel()

    def add_sum(self, output: Tensor, other: Tensor) -> None:
        floor = output.maximum(-other).amin((0, 2, 3)).clamp(max=0)
        self.floor = floor if self.floor is None else self.floor.minimum(floor)

    def grid_in(self) -> Grid:
        return Grid.over(self.low_in, self.high_in)

    def grid_out(self) -> tuple[Grid, Tensor | None]:
        """The grid, and for the end of a ResNet branch a scale for each channel, which is applied after the bytes.

        There a few wide channels, and negative tails that the ReLU drops, would take most of the levels.
        """
        if self.floor is not None:
            scale = (self.high - self.floor).clamp(min=1e-12)
            scale = (scale / scale.max()).clamp(min=0.1)
            return Grid.over(float((self.floor / scale).min()), float((self.high / scale).max())), scale
        least = 0.0 if self.relu else _GELU_FLOOR if self.gelu else -torch.inf
        return Grid.over(max(least, float(self.low.min())), float(self.high.max())), None

    def safe_peak(self) -> int:
        """The largest weight for x86 CPUs without VNNI, where ONNX Runtime adds pairs of products in 16 bits.

        ±64 always fits. Where 99.9% of the input bytes are small, as after a ReLU, there is room for more.
        """
        grid = self.grid_in()
        return int(min(127, max(64, 2**14 / max(self.common_in / grid.step + grid.zero, 1))))


@contextmanager
def watching_sums(model: fx.GraphModule, ranges: Mapping[nn.Module, Ranges]) -> Iterator[None]:
    """Tell each convolution that ends a ResNet branch what its output is added to."""
    sums = [node for node in model.graph.nodes if node.target in SUMS and _reads(node, RELUS) and not node.kwargs]
    originals = [node.target for node in sums]
    for node in sums:
        layers = [module_at(model, term) if _reads(term, SUMS) else None for term in node.all_input_nodes]
        ends = [ranges.get(layer) if isinstance(layer, nn.Conv2d) else None for layer in layers]

        def add(first: Tensor, second: Tensor, ends: list[Ranges | None] = ends) -> Tensor:
            for end, own, other in zip(ends, (first, second), (second, first), strict=True):
                if end and own.shape == other.shape:
                    end.add_sum(own, other)
            return first + second

        if len(layers) == 2:
            node.target = add
    model.recompile()
    yield
    for node, target in zip(sums, originals, strict=True):
        node.target = target
    model.recompile()
