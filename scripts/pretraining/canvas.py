"""What the generators share: seeded draws, the pixel grid, distortion and noise fields."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 24
# So many consecutive things are near misses of each other.
FAMILY = 4


class Chance:
    """Random tensors from a generator of its own. The last arguments of a draw are its shape."""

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
        """Positions in `weights`, each as likely as its weight."""
        odds = torch.as_tensor(weights).float()
        drawn = odds.multinomial(math.prod(shape), replacement=True, generator=self.generator)
        return drawn.view(shape)


def for_both_views(things: Tensor) -> Tensor:
    """From a row for each thing to a row for each view."""
    return torch.cat([things, things])


def for_each_member(families: Tensor) -> Tensor:
    """From a row for each family to a row for each thing."""
    return families.repeat_interleave(FAMILY, 0)


def near_misses(parts: Tensor, spares: Tensor, changed: Tensor) -> Tensor:
    """Gives each thing the parts of its family's first, but a spare one where `changed`.

    `parts` and `spares` are things × parts × …, and `changed` is things × parts.
    """
    shared = for_each_member(parts[::FAMILY])
    further_axes = [1] * (parts.ndim - 2)
    return torch.where(changed.view(*changed.shape, *further_axes), spares, shared)


def grid(side: int = SIDE) -> Tensor:
    """The centres of the pixels, as side²×2 points (x, y) in -1..1."""
    steps = (torch.arange(side) + 0.5) * 2 / side - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).view(-1, 2)


def grids(count: int, side: int = SIDE) -> Tensor:
    return grid(side).expand(count, -1, -1)


def rotation(angle: Tensor) -> Tensor:
    """A 2×2 matrix for each angle."""
    entries = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], -1)
    return entries.unflatten(-1, (2, 2))


def _bend(chance: Chance, points: Tensor, amount: Tensor) -> Tensor:
    """Adds six plane waves; the shorter a wave, the lower it is."""
    count = len(points)
    usual_frequencies = torch.tensor([1.5, 1.5, 1.5, 3.5, 3.5, 7])
    usual_heights = torch.tensor([0.07, 0.07, 0.07, 0.03, 0.03, 0.012])
    frequencies = chance.normal(1, count, 2, 6) * usual_frequencies
    heights = chance.normal(1, count, 6, 2) * usual_heights[:, None]
    phases = chance.uniform(0, 2 * math.pi, count, 1, 6)
    waves = amount * (points @ frequencies + phases).sin()
    return points + waves @ heights


def distort(chance: Chance, points: Tensor, strength: float) -> Tensor:
    """Tilt, slant, stretch and bend N×P×2 points, never so far that a 6 turns into a 9."""
    count = len(points)
    amount = strength * chance.uniform(0.5, 1.3, count, 1, 1)
    points = _bend(chance, points, amount)
    spreads = torch.tensor([[0.13, 0.04], [0.12, 0.13]])
    stretch = torch.eye(2) + amount * chance.normal(1, count, 2, 2) * spreads
    tilt = rotation(amount[:, 0, 0] * chance.normal(0.1, count))
    return points @ stretch @ tilt


def scale_and_move(
    chance: Chance, points: Tensor, scales: tuple[float, float], shift_std: float
) -> Tensor:
    """Each of N×P×2 sets of points, by a scale in this range and a shift of its own."""
    scale = chance.uniform(*scales, len(points), 1, 1)
    shift = chance.normal(shift_std, len(points), 1, 2)
    return points * scale + shift


def resample(images: Tensor, points: Tensor, padding: str = "zeros") -> Tensor:
    """N×C×H×W images at N×side²×2 points, as N×C×side×side."""
    side = math.isqrt(points.shape[1])
    places = points.view(-1, side, side, 2)
    return F.grid_sample(images, places, padding_mode=padding, align_corners=False)


def distance_to(points: Tensor) -> Tensor:
    """For each pixel, the distance in pixels to the nearest of N×P×2 points."""
    pixels = grid()
    # |point - pixel|² = |point|² - 2 point·pixel + |pixel|², whose last term no point changes.
    point_terms = torch.baddbmm(
        points.square().sum(2, keepdim=True), points, pixels.T.expand(len(points), 2, -1), alpha=-2
    )
    squares = point_terms.amin(1) + pixels.square().sum(1)
    distances = squares.clamp(min=0).sqrt() * SIDE / 2
    return distances.view(-1, SIDE, SIDE)


def standardize(fields: Tensor) -> Tensor:
    std, mean = torch.std_mean(fields, (-2, -1), keepdim=True)
    return (fields - mean) / (std + 1e-6)


def ramp(chance: Chance, count: int, side: int = SIDE) -> Tensor:
    """Planes of random slope through zero at the centre."""
    slopes = chance.normal(1, count, 2)
    return (slopes @ grid(side).T).view(count, side, side)
