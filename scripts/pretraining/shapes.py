"""Solid things: objects of shaded parts, the pictures of an emoji font, and scenes of shapes that hide each other."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .canvas import (
    FAMILY,
    SIDE,
    Chance,
    distort,
    grid,
    near_misses,
    ramp,
    resample,
    rotation,
    twice,
)
from .fonts import GlyphBank
from .textures import clouds

PARTS = 6


def _random_parts(
    chance: Chance, count: int, parts: int, reach: float, sizes: tuple[float, float]
) -> Tensor:
    """N×parts×8: x, y, angle, the logarithms of two radii, squareness, taper and tone."""
    shape = count, parts, 1
    size, elongation = chance.log_uniform(*sizes, *shape).log(), chance.normal(0.5, *shape)
    angle = torch.where(
        chance.coin(0.5, *shape), chance.normal(0.1, *shape), chance.uniform(0, math.pi, *shape)
    )
    columns = [
        chance.uniform(-reach, reach, count, parts, 2),
        angle,
        size + elongation,
        size - elongation,
    ]
    outline = [
        chance.uniform(-0.5, 1.5, *shape).clamp(0, 1),
        chance.normal(0.3, *shape).clamp(-0.7, 0.7),
    ]
    return torch.cat([*columns, *outline, chance.normal(1, *shape)], 2)


def _paint(
    chance: Chance, parts: Tensor, points: Tensor, contrast: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Parts over one another at N×side²×2 points: their tones around zero, times coverage, and the coverage."""
    count, side = len(parts), math.isqrt(points.shape[1])
    radii = parts[..., 3:5, None].exp()
    local = rotation(parts[..., 2]) @ (points.mT[:, None] - parts[..., :2, None]) / radii
    u, v = local.unbind(2)
    u = u / (1 + parts[..., 6:7] * v.clamp(-1, 1))
    radius = torch.lerp((u * u + v * v).sqrt(), u.abs().maximum(v.abs()), parts[..., 5:6])
    covers = ((1 - radius) * radii.amin(2) * side / 2 + 0.5).clamp(0, 1)
    light = chance.normal(0.06, count, 1, 3)
    tones = (
        contrast * parts[..., 7:]
        + light[..., :1] * u
        + light[..., 1:2] * v
        - light[..., 2:].abs() * 2 * radius**2
    )
    tone, cover = torch.zeros(2, count, side * side)
    for part_tone, part_cover in zip(tones.clamp(-1, 1).unbind(1), covers.unbind(1), strict=True):
        tone, cover = torch.lerp(tone, part_tone, part_cover), cover + part_cover * (1 - cover)
    return tone.view(-1, side, side), cover.view(-1, side, side)


def _scenery(chance: Chance, count: int, side: int, shapes: int) -> Tensor:
    """Sky and ground, and shapes of all sizes before them."""
    points = grid(side).expand(count, -1, -1)
    horizon = (
        points[..., 1].view(-1, side, side)
        + chance.normal(0.4, count, 1, 1)
        + 0.1 * ramp(chance, count, side)
    )
    grain = clouds(chance, count, side)
    ground = (chance.log_uniform(3, 30, count, 1, 1) * (horizon + 0.05 * grain)).sigmoid()
    image = chance.uniform(0.25, 0.85, count, 1, 1).lerp(
        chance.uniform(0.15, 0.7, count, 1, 1), ground
    )
    parts = _random_parts(chance, count, shapes, 1.0, (0.05, 0.6))
    parts = parts.gather(
        1, parts[..., 3:5].sum(2, keepdim=True).argsort(1, descending=True).expand_as(parts)
    )
    tone, cover = _paint(chance, parts, distort(chance, points, 1.2), 0.22)
    image = image + chance.uniform(0.4, 1, count, 1, 1) * (tone + (0.5 - image) * cover)
    return image + grain * chance.uniform(0, 0.12, count, 1, 1) * (0.4 + (ground - cover).abs())


def _stage(chance: Chance, tone: Tensor, cover: Tensor) -> Tensor:
    """Gives a figure a shade and a fabric, and stands it before black, white or scenery."""
    count = len(tone)
    plain, white = chance.coin(0.4, count, 1, 1), chance.coin(0.3, count, 1, 1)
    behind = torch.where(plain, white.float(), _scenery(chance, count, SIDE, 4))
    around = behind.mean((1, 2), keepdim=True)
    away = torch.where((around - 0.5).abs() > 0.2, (0.5 - around).sign(), chance.sign(count, 1, 1))
    shade = around + away * chance.uniform(0.2, 0.5, count, 1, 1) * torch.where(plain, 1.7, 1)
    fabric = chance.uniform(0, 0.35, count, 1, 1) ** 2 * clouds(chance, count)
    return behind * (1 - cover) + (tone + (shade + fabric) * cover).clamp(0, 1)


def objects(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """A body with limbs and markings, often symmetric. Views differ in proportions, pose, shade and backdrop."""

    def bodies() -> Tensor:
        body = _random_parts(chance, count, 1, 0.15, (0.35, 0.6))
        return torch.cat([body, _random_parts(chance, count, PARTS - 1, 0.6, (0.1, 0.36))], 1)

    views = 2 * count
    parts = twice(near_misses(bodies(), bodies(), chance.coin(0.3, count, PARTS)))
    parts = parts + chance.normal(1, *parts.shape) * torch.tensor(
        [0.04, 0.04, 0.1, 0.1, 0.1, 0, 0, 0.5]
    )
    points = distort(chance, grid().expand(views, -1, -1), 0.5)
    points = points * chance.uniform(0.8, 1.15, views, 1, 1) + chance.normal(0.06, views, 1, 2)
    symmetric = twice(chance.coin(0.5, count // FAMILY, 1).repeat_interleave(FAMILY, 0))
    points[..., 0] = torch.where(symmetric, points[..., 0].abs(), points[..., 0])
    return _stage(chance, *_paint(chance, parts, points, chance.uniform(0.03, 0.22, views, 1, 1)))


def pictures(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Emoji through random colour filters. Neighbours in a font are alike, which makes them near misses."""
    views = 2 * count
    first = chance.below(torch.full((count // FAMILY, 1), len(bank.pictures)))
    rows = (first + (1 + chance.pick([1] * 5, count // FAMILY, FAMILY)).cumsum(1)) % len(
        bank.pictures
    )
    drawn = bank.pictures[twice(rows.flatten())] / 255
    colour, cover = drawn[:, :3], drawn[:, 3:]
    grey = (colour * (1 / 3 + chance.normal(0.25, views, 3, 1, 1))).sum(1, keepdim=True)
    grey = grey - (grey * cover).sum((2, 3), keepdim=True) / cover.sum((2, 3), keepdim=True)
    gain = chance.uniform(0.5, 1.4, views, 1, 1, 1) * torch.where(
        chance.coin(0.15, views, 1, 1, 1), -1, 1
    )
    points = distort(chance, grid(2 * SIDE).expand(views, -1, -1), 0.8)
    points = points * chance.uniform(0.7, 1.15, views, 1, 1) + chance.normal(0.07, views, 1, 2)
    points[..., 0] *= chance.sign(views, 1)
    return _stage(
        chance,
        *F.avg_pool2d(resample(torch.cat([gain * grey * cover, cover], 1), points), 2).unbind(1),
    )


def scenes(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Two overlapping crops of one scene, differently exposed."""
    views = 2 * count
    zoom = chance.uniform(0.5, 0.85, views, 1, 1)
    points = distort(chance, grid().expand(views, -1, -1), 0.6) * zoom + (
        1 - zoom
    ) * chance.uniform(-1, 1, views, 1, 2)
    crops = resample(twice(_scenery(chance, count, 36, 14))[:, None], points, "reflection")[:, 0]
    crops = (crops - crops.mean((1, 2), keepdim=True)) * chance.log_uniform(0.9, 2.4, views, 1, 1)
    return crops + chance.uniform(0.3, 0.7, views, 1, 1)
