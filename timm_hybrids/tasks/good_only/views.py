"""At what size, and through which layers, a detector looks at its images.

A size is given here by its side: that of the square of the same area. Shapes are kept.
"""

import math
from collections.abc import Sequence

from ...errors import HybridsError
from ...features.branches import describe
from ...features.candidates import SMALLEST_INPUT, is_for_small_images, takes_any_size
from ...features.views import Pretrained, SizedBackbone, View
from ...heads.budget import too_small
from ...models.branched import BRIGHTNESS, IMAGE
from ...models.tiles import OVERLAP, tile_side

Size = tuple[int, int]

# Each finds what the other misses: the CNN fine marks, and the transformer wrong shapes.
DEFAULT_BACKBONES = ("resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m")
# The `max_parameters` that leaves room for both.
LEAST_FOR_ALL_BACKBONES = 32_000_000
# Frames up to this side are taken as they are. Larger ones shrink to it, but not below half.
USUAL_SIDE = 512
LARGEST_SIDE = 2048
LONGEST_EDGE = 4096
# A CNN's patch is a cell of so many pixels, with the features of the level before it too.
CNN_CELL = 16
# Smaller images are enlarged: for a CNN to twice their side within these bounds, and for a
# transformer to the number of tokens that it is used to.
SMALLEST_FOR_CNN = 128
ENOUGH_FOR_CNN = 256
SMALLEST_FOR_TRANSFORMER = 224
# At the usual side, a transformer's cells of 14 pixels are then those of a CNN.
TRANSFORMER_SCALE = 14 / 16
# The most cells of one pass, and of its longer side. DINOv2 was trained on up to 37×37.
TRANSFORMER_TILE = 37
CNN_TILE = 64
LONGEST_TILE = 64
# A backbone for small images sees the detail of larger ones than this in a pass of its own, in
# cells that grow until there are about so many on a side.
SMALLEST_WITH_DETAIL = 96
DETAIL_CELLS = 48
# With `max_parameters`, the banks get at least this share of the backbones' size.
LEAST_ROOM_FOR_BANKS = 0.25


def _side(size: Sequence[int]) -> float:
    return math.sqrt(size[0] * size[1])


def _scaled(size: Sequence[int], side: float, step: int) -> Size:
    """The same shape at about this side, in whole steps."""
    scale = side / _side(size)
    height, width = (step * max(1, round(edge * scale / step)) for edge in size)
    return height, width


def input_size(frame: Sequence[int]) -> Size:
    """The detector's input for frames of this size."""
    if max(frame) < SMALLEST_INPUT:
        height, width = (max(8, round(edge * SMALLEST_INPUT / max(frame))) for edge in frame)
        return height, width
    side = _side(frame)
    if side <= USUAL_SIDE and max(frame) <= LONGEST_EDGE:
        return max(8, frame[0]), max(8, frame[1])
    wanted = min(max(USUAL_SIDE, side / 2), LARGEST_SIDE, side * LONGEST_EDGE / max(frame))
    return _scaled(frame, wanted, CNN_CELL)


def _strides(pretrained: Pretrained) -> list[int]:
    return [level["reduction"] for level in pretrained.levels]


def _level_at(pretrained: Pretrained, stride: int) -> int:
    """The first of the levels whose stride is nearest to this."""
    gaps = [abs(other - stride) for other in _strides(pretrained)]
    return gaps.index(min(gaps))


def is_transformer(pretrained: Pretrained) -> bool:
    """Whether all its levels are on one grid."""
    return len(set(_strides(pretrained))) == 1


def _in_tiles(pretrained: Pretrained, size: Size, cell: int, square_tile: int) -> SizedBackbone:
    """One pass takes as many cells as a square with `square_tile` on a side."""
    rows, columns = (edge // cell for edge in size)
    shorter = tile_side(min(rows, columns), square_tile)
    longer = tile_side(max(rows, columns), min(LONGEST_TILE, square_tile**2 // shorter))
    height, width = (shorter, longer) if rows <= columns else (longer, shorter)
    return SizedBackbone(pretrained, size, tile=(height * cell, width * cell), cell=cell)


def _in_native_tiles(pretrained: Pretrained, size: Size, cell: int) -> SizedBackbone:
    """For a backbone that takes one size only."""
    tile = pretrained.contract.preprocessing.size
    if tile[0] % cell or tile[1] % cell:
        return SizedBackbone(pretrained, tile, tile=tile, cell=cell)
    covered = (max(size[0], tile[0]), max(size[1], tile[1]))
    return SizedBackbone(pretrained, covered, tile=tile, cell=cell)


def _patches(backbone: SizedBackbone, channels: int, level: int, pool: int = 1) -> View:
    sees_colour = channels <= backbone.pretrained.contract.preprocessing.channels
    return View(backbone, IMAGE if sees_colour else BRIGHTNESS, level, pool, patches=True)


def _cnn_views(pretrained: Pretrained, channels: int, size: Size, enlarge: bool) -> list[View]:
    side = _side(size)
    if enlarge:
        side = max(side, min(2 * side, ENOUGH_FOR_CNN), SMALLEST_FOR_CNN)
    seen = _scaled(size, side, CNN_CELL)
    if pretrained.model.pretrained_cfg.get("fixed_input_size"):  # Such as for windows of attention.
        backbone = _in_native_tiles(pretrained, seen, CNN_CELL)
    else:
        backbone = _in_tiles(pretrained, seen, CNN_CELL, CNN_TILE)
    levels = {_level_at(pretrained, CNN_CELL // 2), _level_at(pretrained, CNN_CELL)}
    return [_patches(backbone, channels, level) for level in sorted(levels)]


def _transformer_view(pretrained: Pretrained, channels: int, size: Size, side: float) -> View:
    cell = _strides(pretrained)[0]
    seen = _scaled(size, side, cell)
    if takes_any_size(pretrained):
        backbone = _in_tiles(pretrained, seen, cell, TRANSFORMER_TILE)
    else:
        backbone = _in_native_tiles(pretrained, seen, cell)
    return _patches(backbone, channels, len(pretrained.levels) - 1)


def _transformer_side(size: Size, enlarge: bool, size_was_given: bool) -> float:
    """A transformer costs five times as much as a CNN, so it follows large frames more slowly."""
    side = _side(size)
    if not size_was_given:
        side = TRANSFORMER_SCALE * min(side, math.sqrt(side * USUAL_SIDE))
    return max(side, SMALLEST_FOR_TRANSFORMER) if enlarge else side


def _small_backbone_views(
    pretrained: Pretrained, channels: int, size: Size, enlarge: bool, with_detail: bool
) -> list[View]:
    """The whole image at about the backbone's own size, and the detail of a larger image."""
    native = pretrained.contract.preprocessing.size
    doubles = takes_any_size(pretrained) and (enlarge or 2 * max(native) <= max(size))
    factor = 2 if doubles else 1
    whole = SizedBackbone(pretrained, (factor * native[0], factor * native[1]))
    level = len(pretrained.levels) // 2 if is_transformer(pretrained) else _level_at(pretrained, 2)
    overview = _patches(whole, channels, level, pool=3)
    side = _side(size)
    if not (with_detail and takes_any_size(pretrained) and side > SMALLEST_WITH_DETAIL):
        return [overview]

    level = _level_at(pretrained, 4)
    stride = _strides(pretrained)[level]
    cell = stride
    while side / cell > DETAIL_CELLS and cell < CNN_CELL:
        cell *= 2
    tile = TRANSFORMER_TILE * stride if is_transformer(pretrained) else USUAL_SIDE
    detail = _in_tiles(pretrained, _scaled(size, side, cell), cell, max(2 * OVERLAP, tile // cell))
    deeper_overview = _patches(whole, channels, level, pool=3)
    return list(dict.fromkeys([_patches(detail, channels, level), overview, deeper_overview]))


def patch_views(
    backbones: Sequence[Pretrained], shape: Sequence[int], *, enlarge: bool, size_was_given: bool
) -> list[View]:
    """The views of these backbones, in their order, for an input of this C×H×W."""
    for pretrained in backbones:
        if not pretrained.levels:
            name = pretrained.contract.name
            raise HybridsError(f"{name} lists no feature maps, which a detector needs.")
    channels, height, width = shape
    size = (height, width)
    has_large_cnn = any(
        not is_for_small_images(one) and not is_transformer(one) for one in backbones
    )
    views = []
    for pretrained in backbones:
        if is_for_small_images(pretrained):
            views += _small_backbone_views(pretrained, channels, size, enlarge, not has_large_cnn)
        elif is_transformer(pretrained):
            side = _transformer_side(size, enlarge, size_was_given)
            views.append(_transformer_view(pretrained, channels, size, side))
        else:
            views += _cnn_views(pretrained, channels, size, enlarge)
    return views


def sharpest_first(views: Sequence[View]) -> list[View]:
    """The first bank is trusted alone on specks. A transformer's has false peaks on plain ground."""

    def bluntness(view: View) -> tuple[bool, float]:
        assert view.backbone is not None
        return is_transformer(view.backbone.pretrained), -_side(view.backbone.size)

    return sorted(views, key=bluntness)


def parameters_of(views: Sequence[View]) -> int:
    return sum(branch.parameters for branch in describe(views, (0, 0)))


def affordable(views: Sequence[View], max_parameters: int) -> list[View]:
    """The first views, as many as leave room for the banks."""
    kept = list(views)
    while True:
        needed = math.ceil((1 + LEAST_ROOM_FOR_BANKS) * parameters_of(kept))
        if needed <= max_parameters:
            return kept
        if len(kept) == 1:
            raise too_small(max_parameters, needed)
        kept.pop()
