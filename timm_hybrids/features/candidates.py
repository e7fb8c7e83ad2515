"""Which views are worth trying under a linear head, for these images and backbones."""

import math
from collections.abc import Iterator, Sequence

from ..data.spec import ImageSpec
from ..models.backbone import has_tokens
from ..models.branched import BRIGHTNESS, COLOURS, IMAGE, PIXELS, STATISTICS
from ..models.pooling import Pool
from .views import Pretrained, SizedBackbone, View

# A backbone whose own input is no larger was made for small images.
SMALL = 64
# Grey images that are no larger gain nothing from ImageNet.
TINY = 32
SMALLEST_INPUT = 24
LARGEST_INPUT = 224
SMALLEST_PHOTO = 96
WIDEST_VIEW = 5000
MOST_LEVELS = 6


def is_tiny_grey(spec: ImageSpec) -> bool:
    return spec.channels == 1 and max(spec.size) <= TINY


def input_size(size: Sequence[int]) -> tuple[int, int]:
    """The images' own size and shape, with the longer side brought between 24 and 224 pixels."""
    scale = min(max(max(size), SMALLEST_INPUT), LARGEST_INPUT) / max(size)
    height, width = (max(8, round(side * scale)) for side in size)
    return height, width


def largest_side(size: Sequence[int], enlarge: bool) -> int:
    """The largest side at which a backbone may see images of this size."""
    return LARGEST_INPUT if enlarge else max(SMALLEST_INPUT, *size)


def is_for_small_images(pretrained: Pretrained) -> bool:
    return max(pretrained.contract.preprocessing.size) <= SMALL


def is_large_transformer(pretrained: Pretrained) -> bool:
    return has_tokens(pretrained.model) and not is_for_small_images(pretrained)


def takes_any_size(pretrained: Pretrained) -> bool:
    model = pretrained.model
    fixed = model.pretrained_cfg.get("fixed_input_size") and not hasattr(model, "set_input_size")
    return bool(pretrained.levels) and not fixed


def spread_levels(pretrained: Pretrained) -> list[int]:
    """At even steps, ending with the last."""
    count = len(pretrained.levels)
    return sorted(range(count - 1, -1, -math.ceil(count / MOST_LEVELS)))


def _grid_sides(height: int, width: int, channels: int, thorough: bool) -> list[int]:
    # Only grids that divide the map, since few runtimes pool to others.
    sides = [side for side in (1, 2, 3, 4, 6) if height % side == width % side == 0]
    sides = [side for side in sides if side == 1 or channels * side**2 <= WIDEST_VIEW]
    wanted = [1, 3] if 3 in sides else [1, 2, 4]
    if thorough:
        wanted.append(6)
    return [side for side in sides if side in wanted]


def _pools(backbone: SizedBackbone, level: int, thorough: bool) -> Iterator[Pool]:
    pretrained = backbone.pretrained
    info = pretrained.levels[level]
    height, width = (math.ceil(side / info["reduction"]) for side in backbone.size)
    yield from _grid_sides(height, width, info["num_chs"], thorough)
    if height > 3 and not is_large_transformer(pretrained):
        yield "max"
        if thorough and height <= SMALLEST_INPUT and max(backbone.size) <= TINY:
            # For spectrograms and the like, whose axes mean different things.
            yield from ("rows", "columns")
    if getattr(pretrained.model, "num_prefix_tokens", 0) and level == len(pretrained.levels) - 1:
        yield "token"


def _views(
    backbone: SizedBackbone, channels: str, levels: Sequence[int], thorough: bool = False
) -> list[View]:
    return [
        View(backbone, channels, level, pool)
        for level in levels
        for pool in _pools(backbone, level, thorough)
    ]


def _small_backbone_views(
    pretrained: Pretrained, size: tuple[int, int], colour: bool, largest: int
) -> list[View]:
    """At its own size and twice that; and its first levels on larger images, for fine detail."""
    native = pretrained.contract.preprocessing
    levels = spread_levels(pretrained)
    misses_colour = colour and native.channels == 1
    channels = BRIGHTNESS if misses_colour else IMAGE
    factors = [1]
    if takes_any_size(pretrained) and 2 * max(native.size) <= largest:
        factors.append(2)
    views = []
    for factor in factors:
        backbone = SizedBackbone(pretrained, (factor * native.size[0], factor * native.size[1]))
        views += _views(backbone, channels, levels, thorough=True)
        if misses_colour:
            views += _views(backbone, COLOURS, levels[: 3 if factor == 1 else 2])
    if takes_any_size(pretrained) and min(size) > 2 * max(native.size):
        full_size = SizedBackbone(pretrained, size)
        pools: list[Pool] = [1, "max"]
        views += [View(full_size, channels, level, pool) for level in levels[:2] for pool in pools]
    return views


def photo_size(pretrained: Pretrained, side: int, largest: int = LARGEST_INPUT) -> tuple[int, int]:
    """A CNN does well on a small enlargement. A ViT needs about as many patches as in training."""
    if not takes_any_size(pretrained):
        return pretrained.contract.preprocessing.size
    stride = pretrained.levels[-1]["reduction"]
    if has_tokens(pretrained.model):
        wanted = LARGEST_INPUT
    else:
        wanted = max(SMALLEST_PHOTO, stride * round(side / stride))
    wanted = max(stride, min(wanted, largest) // stride * stride)
    return wanted, wanted


def candidates(
    backbones: Sequence[Pretrained], shape: Sequence[int], enlarge: bool = True
) -> list[View]:
    """The views for a model whose input is C×H×W, cheapest branches first."""
    channels, height, width = shape
    largest = largest_side((height, width), enlarge)
    views = [View(None, STATISTICS), View(None, PIXELS, pool=12)]
    for pretrained in backbones:
        if not pretrained.levels:
            whole = SizedBackbone(pretrained, pretrained.contract.preprocessing.size, whole=True)
            views.append(View(whole, IMAGE, 0, "model"))
        elif is_for_small_images(pretrained):
            views += _small_backbone_views(pretrained, (height, width), channels == 3, largest)
        else:
            size = photo_size(pretrained, max(height, width), largest)
            views += _views(SizedBackbone(pretrained, size), IMAGE, spread_levels(pretrained))
    if enlarge:
        return views
    return [view for view in views if not view.backbone or max(view.backbone.size) <= largest]
