"""One layer from bytes to bytes, simulated in PyTorch, and the grids that its bytes lie on."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .graph import WeightLayer, groups_of
from .rounding import InputMoments, round_weights

Activation = Literal["relu", "gelu"]
# On bytes, GELU is x times a gate. sigmoid(1.702x) is within 0.02 of it (arXiv 1606.08415).
GELU_SLOPE = 1.702
# A ramp from 0 at -1.6 to 1 at 1.6 is within 0.1, and twice as fast.
_RAMP_END = 1.6
_GELU_FLOOR = -3.5  # GELU is within 0.001 of zero below this, so no bytes are spent there.


@dataclass(frozen=True)
class Grid:
    """Byte b stands for (b - zero) × step."""

    step: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float) -> Self:
        low = min(low, 0.0)
        high = max(high, 0.0)
        step = max((high - low) / 255, 1e-6)
        return cls(step=step, zero=round(-low / step))

    def snap(self, x: Tensor) -> Tensor:
        return (x / self.step).round_().clamp_(-self.zero, 255 - self.zero).mul_(self.step)


SIGMOID_GRID = Grid(step=1 / 256, zero=0)


@dataclass
class Span:
    """The lowest and the highest value so far, and zero."""

    low: float = 0.0
    high: float = 0.0

    def add(self, x: Tensor) -> None:
        self.low = min(self.low, float(x.min()))
        self.high = max(self.high, float(x.max()))

    def grid(self) -> Grid:
        return Grid.over(self.low, self.high)


class LayerStatistics:
    """What a layer takes and gives on the calibration images."""

    def __init__(self, layer: WeightLayer) -> None:
        self.layer = layer
        self.moments = InputMoments(layer)
        self.inputs = Span()
        self.outputs = Span()
        self.usual_high = 0.0  # 99.9% of the inputs lie below it.
        self.macs = 0

    def add(self, x: Tensor, output: Tensor) -> None:
        self.moments.add(x)
        self.inputs.add(x)
        self.outputs.add(output)
        sample = x.flatten()[:: x.numel() // 20_000 * 2 + 1]
        highest = sample.topk(len(sample) // 1000 + 1).values
        self.usual_high = max(self.usual_high, float(highest[-1]))
        self.macs = output.numel() * self.layer.weight[0].numel() // len(output)

    def safe_peak(self) -> int:
        """The largest weight for x86 without VNNI, where ONNX Runtime adds pairs in 16 bits.

        ±64 always fits. Where nearly all input bytes are small, as after a ReLU, there is room
        for more.
        """
        if groups_of(self.layer) > 1:
            return 127
        grid = self.inputs.grid()
        usual_byte = max(self.usual_high / grid.step + grid.zero, 1)
        return int(min(127, max(64, 2**14 / usual_byte)))


def _apply_weights(like: WeightLayer, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What a layer would give with other weights."""
    if isinstance(like, nn.Conv2d):
        return F.conv2d(x, weight, bias, like.stride, like.padding, like.dilation, like.groups)
    return F.linear(x, weight, bias)


class Int8Layer(nn.Module):
    """A convolution or linear layer with its activation. While not `active`, it is exact."""

    def __init__(
        self, statistics: LayerStatistics, activation: Activation | None, peak: int, gated: bool
    ) -> None:
        super().__init__()
        self.exact = statistics.layer
        self.activation = activation
        self.gated = gated and activation == "gelu"  # Otherwise a GELU is computed in float.
        self.macs = statistics.macs
        self.highest_output = statistics.outputs.high
        # After a ReLU the grid starts at zero, which does the ReLU's work.
        floor = {"relu": 0.0, "gelu": _GELU_FLOOR, None: -torch.inf}[activation]
        self.grid_in = statistics.inputs.grid()
        self.grid_out = Grid.over(max(floor, statistics.outputs.low), self.highest_output)
        self.weights = round_weights(self.exact, peak, statistics.moments, self.grid_in.step)
        self.active = True
        self.embeds_patches = False  # Whether it is the first layer, and cuts the image up.
        self.fed_bytes = False  # Whether the input is on `grid_in` already.
        self.ramp_bytes: int | None = None  # If GELU's gate is a ramp, the byte at which it is 1.

    def use_ramp(self) -> None:
        """Make GELU's gate a ramp. The grid starts where the ramp does, so it is a clipped byte."""
        grid = Grid.over(-_RAMP_END, self.highest_output)
        if grid.zero > 0:
            self.grid_out = grid
            self.ramp_bytes = 2 * grid.zero

    def in_float(self) -> nn.Module:
        activation = {"relu": nn.ReLU, "gelu": nn.GELU, None: nn.Identity}[self.activation]
        return nn.Sequential(self.exact, activation())

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return self.in_float()(x)
        x = self.grid_in.snap(x)
        x = _apply_weights(self.exact, x, self.weights.as_floats(), self.weights.bias)
        x = self.grid_out.snap(x)
        if self.activation != "gelu":
            return x
        if not self.gated:
            return F.gelu(x)
        if self.ramp_bytes is None:
            return x * SIGMOID_GRID.snap((GELU_SLOPE * x).sigmoid())
        ramp = x / (self.ramp_bytes * self.grid_out.step) + 0.5
        return x * ramp.clamp(max=1)
