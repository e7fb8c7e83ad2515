"""What `fit` and `probe` share: the checks before the work, and the result after it."""

import os
import warnings
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from ..data.dataset import Dataset
from ..errors import HybridsError, option
from ..hub.layout import FOLDER
from ..hub.resolve import ModelLike, model_sources
from ..output.files import check_output
from ..training.assess import Assessment
from ..training.interrupts import finishing
from ..training.job import Job
from ..training.trained import Trained
from .results import TrainingResult

Out = str | os.PathLike[str] | None
Result = TypeVar("Result", bound=TrainingResult)
MOST_LABELS = 500_000


def checked_inputs(
    data: Dataset, models: Iterable[ModelLike | None], max_labels: int | None, out: Out, force: bool
) -> tuple[Path, ...]:
    """The files that are read, once it is known that the work can be done and `out` written."""
    if min(len(data), max_labels or len(data)) > MOST_LABELS:
        raise HybridsError(
            f"{data.title} has {len(data):,} images, over the limit of {MOST_LABELS:,}; "
            f"use {option('max_labels')}, or timm's train.py, which streams."
        )
    inputs = (
        *data.sources,
        *(path for model in models if model is not None for path in model_sources(model)),
    )
    if out is not None:
        check_output(Path(out), force, FOLDER, inputs=inputs)
    return tuple(path.absolute() for path in inputs)


def result_fields(
    job: Job, trained: Trained, found: Assessment, inputs: tuple[Path, ...]
) -> dict[str, Any]:
    """Those of a `TrainingResult`."""
    accuracies = {name: own.accuracy for name, own in found.scores.items()}
    return {
        "model": trained.model,
        "val_accuracy": accuracies.get(trained.held_out.name) if trained.held_out else None,
        "test_accuracy": accuracies.get("test"),
        "accuracy_by_split": accuracies,
        "images_by_split": job.splits.sizes(),
        "labels": job.splits.classes,
        "scores": found.scores,
        "balanced": job.balanced,
        "interrupted": trained.history.interrupted,
        "branches": trained.branches,
        "_guesses": found.guesses,
        "_inputs": inputs,
    }


def _unused_name(out: Path) -> Path:
    names = (
        out.resolve().with_name(f"{out.resolve().name}-interrupted-{number}") for number in count(1)
    )
    return next(name for name in names if not name.exists())


def deliver(make: Callable[[], Result], out: Out, force: bool) -> Result:
    """Makes and saves the result. The first Ctrl-C waits for that."""
    with finishing() as pressed:
        result = make()
        if out is not None:
            # Half a run must not replace a whole one.
            taken = result.interrupted and Path(out).exists() and any(Path(out).iterdir())
            result.save(_unused_name(Path(out)) if taken else out, force=force)
    result.interrupted |= pressed.is_set()
    if result.interrupted:
        warnings.warn("Interrupted: this is the best model so far.", stacklevel=3)
    return result
