"""Which blocks are worth trying, for these images and backbones."""

import math
from collections.abc import Iterator, Sequence

from ..data.spec import ImageSpec
from ..errors import HybridsError
from ..models.adapter import has_tokens
from ..models.branched import BRIGHTNESS, COLOURS, IMAGE, PIXELS, STATISTICS
from ..models.pooling import Pool
from .views import Block, Pretrained, Source

# Up to SMALL pixels, a backbone was made for small images. Up to TINY, grey images gain nothing from ImageNet.
SMALL, TINY = 64, 32
SMALLEST_INPUT, LARGEST_INPUT, SMALLEST_PHOTO = 24, 224, 96
WIDEST_BLOCK, MOST_LEVELS = 5000, 6


def is_tiny_grey(spec: ImageSpec) -> bool:
    return spec.channels == 1 and max(spec.size) <= TINY


def input_size(size: Sequence[int]) -> tuple[int, int]:
    """The images' own size and shape, with the longer side brought between 24 and 224 pixels."""
    scale = min(max(max(size), SMALLEST_INPUT), LARGEST_INPUT) / max(size)
    height, width = (max(8, round(side * scale)) for side in size)
    return height, width


def is_for_small_images(backbone: Pretrained) -> bool:
    return max(backbone.contract.preprocessing.size) <= SMALL


def takes_any_size(backbone: Pretrained) -> bool:
    fixed = backbone.model.pretrained_cfg.get("fixed_input_size") and not hasattr(
        backbone.model, "set_input_size"
    )
    return bool(backbone.levels) and not fixed


def spread_levels(backbone: Pretrained) -> list[int]:
    """At even steps, ending with the last."""
    count = len(backbone.levels)
    return sorted(range(count - 1, -1, -math.ceil(count / MOST_LEVELS)))


def _pools(source: Source, level: int, thorough: bool) -> Iterator[Pool]:
    info = source.backbone.levels[level]
    height, width = (math.ceil(side / info["reduction"]) for side in source.size)
    # Only grids that divide the map, since few runtimes pool to others.
    sides = [side for side in (1, 2, 3, 4, 6) if height % side == width % side == 0]
    sides = [side for side in sides if side == 1 or info["num_chs"] * side**2 <= WIDEST_BLOCK]
    yield from (
        side
        for side in sides
        if side in ((1, 3) if 3 in sides else (1, 2, 4)) or (thorough and side == 6)
    )
    if height > 3 and not (
        has_tokens(source.backbone.model) and not is_for_small_images(source.backbone)
    ):
        yield "max"
        if thorough and height <= SMALLEST_INPUT and max(source.size) <= TINY:
            yield from (
                "rows",
                "columns",
            )  # For spectrograms and the like, whose axes mean different things.
    if (
        getattr(source.backbone.model, "num_prefix_tokens", 0)
        and level == len(source.backbone.levels) - 1
    ):
        yield "token"


def _blocks(
    source: Source, view: str, levels: Sequence[int], thorough: bool = False
) -> list[Block]:
    return [
        Block(source, view, level, pool)
        for level in levels
        for pool in _pools(source, level, thorough)
    ]


def _small_backbone(
    backbone: Pretrained, size: tuple[int, int], colour: bool, largest: int
) -> list[Block]:
    """At its own size and twice that; and its first levels on larger images as they are, for their fine detail."""
    own, levels = backbone.contract.preprocessing.size, spread_levels(backbone)
    grey = backbone.contract.preprocessing.channels == 1
    view, blocks = BRIGHTNESS if colour and grey else IMAGE, []
    for factor, colour_levels in ((1, 3), (2, 2)):
        if factor == 1 or (takes_any_size(backbone) and factor * max(own) <= largest):
            source = Source(backbone, (factor * own[0], factor * own[1]))
            blocks += _blocks(source, view, levels, thorough=True)
            blocks += _blocks(source, COLOURS, levels[:colour_levels]) if colour and grey else []
    if takes_any_size(backbone) and min(size) > 2 * max(own):
        blocks += [
            Block(Source(backbone, size), view, level, pool)
            for level in levels[:2]
            for pool in (1, "max")
        ]
    return blocks


def photo_size(backbone: Pretrained, side: int, largest: int = LARGEST_INPUT) -> tuple[int, int]:
    """A CNN does well on a small enlargement. A ViT needs about the number of patches that it was trained on."""
    if not takes_any_size(backbone):
        return backbone.contract.preprocessing.size
    step = backbone.levels[-1]["reduction"]
    wanted = (
        LARGEST_INPUT
        if has_tokens(backbone.model)
        else max(SMALLEST_PHOTO, step * round(side / step))
    )
    wanted = max(step, min(wanted, largest) // step * step)
    return wanted, wanted


def candidates(
    backbones: Sequence[Pretrained], shape: Sequence[int], enlarge: bool = True
) -> list[Block]:
    """The blocks for a model whose input is C×H×W, cheapest branches first."""
    channels, height, width = shape
    largest = LARGEST_INPUT if enlarge else max(SMALLEST_INPUT, height, width)
    blocks = [Block(None, STATISTICS), Block(None, PIXELS, pool=12)]
    for backbone in backbones:
        if not backbone.levels:
            found = [
                Block(
                    Source(backbone, backbone.contract.preprocessing.size, True), IMAGE, 0, "model"
                )
            ]
        elif is_for_small_images(backbone):
            found = _small_backbone(backbone, (height, width), channels == 3, largest)
        else:
            source = Source(backbone, photo_size(backbone, max(height, width), largest))
            found = _blocks(source, IMAGE, spread_levels(backbone))
        blocks += [
            block
            for block in found
            if enlarge or not block.source or max(block.source.size) <= largest
        ]
    return blocks


def patch_blocks(
    backbones: Sequence[Pretrained], shape: Sequence[int], enlarge: bool = True
) -> list[Block]:
    """What a detector compares: one middle level, whose cells see a part of the image, averaged over 3×3 cells."""
    (channels, *size), blocks = shape, []
    largest = LARGEST_INPUT if enlarge else max(SMALLEST_INPUT, *size)
    for backbone in backbones:
        if not backbone.levels:
            raise HybridsError(
                f"{backbone.contract.name} lists no feature maps, which a detector needs."
            )
        own, strides = (
            backbone.contract.preprocessing,
            [level["reduction"] for level in backbone.levels],
        )
        if is_for_small_images(backbone):
            factor = 2 if takes_any_size(backbone) and 2 * max(own.size) <= largest else 1
            source, wanted = Source(backbone, (factor * own.size[0], factor * own.size[1])), 2
        else:
            source, wanted = Source(backbone, photo_size(backbone, max(size), largest)), 8
        level = min(range(len(strides)), key=lambda level: abs(strides[level] - wanted))
        level = len(strides) // 2 if len(set(strides)) == 1 else level  # A ViT's are all alike.
        blocks.append(Block(source, BRIGHTNESS if channels > own.channels else IMAGE, level, 3))
    return blocks
