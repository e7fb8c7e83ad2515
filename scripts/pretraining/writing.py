"""Glyphs: invented ones of a few strokes, those of fonts redrawn with a pen, and those of fonts as printed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .canvas import FAMILY, SIDE, Chance, distance_to, distort, grid, near_misses, resample, twice
from .fonts import BITMAP, LINE_POINTS, GlyphBank
from .textures import clouds

STROKES, KNOTS = 6, 7


def _on_paper(chance: Chance, ink: Tensor) -> Tensor:
    """Either polarity; half of them clean, and the others faint on uneven paper."""
    count = len(ink)
    contrast = chance.uniform(0.3, 0.9, count, 1, 1)
    paper = (1 - contrast) * chance.uniform(0, 1, count, 1, 1) + contrast * 0.08 * clouds(
        chance, count
    )
    images = torch.where(chance.coin(0.65, count, 1, 1), ink, paper + contrast * ink)
    return torch.where(chance.coin(0.5, count, 1, 1), images, 1 - images)


def _write(chance: Chance, points: Tensor) -> Tensor:
    """One writer's attempt at N×P×2 points: bent, of any size and place, with any pen."""
    count = len(points)
    points = distort(chance, points, 1.0)
    low, high = points.aminmax(dim=1, keepdim=True)
    half = (high - low) / 2
    scale = chance.uniform(0.5, 0.92, count, 1, 1) / half.amax(2, keepdim=True).clamp(min=0.1)
    room = (0.96 - half * scale).clamp(max=0.25)
    points = (points - low - half) * scale + room * chance.uniform(-1, 1, count, 1, 2)
    distance = distance_to(points)
    radius = 0.5 + chance.uniform(0, 1, count, 1, 1) ** 2
    crowded = (distance < 1).sum((1, 2), keepdim=True) > 130  # A broad pen would blot it.
    radius = torch.where(crowded, radius.clamp(max=0.8), radius)
    return _on_paper(chance, (radius + 0.5 - distance).clamp(0, 1))


def _random_strokes(chance: Chance, count: int) -> Tensor:
    """N×STROKES×KNOTS×3: each knot's place, and how round the stroke is there."""
    shape = count, STROKES
    size = torch.where(chance.coin(0.7, *shape, 1, 1), 1, chance.uniform(0.08, 0.6, *shape, 1, 1))
    knots = chance.uniform(-1, 1, *shape, KNOTS, 2)
    on_lattice = chance.coin(0.5, count // FAMILY, 1, 1, 1).repeat_interleave(FAMILY, 0)
    knots = torch.where(on_lattice, (1.4 * knots).round() * 0.8, knots)
    # Many strokes run along the axes, by turns.
    turn = torch.arange(KNOTS)[:, None] + chance.coin(0.5, *shape, 1, 1) + torch.arange(2)
    knots = torch.where(chance.coin(0.35, *shape, 1, 1) & (turn % 2 == 0), knots.roll(1, 2), knots)
    knots = size * knots + (1 - size) * chance.uniform(-1, 1, *shape, 1, 2)
    last = 1 + chance.pick([8, 5, 4, 2, 1, 0.5], *shape, 1, 1)
    last[:, 0] = 1 + chance.pick([2, 3, 4, 4, 3, 2], count, 1, 1)
    knots = knots.gather(2, torch.arange(KNOTS)[:, None].minimum(last).expand_as(knots))
    roundness = chance.coin(0.65, *shape, 1, 1) * chance.coin(0.85, *shape, KNOTS, 1)
    return torch.cat([knots, roundness * chance.uniform(0.5, 0.9, *shape, 1, 1)], 3)


def _trace(knots: Tensor, roundness: Tensor, used: Tensor) -> Tensor:
    """Points at even steps along the used strokes, each a chain of cubic Bézier curves."""
    padded = torch.cat([knots[:, :, :1], knots, knots[:, :, -1:]], 2)
    handles = roundness * (padded[:, :, 2:] - padded[:, :, :-2]) / 3
    controls = torch.stack(
        [
            knots[:, :, :-1],
            (knots + handles)[:, :, :-1],
            (knots - handles)[:, :, 1:],
            knots[:, :, 1:],
        ]
    )
    t = torch.linspace(0, 1, 7)[:, None]
    basis = torch.cat([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], 1)
    curves = torch.einsum("tc,cnskd->nsktd", basis, controls)
    starts, steps = (
        curves[:, :, :, :-1].flatten(1, 3),
        (curves.diff(dim=3) * used[..., None, None, None]).flatten(1, 3),
    )
    lengths = steps.norm(dim=2) + 1e-9
    ends = lengths.cumsum(1)
    places = torch.linspace(0.001, 0.999, LINE_POINTS) * ends[:, -1:]
    index = torch.searchsorted(ends, places).clamp(max=ends.shape[1] - 1)
    rows = torch.arange(len(knots))[:, None]
    share = 1 - (ends[rows, index] - places) / lengths[rows, index]
    return starts[rows, index] + share[..., None] * steps[rows, index]


def strokes(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Invented glyphs. A near miss has one stroke more or different, or is the mirror image or upside down."""
    number = 1 + chance.pick([3, 5, 4, 2, 1], count // FAMILY, 1).repeat_interleave(FAMILY, 0)
    member = (torch.arange(count) % FAMILY)[:, None]
    turned = (member == 1) & chance.coin(0.5, count, 1) & (number > 1)
    changed = (torch.arange(STROKES) == chance.below(number + 1)) & (member > 0) & ~turned
    glyphs = near_misses(_random_strokes(chance, count), _random_strokes(chance, count), changed)
    turn = torch.stack([-torch.ones(count), chance.sign(count)], 1)
    knots = twice(glyphs[..., :2] * torch.where(turned, turn, 1)[:, None, None])
    moving = F.pad(knots.diff(dim=2).abs().sum(3) > 0, (1, 0), value=True)
    tremble = (
        chance.normal(0.06, *knots.shape) * knots.std(2, keepdim=True).amax(3, keepdim=True) / 0.6
    ).gather(
        2, (moving * torch.arange(KNOTS)).cummax(2).values[..., None].expand_as(knots)
    )  # Knots that coincide stay together.
    knots = knots + tremble + chance.normal(0.05, 2 * count, STROKES, 1, 2)
    roundness = twice(glyphs[..., 2:]) * chance.uniform(0.7, 1.3, 2 * count, STROKES, 1, 1)
    return _write(
        chance, _trace(knots, roundness, twice((torch.arange(STROKES) < number) | changed))
    )


def _turn(chance: Chance, points: Tensor, share: float) -> Tensor:
    """Mirror or turn some whole families, alike in both views: a font then gives eight times as many glyphs."""
    families = len(points) // (2 * FAMILY)
    axes = torch.where(
        chance.coin(0.5, families, 1, 1), torch.eye(2), 1 - torch.eye(2)
    ) * chance.sign(families, 1, 2)
    axes = torch.where(chance.coin(share, families, 1, 1), axes, torch.eye(2))
    return points @ twice(axes.repeat_interleave(FAMILY, 0))


def handwritten(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """The centre lines of printed glyphs, with each piece between junctions a little out of place."""
    lines = bank.lines[bank.draw(chance, count)]
    points = (lines[..., :2] + 0.5) * 2 / BITMAP - 1
    shifts = chance.normal(0.025, 2 * count, 16, 2).gather(
        1, (lines[..., 2:].long() % 16).expand_as(points)
    )
    return _write(chance, _turn(chance, points + shifts, 0.4))


def printed(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Glyphs in their own outlines, lighter or bolder."""
    views = 2 * count
    points = distort(chance, grid(2 * SIDE).expand(views, -1, -1), 0.5)
    points = points * chance.uniform(0.95, 1.5, views, 1, 1) + chance.normal(0.07, views, 1, 2)
    ink = resample(bank.bitmaps[bank.draw(chance, count), None] / 255, _turn(chance, points, 0.2))
    ink = F.avg_pool2d(ink, 2)[:, 0]
    ink = ink / ink.amax((1, 2), keepdim=True).clamp(min=0.1)
    return _on_paper(chance, ink ** chance.log_uniform(0.6, 1.4, views, 1, 1))
