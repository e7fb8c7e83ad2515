"""What a layer's inputs and outputs span on the calibration images, and the byte grids that follow from that."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx

from .graph import RELUS, aten, only_reader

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


class Ranges:
    def __init__(self, node: fx.Node, layer: Any) -> None:
        self.layer, self.work = layer, 0.0
        reader = only_reader(node)
        self.relu = reader if reader and reader.target in RELUS else None
        self.gelu = reader if reader and reader.target is aten.gelu.default else None
        self.low_in = self.high_in = self.common_in = self.low = self.high = 0.0

    def add(self, x: Tensor, output: Tensor) -> None:
        self.low_in, self.high_in = (
            min(self.low_in, float(x.min())),
            max(self.high_in, float(x.max())),
        )
        sample = x.flatten()[:: x.numel() // 20_000 * 2 + 1]
        self.common_in = max(self.common_in, float(sample.topk(len(sample) // 1000 + 1).values[-1]))
        self.low, self.high = (
            min(self.low, float(output.min())),
            max(self.high, float(output.max())),
        )
        self.work = output.numel() / len(output) * self.layer.weight[0].numel()

    def grid_in(self) -> Grid:
        return Grid.over(self.low_in, self.high_in)

    def grid_out(self) -> Grid:
        least = 0.0 if self.relu else _GELU_FLOOR if self.gelu else -torch.inf
        return Grid.over(max(least, self.low), self.high)

    def safe_peak(self) -> int:
        """The largest weight for x86 CPUs without VNNI, where ONNX Runtime adds pairs of products in 16 bits.

        ±64 always fits. Where 99.9% of the input bytes are small, as after a ReLU, there is room for more.
        """
        grid = self.grid_in()
        return int(min(127, max(64, 2**14 / max(self.common_in / grid.step + grid.zero, 1))))
