"""What a detector shows: maps on one scale, the oddest images, and the spread of the novelty."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...data.preprocess import decode, to_floats
from ...inference.model_run import ModelRun
from ...output.sheet import COLUMNS, MOST_SHOWN, Box, draw_images, sheet_height, short_name
from ..predictions import Predictions
from .regions import EDGE_SHARE, Region

LONGEST_SHOWN = 384
HISTOGRAM_BINS = 40
HISTOGRAM_INCHES = 2.5


def enlarged_map(run: ModelRun, position: int, size: Sequence[int]) -> np.ndarray:
    assert run.novelty is not None
    model: Any = run.predictor.model
    novelty = torch.from_numpy(run.novelty[position, None])
    return model.enlarged_map(run.maps[position][None], novelty, size)[0].numpy()


def verdict_map(run: ModelRun, position: int, size: Sequence[int]) -> np.ndarray:
    """The same map, whose peak is the image's novelty even if the detector is of format 3."""
    assert run.novelty is not None
    values = enlarged_map(run, position, size)
    return values / max(values.max(), np.float32(1e-12)) * run.novelty[position]


def shades_of(values: np.ndarray, threshold: float) -> np.ndarray:
    """A map as bytes. What is over the threshold is brighter than mid grey, and all else darker."""
    shades = (128 / max(threshold, 1e-6) * values).round().clip(0, 255).astype(np.uint8)
    return np.where(values > threshold, shades.clip(min=129), shades.clip(max=127))


def _thumbnail(run: ModelRun, position: int) -> torch.Tensor:
    image = to_floats(
        decode(run.data, [run.rows[position]], run.predictor.preprocessing, warn=False)
    )
    scale = min(1, LONGEST_SHOWN / max(image.shape[2:]))
    size = [max(1, round(scale * edge)) for edge in image.shape[2:]]
    return F.interpolate(image, size, mode="bilinear", antialias=True)[0]


def _as_shares(region: Region, size: Sequence[int]) -> Box:
    height, width = size
    left, top, right, bottom = region.box
    return left / width, top / height, right / width, bottom / height


def _draw_novelty(axes: Axes, predictions: Predictions) -> None:
    """That of the good and of the faulty images, with the threshold between them."""
    assert predictions.novelty is not None and predictions.threshold is not None
    truth = [row.true_label for row in predictions.predictions]
    is_good = np.array([label == predictions.classes[0] for label in truth])
    is_faulty = np.array([bool(label) for label in truth]) & ~is_good
    edges = np.histogram_bin_edges(predictions.novelty[is_good | is_faulty], HISTOGRAM_BINS)
    for name, chosen, colour in (("good", is_good, "tab:blue"), ("faulty", is_faulty, "tab:red")):
        label = f"{chosen.sum()} {name}"
        axes.hist(predictions.novelty[chosen], edges.tolist(), color=colour, alpha=0.6, label=label)
    label = f"threshold {predictions.threshold:.3g}"
    axes.axvline(predictions.threshold, color="black", linestyle="--", label=label)
    axes.set(xlabel="novelty", ylabel="images")
    axes.legend()


def oddest_images(predictions: Predictions, run: ModelRun) -> Figure:
    """Under their maps and boxes. With labels, the spread of the novelty stands above them."""
    assert run.novelty is not None and predictions.regions is not None
    assert predictions.threshold is not None
    chosen = np.argsort(-run.novelty, kind="stable")[:MOST_SHOWN]
    images = torch.stack([_thumbnail(run, position) for position in chosen])
    captions = []
    heat = []
    boxes = []
    for position, size in zip(chosen, run.data.image.sizes(run.rows[chosen]), strict=True):
        row = predictions.predictions[position]
        captions.append(f"{short_name(row.image)}\n{row.label[:16]}, novelty {row.novelty:.2f}")
        relative = verdict_map(run, position, images.shape[2:]) / max(predictions.threshold, 1e-6)
        heat.append((relative - EDGE_SHARE).clip(0, 1))
        boxes.append([_as_shares(region, size) for region in predictions.regions[position]])

    heights = [HISTOGRAM_INCHES] if predictions.detection else []
    heights.append(sheet_height(captions))
    canvas = Figure(figsize=(1.5 * COLUMNS, sum(heights)), layout="constrained")
    panels = canvas.subfigures(len(heights), squeeze=False, height_ratios=heights).ravel()
    if predictions.detection:
        _draw_novelty(panels[0].subplots(), predictions)
    draw_images(panels[-1], images, captions, "the oddest images", heat, boxes)
    return canvas
