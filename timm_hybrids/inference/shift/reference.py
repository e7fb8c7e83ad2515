"""Making a reference: what a model's data looked like."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import batch_size, decode
from ...data.splits import make_folds
from ...features.copies import copy_numbers, copy_radius, sketch, with_groups
from ...output.progress import progress
from ..learnt import image_hashes, learnt_record
from ..run import eval_view
from .density import Density, fit_density
from .levels import choose_levels, forward_levels
from .novelty import PIXELS, Novelty, distances, pixel_level
from .statistics import FEWEST_IMAGES, MOST_IMAGES, blurred, output_statistics, pixel_statistics
from .threshold import Threshold

MOST_SMALL_IMAGES, MOST_CENTRES, FEWEST_A_CENTRE = 5000, 256, 5
SIZE = "image size"


@dataclass(frozen=True)
class _Sample:
    """What one model makes of some images."""

    outputs: Tensor
    levels: dict[str, Tensor]


def _look(
    model: nn.Module, images: Tensor, preprocessing: Preprocessing, names: list[str], pixels: Tensor
) -> _Sample:
    parts, ready = [], eval_view(model)
    with progress("making the reference", len(images)) as advance:
        for batch in images.split(batch_size(preprocessing.input_size)):
            parts.append(forward_levels(ready, batch, preprocessing, names))
            advance(len(batch))
    levels = {name: torch.cat([own[name] for _, own in parts]) for name in parts[0][1]}
    return _Sample(
        torch.cat([outputs.flatten(1) for outputs, _ in parts]), levels | {PIXELS: pixels}
    )


def _at_most(rows: np.ndarray | None, most: int) -> np.ndarray:
    return np.sort(
        np.random.RandomState(0).permutation([] if rows is None else rows)[:most]
    ).astype(int)


def _units(images: Tensor, data: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's independent unit, and which images count at all: an exact copy would be its own neighbour.

    A picture that makes up much of the data, as an empty belt may, will come again, so each such image counts.
    """
    sketches, distinct = sketch(images), np.zeros(len(rows), bool)
    copies = copy_numbers(sketches, copy_radius(sketches))
    sizes = np.bincount(copies)
    recurring = (sizes >= max(FEWEST_A_CENTRE, len(rows) / 20, 5 * np.median(sizes)))[copies]
    distinct[np.unique(image_hashes(images).numpy(), return_index=True)[1]] = True
    return with_groups(
        np.where(recurring, len(rows) + np.arange(len(rows)), copies), data, rows
    ), distinct | recurring


def _classes(model: nn.Module, sample: _Sample, units: np.ndarray, usable: np.ndarray) -> Tensor:
    """The predicted classes; -1 for one with so few units that its mean would be close to one image."""
    if not getattr(model, "num_classes", 0):
        return torch.full((len(units),), -1)
    predicted = sample.outputs.argmax(1)
    pairs = np.unique(np.stack([predicted.numpy(), units])[:, usable], axis=1)
    sizes = np.bincount(pairs[0], minlength=sample.outputs.shape[1])
    sizes[np.argsort(-sizes, kind="stable")[MOST_CENTRES:]] = 0
    return torch.where(torch.from_numpy(sizes >= FEWEST_A_CENTRE)[predicted], predicted, -1)


def _fit(sample: _Sample, classes: Tensor, chosen: np.ndarray) -> dict[str, Density]:
    # The pixel statistics have units of their own, so they share no scale.
    return {
        name: fit_density(features[chosen], classes[chosen], floor=2e-3 if name == PIXELS else None)
        for name, features in sample.levels.items()
    }


def _out_of_fold(
    sample: _Sample, classes: Tensor, fitted: np.ndarray, scored: np.ndarray
) -> Tensor:
    return distances(
        _fit(sample, classes, fitted), {name: own[scored] for name, own in sample.levels.items()}
    )


def batch_reference(
    statistics: dict[str, Tensor], units: np.ndarray, usable: np.ndarray
) -> dict[str, Tensor]:
    """For the test of a batch: the statistics of one usable image of each unit."""
    order = np.random.RandomState(0).permutation(np.flatnonzero(usable))
    chosen = order[np.sort(np.unique(units[order], return_index=True)[1])][:MOST_IMAGES]
    return {name: blurred(values[chosen]) for name, values in statistics.items()}


def make_reference(
    model: nn.Module,
    data: Dataset,
    preprocessing: Preprocessing,
    *,
    learnt: np.ndarray | None = None,
    held_out: np.ndarray | None = None,
    folds: Sequence[tuple[nn.Module, np.ndarray]] = (),
    frozen: bool = False,
    decoded: Callable[[np.ndarray], Tensor] | None = None,
) -> dict[str, Tensor]:
    """The tensors of a reference. With too few images to set a threshold, single images are not judged.

    Args:
        model: The final model.
        data: The images, and their groups.
        preprocessing: The model's.
        learnt: Rows that the model learnt from.
        held_out: Rows that it never saw.
        folds: Where nothing is held out: models that were trained alike, each with the rows that it never saw.
        frozen: Whether only the head learnt from `learnt`, so that the features of those rows are as good as new.
        decoded: Gives the images of some rows, if they are in memory already.
    """
    most = MOST_SMALL_IMAGES if math.prod(preprocessing.size) <= 32 * 32 else MOST_IMAGES
    learnt, held_out = _at_most(learnt, MOST_IMAGES if frozen else most), _at_most(held_out, most)
    rows = np.union1d(learnt, held_out)
    images = decoded(rows) if decoded else decode(data, rows, preprocessing, warn=False)
    statistics, names, is_new = (
        pixel_statistics(images),
        choose_levels(model, preprocessing),
        np.isin(rows, held_out),
    )
    sample, (units, counted) = (
        _look(model, images, preprocessing, names, pixel_level(statistics)),
        _units(images, data, rows),
    )

    def independent(chosen: np.ndarray) -> int:
        return len(np.unique(units[chosen & counted]))

    # Logits count only of images that the model never saw.
    if independent(is_new) >= FEWEST_IMAGES or not len(learnt):
        reference = batch_reference(statistics | output_statistics(sample.outputs), units, is_new)
    else:
        reference = batch_reference(statistics, units, counted)
    if len(learnt):
        sketches = sketch(images[np.flatnonzero(~is_new)])
        reference |= learnt_record(
            data,
            learnt,
            sketches,
            copy_radius(sketches, np.array([str(data.labels[row]) for row in learnt])),
        )
    by_folds = frozen or not len(learnt)
    fitted = counted if by_folds else counted & ~is_new
    scored = (
        counted
        if by_folds
        else counted & np.isin(rows, np.concatenate([held_out, *(own for _, own in folds)]))
    )
    if min(independent(fitted), independent(scored)) < FEWEST_IMAGES:
        if not len(learnt):
            message = f"A reference needs {FEWEST_IMAGES} independent images to judge any, and {data.title} has"
            warnings.warn(f"{message} {independent(counted)}.", stacklevel=2)
        return reference
    classes = _classes(model, sample, units, counted)
    densities = _fit(sample, classes, fitted)
    if by_folds:
        # Few images get more folds, so that each fit is like the final one.
        own = make_folds(
            classes.unique(return_inverse=True)[1].numpy(),
            units,
            10 if len(rows) < 1000 else 5,
            0,
            True,
        )
        parts = [
            _out_of_fold(sample, classes, fitted & (own != fold), scored & (own == fold))
            for fold in np.unique(own)
        ]
    else:
        parts = [distances(densities, sample.levels)[np.flatnonzero(scored & is_new)]]
        for other, unseen in folds:
            own, theirs = (
                np.isin(rows, unseen),
                _look(other, images, preprocessing, names, sample.levels[PIXELS]),
            )
            parts.append(_out_of_fold(theirs, classes, fitted & ~own, fitted & own))
    novelty = Novelty.calibrated(densities, found := torch.cat(parts))
    threshold = Threshold(novelty.of_distances(found).sort().values, independent(scored))
    return reference | novelty.to_tensors() | threshold.to_tensors()
