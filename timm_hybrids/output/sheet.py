"""A sheet of images with captions."""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Rectangle
from torch import Tensor

COLUMNS = 8
MOST_SHOWN = 4 * COLUMNS
_NAME_WIDTH = 20
# Left, top, right and bottom, as shares of the image.
Box = tuple[float, float, float, float]


class Sheet(NamedTuple):
    images: Tensor
    captions: Sequence[str]
    title: str


def short_name(name: str) -> str:
    """The end of a path, which tells files apart."""
    name = "/".join(PurePath(name).parts[-2:])
    return name if len(name) <= _NAME_WIDTH else "…" + name[1 - _NAME_WIDTH :]


def _drawable(caption: str) -> str:
    return "".join(sign if sign.isprintable() or sign == "\n" else "?" for sign in caption)


def draw_images(
    canvas: FigureBase,
    images: Tensor,
    captions: Sequence[str],
    title: str,
    heat: Sequence[np.ndarray] = (),
    boxes: Sequence[Sequence[Box]] = (),
) -> None:
    """Draws decoded images in rows, under any maps of `heat` in 0..1. Captions stay plain text."""
    panels = canvas.subplots(math.ceil(len(images) / COLUMNS), COLUMNS, squeeze=False).ravel()
    for axes in panels[len(images) :]:
        axes.set_axis_off()
    if images.is_floating_point():
        images = images.clamp(0, 1)
    for axes, image, caption in zip(panels, images, captions, strict=False):
        axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="auto")
        axes.set_xlabel(_drawable(caption), fontsize=7, parse_math=False)
        axes.set(xticks=[], yticks=[])
    for axes, values in zip(panels, heat, strict=False):
        colours = colormaps["autumn"](values)
        colours[..., 3] = 0.7 * np.sqrt(values)
        axes.imshow(colours, extent=axes.images[0].get_extent(), interpolation="bilinear")
    for axes, own_boxes in zip(panels, boxes, strict=False):
        for left, top, right, bottom in own_boxes:
            corner = (left, 1 - bottom)
            outline = Rectangle(corner, right - left, bottom - top, fill=False, color="cyan")
            outline.set_transform(axes.transAxes)
            axes.add_patch(outline)
    canvas.suptitle(title)


def sheet_height(captions: Sequence[str]) -> float:
    lines = 1 + max(caption.count("\n") for caption in captions)
    return 0.4 + (1.5 + 0.25 * lines) * math.ceil(len(captions) / COLUMNS)


def image_sheet(
    images: Tensor, captions: Sequence[str], title: str, heat: Sequence[np.ndarray] = ()
) -> Figure:
    canvas = Figure(figsize=(1.5 * COLUMNS, sheet_height(captions)), layout="constrained")
    draw_images(canvas, images, captions, title, heat)
    return canvas


def stacked_sheets(sheets: Sequence[Sheet]) -> Figure:
    heights = [sheet_height(sheet.captions) for sheet in sheets]
    canvas = Figure(figsize=(1.5 * COLUMNS, sum(heights) or 1), layout="constrained")
    if sheets:
        panels = canvas.subfigures(len(sheets), squeeze=False, height_ratios=heights).ravel()
        for panel, sheet in zip(panels, sheets, strict=True):
            draw_images(panel, sheet.images, sheet.captions, sheet.title)
    return canvas
