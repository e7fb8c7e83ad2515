"""What `fit`, `probe` and `suggest` share: the checks before the work, and the saving after it."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from ..data.spec import ImageSpec, measure_spec, usual_size
from ..errors import HybridsError, option
from ..features.training_data import TrainingData
from ..hub.layout import FOLDER
from ..hub.resolve import ModelLike, model_sources
from ..inference.predictor import USUAL_RATE
from ..inference.run import eval_view, logits, sample_images
from ..inference.shift.threshold import Calibration
from ..output.files import check_output
from ..output.interrupts import finishing
from ..tasks.base import Task
from ..tasks.trained import Trained, stamp_trained
from .results import FitResult, TrainingResult
from .running import fast_for

Out = str | os.PathLike[str] | None
Result = TypeVar("Result", bound=TrainingResult)
MOST_LABELS = 500_000


def checked_inputs(
    data: Dataset, models: Iterable[ModelLike | None], max_labels: int | None, out: Out, force: bool
) -> tuple[Path, ...]:
    """The files that are read, once it is known that the work can be done and `out` written."""
    labels = sum(label is not None for label in data.labels)
    if min(labels, max_labels or labels) > MOST_LABELS:
        raise HybridsError(
            f"{data.title} has {labels:,} images, over the limit of {MOST_LABELS:,}; "
            f"use {option('max_labels')}, or timm's train.py, which streams."
        )
    inputs = list(data.sources)
    for model in models:
        inputs += () if model is None else model_sources(model)
    if out is not None:
        check_output(Path(out), force, FOLDER, inputs=inputs)
    return tuple(path.absolute() for path in inputs)


def outside_test(data: Dataset) -> np.ndarray:
    """Which images may have a say in what is learnt, whether or not they have a label."""
    return np.array([split in (None, "train", "val") for split in data.splits])


def image_spec(data: Dataset, rows: np.ndarray, background: str | None) -> ImageSpec:
    """Of these rows; but the size is also that of the images that have no label yet.

    So it stays the same while labels are added, and so do the features in the cache.
    """
    spec = measure_spec(data, rows, background)
    unlabelled = np.array([label is None for label in data.labels]) & outside_test(data)
    if not unlabelled.any():
        return spec
    return replace(spec, size=usual_size(data, np.flatnonzero(outside_test(data))))


@torch.no_grad()
def _seconds_per_image(model: nn.Module, preprocessing: Preprocessing) -> float:
    """The quicker of two runs on a little noise, since the first also sets things up."""
    count = max(1, min(16, 20_000 // max(preprocessing.size) ** 2))
    images = sample_images(preprocessing, count)
    model = fast_for(model, count)
    times = []
    for _ in range(2):
        start = time.perf_counter()
        logits(model, images, preprocessing)
        times.append(time.perf_counter() - start)
    return min(times) / count


def finish(
    task: Task,
    data: TrainingData,
    trained: Trained,
    *,
    inputs: tuple[Path, ...],
    license: str | None,
    command: str | None,
) -> FitResult:
    """Calibrates and scores the model, and gives it its contract."""
    assessment = task.assess(data, trained)
    contract = assessment.contract
    contract = replace(contract, license=license or contract.license, command=command)
    stamp_trained(data, trained, contract, assessment.reference)
    accuracies = {
        name: scores.accuracy
        for name, scores in assessment.scores.items()
        if scores.accuracy is not None
    }
    outcomes = assessment.main_outcomes
    calibration = Calibration.stored_in(assessment.reference)
    return FitResult(
        model=trained.model,
        task=task.name,
        val_accuracy=accuracies.get(trained.held_out.name) if trained.held_out else None,
        test_accuracy=accuracies.get("test"),
        accuracy_by_split=accuracies,
        images_by_split=data.splits.sizes(),
        labels=data.splits.classes,
        scores=assessment.scores,
        balanced=assessment.balanced,
        interrupted=trained.history.interrupted,
        branches=trained.branches,
        method=trained.method,
        reason=trained.reason,
        best_epoch=trained.history.best_epoch,
        epochs=trained.history.epochs,
        detection=assessment.detection,
        strays=[int(row) for row in trained.strays],
        stray_names=[data.dataset.names[row] for row in trained.strays],
        input_size=data.preprocessing.input_size,
        seconds_per_image=_seconds_per_image(eval_view(trained.model), data.preprocessing),
        threshold=calibration.threshold_at(USUAL_RATE) if calibration else None,
        _guesses=(outcomes.truth.numpy(), outcomes.answers.numpy()) if outcomes else None,
        _inputs=inputs,
    )


def _unused_name(out: Path) -> Path:
    out = out.resolve()
    names = (out.with_name(f"{out.name}-interrupted-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def deliver(make: Callable[[], Result], out: Out, force: bool) -> Result:
    """Makes and saves the result. The first Ctrl-C waits for that."""
    with finishing() as pressed:
        result = make()
        if out is not None:
            folder = Path(out)
            # Half a run must not replace a whole one.
            if result.interrupted and folder.exists() and any(folder.iterdir()):
                folder = _unused_name(folder)
            result.save(folder, force=force)
    result.interrupted |= pressed.is_set()
    if result.interrupted:
        warnings.warn("Interrupted: this is the best model so far.", stacklevel=3)
    return result
