"""Making a reference: what a model's data looked like."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import batch_size, normalize
from ...data.splits import make_folds
from ...features.copies import with_groups
from ...features.images import DecodedImages
from ...models.branched import BranchedClassifier
from ...models.outputs import ModelOutputs
from ...output.progress import progress
from ..hooked import with_named_outputs
from ..learnt import learnt_record
from ..run import eval_view
from .density import Density, fit_density
from .novelty import PIXELS, Novelty, distances, pixel_layer
from .statistics import (
    FEWEST_IMAGES,
    MOST_IMAGES,
    Statistics,
    blurred,
    output_statistics,
    pixel_statistics,
)
from .threshold import Calibration

MOST_SMALL_IMAGES = 5000
MOST_CENTRES = 256
FEWEST_A_CENTRE = 5
SIZE = "image size"
NO_ROWS = np.zeros(0, int)

Reference = dict[str, Tensor]
# Gives what a model makes of some rows, with its novelty layers, a few rows at a time.
Look = Callable[[np.ndarray], Iterable[ModelOutputs]]


class FoldModel(NamedTuple):
    """A model that was trained like the final one, and the rows that it never saw."""

    model: BranchedClassifier
    unseen: np.ndarray


def _in_batches(images: DecodedImages, rows: np.ndarray) -> Iterable[Tensor]:
    step = batch_size(images.preprocessing.input_size)
    return (images.pixels(rows[start : start + step]) for start in range(0, len(rows), step))


def looking_with(model: nn.Module, images: DecodedImages, with_layers: bool = True) -> Look:
    """By running the whole model."""
    named = with_named_outputs(eval_view(model), images.preprocessing.input_size)
    layers = named.novelty_layers() if with_layers else []
    like = next(model.parameters())

    @torch.no_grad()
    def look(rows: np.ndarray) -> Iterable[ModelOutputs]:
        for pixels in _in_batches(images, rows):
            yield named.forward_outputs(normalize(pixels, images.preprocessing).to(like), layers)

    return look


def statistics_of(images: DecodedImages, rows: np.ndarray) -> dict[str, Tensor]:
    parts = [pixel_statistics(pixels) for pixels in _in_batches(images, rows)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.float().cpu() for part in parts])


def _all_outputs(look: Look, rows: np.ndarray, statistics: Statistics) -> ModelOutputs:
    parts = []
    with progress("making the reference", len(rows)) as advance:
        for part in look(rows):
            parts.append(replace(part, map=None))
            advance(len(part.output))
    layers = {name: _joined(part.layers[name] for part in parts) for name in parts[0].layers}
    novelty = [part.novelty for part in parts if part.novelty is not None]
    return ModelOutputs(
        output=_joined(part.output.flatten(1) for part in parts),
        layers=layers | {PIXELS: pixel_layer(statistics)},
        novelty=_joined(novelty) if novelty else None,
    )


@dataclass(frozen=True, kw_only=True)
class _Sample:
    """The images that a reference is made of.

    Args:
        rows: Their rows in the data. The other fields run parallel to these.
        groups: Their independent groups.
        counted: Which count at all: an exact copy would be its own neighbour.
        new: Which the model never saw.
    """

    rows: np.ndarray
    groups: np.ndarray
    counted: np.ndarray
    new: np.ndarray

    def independent(self, chosen: np.ndarray) -> int:
        return len(np.unique(self.groups[chosen & self.counted]))


def _sample(images: DecodedImages, learnt: np.ndarray, held_out: np.ndarray) -> _Sample:
    rows = np.union1d(learnt, held_out)
    copies = np.unique(images.copies(rows), return_inverse=True)[1]
    sizes = np.bincount(copies)
    # A picture that makes up much of the data, as an empty belt may, will come again. So each
    # such image counts.
    recurring = (sizes >= max(FEWEST_A_CENTRE, len(rows) / 20, 5 * np.median(sizes)))[copies]
    copies = np.where(recurring, len(rows) + np.arange(len(rows)), copies)
    distinct = np.zeros(len(rows), bool)
    distinct[np.unique(images.digests(rows), axis=0, return_index=True)[1]] = True
    return _Sample(
        rows=rows,
        groups=with_groups(copies, images.data, rows),
        counted=distinct | recurring,
        new=np.isin(rows, held_out),
    )


def _at_most(rows: np.ndarray, most: int) -> np.ndarray:
    return np.sort(np.random.RandomState(0).permutation(rows)[:most])


def _most_images(preprocessing: Preprocessing) -> int:
    return MOST_SMALL_IMAGES if math.prod(preprocessing.size) <= 32 * 32 else MOST_IMAGES


def _centres(output: Tensor, sample: _Sample) -> Tensor:
    """The predicted classes; -1 for one so small that its mean would be close to one image."""
    predicted = output.argmax(1)
    pairs = np.unique(np.stack([predicted.numpy(), sample.groups])[:, sample.counted], axis=1)
    sizes = np.bincount(pairs[0], minlength=output.shape[1])
    sizes[np.argsort(-sizes, kind="stable")[MOST_CENTRES:]] = 0
    return torch.where(torch.from_numpy(sizes >= FEWEST_A_CENTRE)[predicted], predicted, -1)


def _fit(outputs: ModelOutputs, centres: Tensor, chosen: np.ndarray) -> dict[str, Density]:
    # The pixel statistics have units of their own, so they share no scale.
    return {
        name: fit_density(values[chosen], centres[chosen], floor=2e-3 if name == PIXELS else None)
        for name, values in outputs.layers.items()
    }


def _out_of_fold(
    outputs: ModelOutputs, centres: Tensor, fitted: np.ndarray, scored: np.ndarray
) -> Tensor:
    layers = {name: values[scored] for name, values in outputs.layers.items()}
    return distances(_fit(outputs, centres, fitted), layers)


def _cross_validated(outputs: ModelOutputs, centres: Tensor, sample: _Sample) -> list[Tensor]:
    # Few images get more folds, so that each fit is like the final one.
    count = 10 if len(sample.rows) < 1000 else 5
    strata = centres.unique(return_inverse=True)[1].numpy()
    folds = make_folds(strata, sample.groups, count, seed=0, every_image=True)
    return [
        _out_of_fold(
            outputs, centres, sample.counted & (folds != fold), sample.counted & (folds == fold)
        )
        for fold in np.unique(folds)
    ]


def batch_reference(statistics: Statistics, groups: np.ndarray, usable: np.ndarray) -> Reference:
    """For the test of a batch: the statistics of one usable image of each group."""
    order = np.random.RandomState(0).permutation(np.flatnonzero(usable))
    firsts = np.sort(np.unique(groups[order], return_index=True)[1])
    chosen = order[firsts][:MOST_IMAGES]
    return {name: blurred(values[chosen]) for name, values in statistics.items()}


def make_reference(
    images: DecodedImages,
    look: Look,
    *,
    has_classes: bool,
    learnt: np.ndarray = NO_ROWS,
    held_out: np.ndarray = NO_ROWS,
    folds: Sequence[FoldModel] = (),
    frozen: bool = False,
) -> Reference:
    """With too few images to set a threshold, single images are not judged.

    Args:
        images: The images, and their groups.
        look: Gives what the final model makes of them.
        has_classes: Whether the largest output names a class.
        learnt: Rows that the model learnt from.
        held_out: Rows that it never saw.
        folds: Where nothing is held out, the models of cross-validation.
        frozen: Whether only a head learnt from `learnt`, so that their features are as good as new.
    """
    most = _most_images(images.preprocessing)
    learnt = _at_most(learnt, MOST_IMAGES if frozen else most)
    sample = _sample(images, learnt, _at_most(held_out, most))
    statistics = statistics_of(images, sample.rows)
    outputs = _all_outputs(look, sample.rows, statistics)

    # Logits count only of images that the model never saw.
    if sample.independent(sample.new) >= FEWEST_IMAGES or not len(learnt):
        logits = output_statistics(outputs.output) if outputs.output.shape[1] > 1 else {}
        reference = batch_reference(statistics | logits, sample.groups, sample.new)
    else:
        reference = batch_reference(statistics, sample.groups, sample.counted)

    if outputs.novelty is not None:  # The model judges novelty itself, and needs only a threshold.
        scored = sample.counted & sample.new
        if sample.independent(scored) < FEWEST_IMAGES:
            return reference
        calibration = Calibration.of(outputs.novelty[scored], sample.independent(scored))
        return reference | calibration.to_tensors()

    all_as_new = frozen or not len(learnt)
    fitted = sample.counted if all_as_new else sample.counted & ~sample.new
    unseen_by_folds = np.concatenate([NO_ROWS, *(fold.unseen for fold in folds)])
    scored = sample.counted & (all_as_new | sample.new | np.isin(sample.rows, unseen_by_folds))
    if min(sample.independent(fitted), sample.independent(scored)) < FEWEST_IMAGES:
        return reference

    centres = _centres(outputs.output, sample) if has_classes else torch.full((len(fitted),), -1)
    densities = _fit(outputs, centres, fitted)
    if all_as_new:
        parts = _cross_validated(outputs, centres, sample)
    else:
        parts = [distances(densities, outputs.layers)[np.flatnonzero(scored & sample.new)]]
        for fold in folds:
            unseen = np.isin(sample.rows, fold.unseen)
            theirs = _all_outputs(looking_with(fold.model, images), sample.rows, statistics)
            parts.append(_out_of_fold(theirs, centres, fitted & ~unseen, fitted & unseen))
    by_layer = torch.cat(parts)
    novelty = Novelty.calibrated(densities, by_layer)
    calibration = Calibration.of(novelty.of_distances(by_layer), sample.independent(scored))
    return reference | novelty.to_tensors() | calibration.to_tensors()


def reference_for_model(
    model: nn.Module,
    data: Dataset,
    preprocessing: Preprocessing,
    *,
    held_out: np.ndarray,
    learnt: np.ndarray = NO_ROWS,
) -> Reference:
    """For weights that were trained elsewhere, from rows that they never saw and any they did."""
    learnt = _at_most(learnt, _most_images(preprocessing))
    held_out = _at_most(held_out, _most_images(preprocessing))
    typical = learnt if len(learnt) else held_out
    images = DecodedImages(data, np.union1d(learnt, held_out), preprocessing, typical)
    reference = make_reference(
        images,
        looking_with(model, images),
        has_classes=getattr(model, "num_classes", 0) > 1,
        learnt=learnt,
        held_out=held_out,
    )
    if len(learnt):
        return reference | learnt_record(images, learnt)
    if Calibration.stored_in(reference) is None:
        warnings.warn(
            f"A reference needs {FEWEST_IMAGES} independent images to judge any, "
            f"and {data.title} has {len(reference['brightness'])}.",
            stacklevel=2,
        )
    return reference
