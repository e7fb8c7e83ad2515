"""Making a reference: what a model's data looked like."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import batch_size, decode
from ...data.splits import group_ids, one_per_group
from ...output.progress import progress
from .density import Density, fit_density
from .levels import choose_levels, forward_levels
from .novelty import PIXELS, Detector, distances, pixel_level
from .statistics import FEWEST_IMAGES, LEARNT, MOST_IMAGES, image_hashes, output_statistics, pixel_statistics

MOST_SMALL_IMAGES, MOST_CENTRES, FEWEST_A_CENTRE = 5000, 256, 5
_NO_ROWS = np.zeros(0, int)


@dataclass(frozen=True)
class _Sample:
    """What one model makes of some rows."""

    rows: np.ndarray
    hashes: Tensor
    outputs: Tensor
    statistics: dict[str, Tensor]
    levels: dict[str, Tensor]


def _join(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _look(model: nn.Module, data: Dataset, rows: np.ndarray, preprocessing: Preprocessing, names: list[str]) -> _Sample:
    parts, step = [], batch_size(preprocessing.input_size)
    with progress("making the reference", len(rows)) as advance:
        for start in range(0, len(rows), step):
            images = decode(data, rows[start : start + step], preprocessing, warn=False)
            outputs, levels = forward_levels(model, images, preprocessing, names)
            parts.append((image_hashes(images), outputs.flatten(1), pixel_statistics(images), levels))
            advance(len(images))
    hashes, all_outputs, statistics, all_levels = zip(*parts, strict=True)
    pixels = _join(statistics)
    return _Sample(
        rows, torch.cat(hashes), torch.cat(all_outputs), pixels, _join(all_levels) | {PIXELS: pixel_level(pixels)}
    )


def _at_most(rows: np.ndarray | None, most: int) -> np.ndarray:
    return _NO_ROWS if rows is None else np.sort(np.random.RandomState(0).permutation(rows)[:most]).astype(int)


def _classes(model: nn.Module, sample: _Sample, groups: np.ndarray, usable: np.ndarray) -> Tensor:
    """The predicted classes; -1 for one with so few groups that its mean would be close to one image."""
    if not getattr(model, "num_classes", 0):
        return torch.full((len(groups),), -1)
    predicted = sample.outputs.argmax(1)
    pairs = np.unique(np.stack([predicted.numpy(), groups])[:, usable], axis=1)
    sizes = np.bincount(pairs[0], minlength=sample.outputs.shape[1])
    sizes[np.argsort(-sizes, kind="stable")[MOST_CENTRES:]] = 0
    return torch.where(torch.from_numpy(sizes >= FEWEST_A_CENTRE)[predicted], predicted, -1)


def _fit(sample: _Sample, classes: Tensor, chosen: np.ndarray) -> dict[str, Density]:
    # The pixel statistics have units of their own, so they share no scale.
    return {
        name: fit_density(features[chosen], classes[chosen], floor=2e-3 if name == PIXELS else None)
        for name, features in sample.levels.items()
    }


def _out_of_fold(sample: _Sample, classes: Tensor, fitted: np.ndarray, scored: np.ndarray) -> Tensor:
    return distances(_fit(sample, classes, fitted), sample.levels)[scored]


def _own_folds(classes: Tensor, groups: np.ndarray) -> list[np.ndarray]:
    """Whole groups, dealt out in order of class. Few images get more folds, so that each fit is like the final one."""
    first = np.unique(groups, return_index=True)[1]
    shuffled = np.random.RandomState(0).permutation(len(first))
    turn = np.argsort(shuffled[np.argsort(classes.numpy()[first][shuffled], kind="stable")])
    count = 10 if len(groups) < 1000 else 5
    return [turn[groups] % count == fold for fold in range(count)]


def _batch_part(data: Dataset, sample: _Sample, held_out: np.ndarray, learnt: np.ndarray) -> dict[str, Tensor]:
    """Statistics for the test of a batch. Logits count only of images that the model never saw."""
    rows, statistics = one_per_group(data, held_out, MOST_IMAGES), sample.statistics
    if len(rows) >= FEWEST_IMAGES or not len(learnt):
        statistics = statistics | output_statistics(sample.outputs)
    else:
        rows = one_per_group(data, sample.rows, MOST_IMAGES)
    chosen = np.flatnonzero(np.isin(sample.rows, rows))
    # Each is sorted by itself, so that no two numbers can be told to come from one image.
    return {name: values[chosen].sort().values for name, values in statistics.items()}


def make_reference(
    model: nn.Module,
    data: Dataset,
    preprocessing: Preprocessing,
    *,
    learnt: np.ndarray | None = None,
    held_out: np.ndarray | None = None,
    folds: Sequence[tuple[nn.Module, np.ndarray]] = (),
    frozen: bool = False,
) -> dict[str, Tensor]:
    """The tensors of reference.safetensors. With too few images to set a threshold, single images are not judged.

    Args:
        model: The final model.
        data: The images, and their groups.
        preprocessing: The model's.
        learnt: Rows that the model learnt from.
        held_out: Rows that it never saw.
        folds: Where nothing is held out: models that were trained alike, each with the rows that it never saw.
        frozen: Whether only the head learnt from `learnt`, so that the features of those rows are as good as new.
    """
    most = MOST_SMALL_IMAGES if math.prod(preprocessing.size) <= 64 * 64 else MOST_IMAGES
    learnt, held_out = _at_most(learnt, most), _at_most(held_out, most)
    names = choose_levels(model, preprocessing)
    sample = _look(model, data, np.union1d(learnt, held_out), preprocessing, names)
    reference = _batch_part(data, sample, held_out, learnt)
    is_new, groups = np.isin(sample.rows, held_out), group_ids(data, sample.rows)
    if len(learnt):
        reference[LEARNT] = sample.hashes[np.flatnonzero(~is_new)].unique()
    distinct = np.zeros(len(groups), bool)
    distinct[np.unique(sample.hashes.numpy(), return_index=True)[1]] = True  # A copy would be its own neighbour.

    def independent(chosen: np.ndarray) -> int:
        return len(np.unique(groups[chosen & distinct]))

    classes, parts = _classes(model, sample, groups, distinct), []
    if frozen or not len(learnt):
        fitted = scored = distinct
    else:
        fitted = distinct & ~is_new
        scored = distinct & np.isin(sample.rows, np.concatenate([held_out, *(rows for _, rows in folds)]))
    if min(independent(fitted), independent(scored)) < FEWEST_IMAGES:
        if not len(learnt):
            message = f"A reference needs {FEWEST_IMAGES} independent images to judge any, and {data.title} has"
            warnings.warn(f"{message} {independent(distinct)}.", stacklevel=2)
        return reference
    densities = _fit(sample, classes, fitted)
    if frozen or not len(learnt):
        parts = [_out_of_fold(sample, classes, fitted & ~own, scored & own) for own in _own_folds(classes, groups)]
    else:
        parts = [distances(densities, sample.levels)[np.flatnonzero(scored & is_new)]]
        for other, rows in folds:
            own, theirs = np.isin(sample.rows, rows), _look(other, data, sample.rows, preprocessing, names)
            parts.append(_out_of_fold(theirs, classes, fitted & ~own, fitted & own))
    return reference | Detector.calibrated(densities, torch.cat(parts), independent(scored)).to_tensors()
