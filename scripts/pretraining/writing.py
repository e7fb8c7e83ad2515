"""Glyphs: invented ones of a few strokes, and those of fonts, redrawn with a pen or as printed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .canvas import (
    FAMILY,
    SIDE,
    Chance,
    distance_to,
    distort,
    for_both_views,
    for_each_member,
    grids,
    near_misses,
    resample,
    scale_and_move,
)
from .fonts import BITMAP, LINE_POINTS, GlyphBank
from .textures import clouds

STROKES = 6
KNOTS = 7
# Pieces of a glyph beyond so many share their shifts.
_PIECES = 16


def _on_paper(chance: Chance, ink: Tensor) -> Tensor:
    """Either polarity; most are clean, and the others faint on uneven paper."""
    count = len(ink)
    contrast = chance.uniform(0.3, 0.9, count, 1, 1)
    paper = (1 - contrast) * chance.uniform(0, 1, count, 1, 1)
    paper = paper + contrast * 0.08 * clouds(chance, count)
    clean = chance.coin(0.65, count, 1, 1)
    images = torch.where(clean, ink, paper + contrast * ink)
    light_ink = chance.coin(0.5, count, 1, 1)
    return torch.where(light_ink, images, 1 - images)


def _fit_into_frame(chance: Chance, points: Tensor) -> Tensor:
    count = len(points)
    low, high = points.aminmax(dim=1, keepdim=True)
    half_size = (high - low) / 2
    longer_half = half_size.amax(2, keepdim=True).clamp(min=0.1)
    scale = chance.uniform(0.5, 0.92, count, 1, 1) / longer_half
    room = (0.96 - half_size * scale).clamp(max=0.25)
    centred = points - low - half_size
    return centred * scale + room * chance.uniform(-1, 1, count, 1, 2)


def _write(chance: Chance, points: Tensor) -> Tensor:
    """One writer's attempt at N×P×2 points: bent, of any size and place, with any pen."""
    points = distort(chance, points, 1.0)
    distance = distance_to(_fit_into_frame(chance, points))
    pen_radius = 0.5 + chance.uniform(0, 1, len(points), 1, 1) ** 2
    crowded = (distance < 1).sum((1, 2), keepdim=True) > 130  # A broad pen would blot it.
    pen_radius = torch.where(crowded, pen_radius.clamp(max=0.8), pen_radius)
    ink = (pen_radius + 0.5 - distance).clamp(0, 1)
    return _on_paper(chance, ink)


def _random_strokes(chance: Chance, count: int) -> Tensor:
    """count×STROKES×KNOTS×3: each knot's place, and how round the stroke is there."""
    shape = (count, STROKES)
    full_size = chance.coin(0.7, *shape, 1, 1)
    size = torch.where(full_size, 1, chance.uniform(0.08, 0.6, *shape, 1, 1))
    knots = chance.uniform(-1, 1, *shape, KNOTS, 2)
    on_lattice = for_each_member(chance.coin(0.5, count // FAMILY, 1, 1, 1))
    knots = torch.where(on_lattice, (1.4 * knots).round() * 0.8, knots)

    # Many strokes run along the axes: a knot keeps the x or the y of the one before, by turns.
    knot_numbers = torch.arange(KNOTS)[:, None]
    first_axis = chance.coin(0.5, *shape, 1, 1)
    kept = (knot_numbers + first_axis + torch.arange(2)) % 2 == 0
    along_axes = chance.coin(0.35, *shape, 1, 1)
    knots = torch.where(along_axes & kept, knots.roll(1, 2), knots)
    knots = size * knots + (1 - size) * chance.uniform(-1, 1, *shape, 1, 2)

    # A stroke ends early by repeating its last knot. A glyph's first stroke tends to be longer.
    last_knot = 1 + chance.pick([8, 5, 4, 2, 1, 0.5], *shape, 1, 1)
    last_knot[:, 0] = 1 + chance.pick([2, 3, 4, 4, 3, 2], count, 1, 1)
    knots = knots.gather(2, knot_numbers.minimum(last_knot).expand_as(knots))

    round_stroke = chance.coin(0.65, *shape, 1, 1)
    round_knot = chance.coin(0.85, *shape, KNOTS, 1)
    roundness = (round_stroke & round_knot) * chance.uniform(0.5, 0.9, *shape, 1, 1)
    return torch.cat([knots, roundness], 3)


def _bezier_curves(knots: Tensor, roundness: Tensor) -> Tensor:
    """Seven points on the cubic curve from each knot to the next: N×strokes×curves×7×2."""
    padded = torch.cat([knots[:, :, :1], knots, knots[:, :, -1:]], 2)
    handles = roundness * (padded[:, :, 2:] - padded[:, :, :-2]) / 3
    leaving = (knots + handles)[:, :, :-1]
    arriving = (knots - handles)[:, :, 1:]
    controls = torch.stack([knots[:, :, :-1], leaving, arriving, knots[:, :, 1:]])
    t = torch.linspace(0, 1, 7)[:, None]
    basis = torch.cat([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], 1)
    return torch.einsum("tc,cnskd->nsktd", basis, controls)


def _even_points(curves: Tensor, used: Tensor) -> Tensor:
    """LINE_POINTS points at even steps along the curves of the used strokes."""
    starts = curves[:, :, :, :-1].flatten(1, 3)
    segments = (curves.diff(dim=3) * used[..., None, None, None]).flatten(1, 3)
    lengths = segments.norm(dim=2) + 1e-9
    ends = lengths.cumsum(1)
    places = torch.linspace(0.001, 0.999, LINE_POINTS) * ends[:, -1:]
    segment = torch.searchsorted(ends, places).clamp(max=ends.shape[1] - 1)
    glyph = torch.arange(len(curves))[:, None]
    share = 1 - (ends[glyph, segment] - places) / lengths[glyph, segment]
    return starts[glyph, segment] + share[..., None] * segments[glyph, segment]


def _tremble(chance: Chance, knots: Tensor) -> Tensor:
    """Moves each knot a little, by the size of its stroke, and then each whole stroke."""
    stroke_size = knots.std(2, keepdim=True).amax(3, keepdim=True)
    knot_shifts = chance.normal(0.06, *knots.shape) * stroke_size / 0.6
    # Knots that coincide stay together: each takes the shift of the first in its place.
    in_new_place = F.pad(knots.diff(dim=2).abs().sum(3) > 0, (1, 0), value=True)
    first_in_place = (in_new_place * torch.arange(KNOTS)).cummax(2).values
    knot_shifts = knot_shifts.gather(2, first_in_place[..., None].expand_as(knots))
    stroke_shifts = chance.normal(0.05, len(knots), STROKES, 1, 2)
    return knots + knot_shifts + stroke_shifts


def strokes(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Invented glyphs.

    A near miss has one stroke more or different, or is the mirror image or upside down.
    """
    stroke_count = 1 + for_each_member(chance.pick([3, 5, 4, 2, 1], count // FAMILY, 1))
    member = (torch.arange(count) % FAMILY)[:, None]
    turned = (member == 1) & chance.coin(0.5, count, 1) & (stroke_count > 1)
    stroke_to_change = chance.below(stroke_count + 1)  # One past the last is one stroke more.
    changed = (torch.arange(STROKES) == stroke_to_change) & (member > 0) & ~turned
    used = (torch.arange(STROKES) < stroke_count) | changed

    originals = _random_strokes(chance, count)
    spares = _random_strokes(chance, count)
    glyphs = near_misses(originals, spares, changed)
    axis_signs = torch.stack([-torch.ones(count), chance.sign(count)], 1)
    knots = glyphs[..., :2] * torch.where(turned, axis_signs, 1)[:, None, None]

    knots = _tremble(chance, for_both_views(knots))
    roundness = for_both_views(glyphs[..., 2:])
    roundness = roundness * chance.uniform(0.7, 1.3, 2 * count, STROKES, 1, 1)
    points = _even_points(_bezier_curves(knots, roundness), for_both_views(used))
    return _write(chance, points)


def _turn_families(chance: Chance, points: Tensor, share: float) -> Tensor:
    """Mirrors or turns this share of the families, alike in both views.

    A font then gives eight times as many glyphs.
    """
    families = len(points) // (2 * FAMILY)
    keep_axes = chance.coin(0.5, families, 1, 1)
    matrices = torch.where(keep_axes, torch.eye(2), 1 - torch.eye(2))
    matrices = matrices * chance.sign(families, 1, 2)
    turned = chance.coin(share, families, 1, 1)
    matrices = torch.where(turned, matrices, torch.eye(2))
    return points @ for_both_views(for_each_member(matrices))


def handwritten(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """The centre lines of printed glyphs, with each piece between junctions a little astray."""
    lines = bank.lines[bank.draw(chance, count)]
    points = (lines[..., :2] + 0.5) * 2 / BITMAP - 1
    piece = lines[..., 2:].long() % _PIECES
    piece_shifts = chance.normal(0.025, 2 * count, _PIECES, 2)
    points = points + piece_shifts.gather(1, piece.expand_as(points))
    return _write(chance, _turn_families(chance, points, share=0.4))


def printed(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Glyphs in their own outlines, lighter or bolder."""
    views = 2 * count
    # Sampled at twice the size and then averaged, against aliasing.
    points = distort(chance, grids(views, 2 * SIDE), 0.5)
    points = scale_and_move(chance, points, scales=(0.95, 1.5), shift_std=0.07)
    bitmaps = bank.bitmaps[bank.draw(chance, count), None] / 255
    points = _turn_families(chance, points, share=0.2)
    ink = F.avg_pool2d(resample(bitmaps, points), 2)[:, 0]
    ink = ink / ink.amax((1, 2), keepdim=True).clamp(min=0.1)
    gamma = chance.log_uniform(0.6, 1.4, views, 1, 1)
    return _on_paper(chance, ink**gamma)
