"""Solid things: objects of shaded parts, emoji, and scenes of shapes that hide each other."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .canvas import (
    FAMILY,
    SIDE,
    Chance,
    distort,
    for_both_views,
    for_each_member,
    grids,
    near_misses,
    ramp,
    resample,
    rotation,
    scale_and_move,
)
from .fonts import GlyphBank
from .textures import clouds

PARTS = 6

# The eight numbers of a part.
_CENTRE = slice(0, 2)
_ANGLE = 2
_LOG_RADII = slice(3, 5)
_SQUARENESS = slice(5, 6)
_TAPER = slice(6, 7)
_TONE = slice(7, 8)
# How much each of them differs between the views of an object.
_VIEW_SPREADS = (0.04, 0.04, 0.1, 0.1, 0.1, 0, 0, 0.5)


class Layer(NamedTuple):
    """How much of each pixel is covered, and the tone there: around zero, times the cover."""

    tone: Tensor
    cover: Tensor


def _random_parts(
    chance: Chance, count: int, parts: int, reach: float, sizes: tuple[float, float]
) -> Tensor:
    """count×parts×8. `reach` bounds their centres, and `sizes` their mean radius."""
    shape = (count, parts, 1)
    log_size = chance.log_uniform(*sizes, *shape).log()
    elongation = chance.normal(0.5, *shape)
    upright = chance.coin(0.5, *shape)
    angle = torch.where(upright, chance.normal(0.1, *shape), chance.uniform(0, math.pi, *shape))
    centre = chance.uniform(-reach, reach, count, parts, 2)
    squareness = chance.uniform(-0.5, 1.5, *shape).clamp(0, 1)
    taper = chance.normal(0.3, *shape).clamp(-0.7, 0.7)
    tone = chance.normal(1, *shape)
    log_radii = [log_size + elongation, log_size - elongation]
    return torch.cat([centre, angle, *log_radii, squareness, taper, tone], 2)


def _paint(chance: Chance, parts: Tensor, points: Tensor, contrast: Tensor | float) -> Layer:
    """Parts over one another, seen at N×side²×2 points."""
    count = len(parts)
    side = math.isqrt(points.shape[1])

    # In a part's own coordinates (u, v), its outline lies at radius 1.
    radii = parts[..., _LOG_RADII, None].exp()
    offsets = points.mT[:, None] - parts[..., _CENTRE, None]
    u, v = (rotation(parts[..., _ANGLE]) @ offsets / radii).unbind(2)
    u = u / (1 + parts[..., _TAPER] * v.clamp(-1, 1))
    round_radius = (u * u + v * v).sqrt()
    square_radius = u.abs().maximum(v.abs())
    radius = torch.lerp(round_radius, square_radius, parts[..., _SQUARENESS])
    pixels_inside = (1 - radius) * radii.amin(2) * side / 2
    covers = (pixels_inside + 0.5).clamp(0, 1)

    light_u, light_v, rim = chance.normal(0.06, count, 1, 3).split(1, dim=2)
    tones = contrast * parts[..., _TONE] + light_u * u + light_v * v - rim.abs() * 2 * radius**2
    tones = tones.clamp(-1, 1)

    tone = torch.zeros(count, side * side)
    cover = torch.zeros(count, side * side)
    for part_tone, part_cover in zip(tones.unbind(1), covers.unbind(1), strict=True):
        tone = torch.lerp(tone, part_tone, part_cover)
        cover = cover + part_cover * (1 - cover)
    return Layer(tone=tone.view(-1, side, side), cover=cover.view(-1, side, side))


def _largest_first(parts: Tensor) -> Tensor:
    log_areas = parts[..., _LOG_RADII].sum(2, keepdim=True)
    return parts.gather(1, log_areas.argsort(1, descending=True).expand_as(parts))


def _scenery(chance: Chance, count: int, side: int, shapes: int) -> Tensor:
    """Sky and ground, and shapes of all sizes before them."""
    points = grids(count, side)
    below_horizon = points[..., 1].view(-1, side, side) + chance.normal(0.4, count, 1, 1)
    below_horizon = below_horizon + 0.1 * ramp(chance, count, side)
    grain = clouds(chance, count, side)
    sharpness = chance.log_uniform(3, 30, count, 1, 1)
    ground = (sharpness * (below_horizon + 0.05 * grain)).sigmoid()
    sky_shade = chance.uniform(0.25, 0.85, count, 1, 1)
    ground_shade = chance.uniform(0.15, 0.7, count, 1, 1)
    image = sky_shade.lerp(ground_shade, ground)

    parts = _largest_first(_random_parts(chance, count, shapes, reach=1.0, sizes=(0.05, 0.6)))
    layer = _paint(chance, parts, distort(chance, points, 1.2), contrast=0.22)
    opacity = chance.uniform(0.4, 1, count, 1, 1)
    image = image + opacity * (layer.tone + (0.5 - image) * layer.cover)
    roughness = chance.uniform(0, 0.12, count, 1, 1)
    return image + grain * roughness * (0.4 + (ground - layer.cover).abs())


def _before_backdrop(chance: Chance, figure: Layer) -> Tensor:
    """Gives a figure a shade and a fabric, and stands it before black, white or scenery."""
    count = len(figure.tone)
    plain = chance.coin(0.4, count, 1, 1)
    white = chance.coin(0.3, count, 1, 1)
    backdrop = torch.where(plain, white.float(), _scenery(chance, count, SIDE, shapes=4))

    # The figure is lighter than a dark backdrop and darker than a light one; on grey, either.
    backdrop_shade = backdrop.mean((1, 2), keepdim=True)
    far_from_grey = (backdrop_shade - 0.5).abs() > 0.2
    direction = torch.where(far_from_grey, (0.5 - backdrop_shade).sign(), chance.sign(count, 1, 1))
    contrast = chance.uniform(0.2, 0.5, count, 1, 1)
    shade = backdrop_shade + direction * contrast * torch.where(plain, 1.7, 1)
    fabric = chance.uniform(0, 0.35, count, 1, 1) ** 2 * clouds(chance, count)
    painted = (figure.tone + (shade + fabric) * figure.cover).clamp(0, 1)
    return backdrop * (1 - figure.cover) + painted


def _random_objects(chance: Chance, count: int) -> Tensor:
    body = _random_parts(chance, count, 1, reach=0.15, sizes=(0.35, 0.6))
    limbs = _random_parts(chance, count, PARTS - 1, reach=0.6, sizes=(0.1, 0.36))
    return torch.cat([body, limbs], 1)


def objects(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """A body with limbs and markings, often symmetric.

    Views differ in proportions, pose, shade and backdrop.
    """
    views = 2 * count
    originals = _random_objects(chance, count)
    spares = _random_objects(chance, count)
    changed = chance.coin(0.3, count, PARTS)
    parts = for_both_views(near_misses(originals, spares, changed))
    parts = parts + chance.normal(1, *parts.shape) * torch.tensor(_VIEW_SPREADS)

    points = distort(chance, grids(views), 0.5)
    points = scale_and_move(chance, points, scales=(0.8, 1.15), shift_std=0.06)
    symmetric = for_both_views(for_each_member(chance.coin(0.5, count // FAMILY, 1)))
    points[..., 0] = torch.where(symmetric, points[..., 0].abs(), points[..., 0])
    contrast = chance.uniform(0.03, 0.22, views, 1, 1)
    return _before_backdrop(chance, _paint(chance, parts, points, contrast))


def pictures(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Emoji through random colour filters. Neighbours in a font are alike, so near misses."""
    views = 2 * count
    families = count // FAMILY
    first = chance.below(torch.full((families, 1), len(bank.pictures)))
    steps = 1 + chance.pick([1] * 5, families, FAMILY)
    rows = (first + steps.cumsum(1)) % len(bank.pictures)
    rgba = bank.pictures[for_both_views(rows.flatten())] / 255
    colour = rgba[:, :3]
    cover = rgba[:, 3:]

    colour_filter = 1 / 3 + chance.normal(0.25, views, 3, 1, 1)
    grey = (colour * colour_filter).sum(1, keepdim=True)
    mean_grey = (grey * cover).sum((2, 3), keepdim=True) / cover.sum((2, 3), keepdim=True)
    gain = chance.uniform(0.5, 1.4, views, 1, 1, 1)
    inverted = chance.coin(0.15, views, 1, 1, 1)
    tone = torch.where(inverted, -gain, gain) * (grey - mean_grey) * cover

    # Sampled at twice the size and then averaged, against aliasing.
    points = distort(chance, grids(views, 2 * SIDE), 0.8)
    points = scale_and_move(chance, points, scales=(0.7, 1.15), shift_std=0.07)
    points[..., 0] *= chance.sign(views, 1)
    sampled = F.avg_pool2d(resample(torch.cat([tone, cover], 1), points), 2)
    return _before_backdrop(chance, Layer(tone=sampled[:, 0], cover=sampled[:, 1]))


def scenes(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Two overlapping crops of one scene, differently exposed."""
    views = 2 * count
    zoom = chance.uniform(0.5, 0.85, views, 1, 1)
    points = distort(chance, grids(views), 0.6) * zoom
    points = points + (1 - zoom) * chance.uniform(-1, 1, views, 1, 2)
    whole = for_both_views(_scenery(chance, count, side=36, shapes=14))
    crops = resample(whole[:, None], points, "reflection")[:, 0]
    contrast = chance.log_uniform(0.9, 2.4, views, 1, 1)
    brightness = chance.uniform(0.3, 0.7, views, 1, 1)
    return (crops - crops.mean((1, 2), keepdim=True)) * contrast + brightness
