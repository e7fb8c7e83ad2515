"""What the generators share: seeded draws, the pixel grid, distortion and noise fields."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 24
FAMILY = 4


class Chance:
    """Random tensors from a generator of its own."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, std: float, *shape: int) -> Tensor:
        return std * torch.randn(shape, generator=self.generator)

    def coin(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def sign(self, *shape: int) -> Tensor:
        return 2.0 * self.coin(0.5, *shape) - 1

    def below(self, bounds: Tensor) -> Tensor:
        """A whole number under each bound."""
        return (self.uniform(0, 1, *bounds.shape) * bounds).long().minimum(bounds - 1)

    def pick(self, weights: Tensor | list[float], *shape: int) -> Tensor:
        drawn = (
            torch.as_tensor(weights)
            .float()
            .multinomial(math.prod(shape), True, generator=self.generator)
        )
        return drawn.view(shape)


def twice(things: Tensor) -> Tensor:
    return torch.cat([things, things])


def near_misses(parts: Tensor, spares: Tensor, changed: Tensor) -> Tensor:
    """Families of N×K×… things: each has the parts of its family's first, but a spare one where `changed`."""
    shared = parts[::FAMILY].repeat_interleave(FAMILY, 0)
    return torch.where(changed.view(*changed.shape, *[1] * (parts.ndim - 2)), spares, shared)


def grid(side: int = SIDE) -> Tensor:
    """The centres of the pixels, as side²×2 points (x, y) in -1..1."""
    steps = (torch.arange(side) + 0.5) * 2 / side - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).view(-1, 2)


def rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], -1).unflatten(
        -1, (2, 2)
    )


def distort(chance: Chance, points: Tensor, strength: float) -> Tensor:
    """Tilt, slant, stretch and bend N×P×2 points, never so far that a 6 turns into a 9."""
    count = len(points)
    amount = strength * chance.uniform(0.5, 1.3, count, 1, 1)
    frequencies = chance.normal(1, count, 2, 6) * torch.tensor([1.5, 1.5, 1.5, 3.5, 3.5, 7])
    heights = (
        chance.normal(1, count, 6, 2) * torch.tensor([0.07, 0.07, 0.07, 0.03, 0.03, 0.012])[:, None]
    )
    points = (
        points
        + amount
        * (points @ frequencies + chance.uniform(0, 2 * math.pi, count, 1, 6)).sin()
        @ heights
    )
    stretch = torch.eye(2) + amount * chance.normal(1, count, 2, 2) * torch.tensor(
        [[0.13, 0.04], [0.12, 0.13]]
    )
    return points @ stretch @ rotation(amount[:, 0, 0] * chance.normal(0.1, count))


def resample(images: Tensor, points: Tensor, padding: str = "zeros") -> Tensor:
    """N×C×H×W images at N×side²×2 points, as N×C×side×side."""
    side = math.isqrt(points.shape[1])
    return F.grid_sample(
        images, points.view(-1, side, side, 2), padding_mode=padding, align_corners=False
    )


def distance_to(points: Tensor) -> Tensor:
    """For each pixel, the distance in pixels to the nearest of N×P×2 points."""
    pixels = grid()
    squares = torch.baddbmm(
        points.square().sum(2, keepdim=True), points, pixels.T.expand(len(points), 2, -1), alpha=-2
    )
    return ((squares.amin(1) + pixels.square().sum(1)).clamp(min=0).sqrt() * SIDE / 2).view(
        -1, SIDE, SIDE
    )


def standardize(fields: Tensor) -> Tensor:
    std, mean = torch.std_mean(fields, (-2, -1), keepdim=True)
    return (fields - mean) / (std + 1e-6)


def ramp(chance: Chance, count: int, side: int = SIDE) -> Tensor:
    """Planes of random slope through zero at the centre."""
    return (chance.normal(1, count, 2) @ grid(side).T).view(count, side, side)
