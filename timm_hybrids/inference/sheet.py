"""A sheet of images with captions."""

import math
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

COLUMNS, _WIDTH = 8, 20


def short_name(name: str) -> str:
    """The end of a path, which tells files apart."""
    name = "/".join(PurePath(name).parts[-2:])
    return name if len(name) <= _WIDTH else "…" + name[1 - _WIDTH :]


def draw_images(
    canvas: FigureBase,
    images: Tensor,
    captions: Sequence[str],
    title: str,
    heat: Sequence[np.ndarray] = (),
) -> None:
    """Draws decoded images in rows, under any maps of `heat` in 0..1. Captions are plain text, whatever they hold."""
    panels = canvas.subplots(math.ceil(len(images) / COLUMNS), COLUMNS, squeeze=False).ravel()
    for axes in panels[len(images) :]:
        axes.set_axis_off()
    for axes, image, caption in zip(panels, images, captions, strict=False):
        axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest")
        lines = (
            "".join(sign if sign.isprintable() else "?" for sign in line)
            for line in caption.split("\n")
        )
        axes.set_xlabel("\n".join(lines), fontsize=7, parse_math=False)
        axes.set(xticks=[], yticks=[])
    for axes, values in zip(panels, heat, strict=False):
        colours = colormaps["autumn"](values)
        colours[..., 3] = 0.7 * np.sqrt(values)
        axes.imshow(colours, extent=axes.images[0].get_extent(), interpolation="bilinear")
    canvas.suptitle(title)


def _height(captions: Sequence[str]) -> float:
    lines = 1 + max(caption.count("\n") for caption in captions)
    return 0.4 + (1.5 + 0.25 * lines) * math.ceil(len(captions) / COLUMNS)


def image_sheet(
    images: Tensor, captions: Sequence[str], title: str, heat: Sequence[np.ndarray] = ()
) -> Figure:
    canvas = Figure(figsize=(1.5 * COLUMNS, _height(captions)), layout="constrained")
    draw_images(canvas, images, captions, title, heat)
    return canvas


def stacked_sheets(parts: Sequence[tuple[Tensor, Sequence[str], str]]) -> Figure:
    """Several sheets in one, each given by its images, captions and title."""
    heights = [_height(captions) for _, captions, _ in parts]
    canvas = Figure(figsize=(1.5 * COLUMNS, sum(heights) or 1), layout="constrained")
    panels = (
        canvas.subfigures(len(parts), squeeze=False, height_ratios=heights).ravel() if parts else ()
    )
    for panel, part in zip(panels, parts, strict=True):
        draw_images(panel, *part)
    return canvas
