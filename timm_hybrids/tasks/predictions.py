"""What `predict` gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..inference.model_run import ModelRun
from .good_only.detections import Detection
from .good_only.regions import Region

_COLUMN = {"json": False}  # The JSON has these row by row.


@dataclass(frozen=True, slots=True)
class Guess:
    """One of an image's likeliest classes.

    Args:
        label: The class, as text.
        probability: The model's probability for it.

    Example:
        >>> import torch
        >>> found = predict("ceit_nano_24", torch.rand(1, 24, 24), top_k=2)
        >>> best, second = found.predictions[0].top
        >>> best.probability >= second.probability
        True
    """

    label: str
    probability: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """One image's row, as in the command's JSON. Labels are text; what does not apply is None.

    Args:
        image: Its path, or its place in the array.
        label: The likeliest class.
        probability: The model's probability for that class; None for a detector.
        true_label: The data's label.
        unfamiliar: Whether the image is unlike the training data.
        novelty: How unlike, to rank by.
        top: The `top_k` likeliest classes, best first; or every tag, in order.
        unsure: With `min_probability`, whether the probability is under it.
        regions: From a detector, the parts of the image that are over the threshold.
        value: From a model of numbers, the number.
        interval: The lowest and the highest number of its 90% interval.
        tags: From a model of tags, those that the image has.

    Example:
        >>> import torch
        >>> row = predict("ceit_nano_24", torch.rand(1, 24, 24)).predictions[0]
        >>> row.image, row.true_label, row.unfamiliar
        ('0', None, True)
    """

    image: str
    label: str
    probability: float | None
    true_label: str | None
    unfamiliar: bool | None
    novelty: float | None
    top: tuple[Guess, ...]
    unsure: bool | None = None
    regions: list[Region] | None = None
    value: float | None = None
    interval: tuple[float, float] | None = None
    tags: list[str] | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Predictions:
    """The predictions for N images and K classes, as columns and as rows.

    Args:
        labels: The likeliest class of each image: text or integers, as `fit` was given them. A
            detector gives the name of its good class, or "fault".
        probabilities: N×K, in the order of `classes`; a detector has no columns.
        classes: The model's classes, of the type of `labels`; the outputs' numbers if it has no
            class names.
        names: Each image's path, or its place in the array.
        unfamiliar: For each image, whether it is unlike the training data; None without a reference
            that can tell.
        novelty: How unlike, to rank by; None as `unfamiliar` is.
        predictions: The same as a row for each image.
        accuracy: On the labelled images, without those seen in training unless all are; None if
            there are none.
        accuracy_by_split: For each split that the data names.
        shifted: `check`'s verdict on the whole batch.
        scores: For each split, or under "all" where the data has none. Copies of training images,
            and images of their groups, are scored apart under a name that ends in "seen in
            training".
        false_alarm_rate: The rate that holds for `unfamiliar`: the one asked for, unless the
            reference is too small.
        skipped: The names of the damaged images that were left out.
        note: How many are unfamiliar and how many are expected by chance, or why they cannot be
            judged.
        detection: A detector's scores on the labelled images; otherwise None.
        maps: With `maps=True`, the novelty at each pixel: N×H×W, or an array of arrays if the
            images differ in size.
        task: The model's, as in its contract.
        threshold: The novelty above which an image is `unfamiliar`, however it was set.
        unsure: With `min_probability`, whether each image's probability is under it. `labels` still
            holds the best guess.
        regions: From a detector, a list for each image, oddest first. It is empty if the image
            passed.
        values: From a model of numbers, one for each image.
        intervals: N×2, which hold 90% of the true values; None if `fit` could hold out too few
            images.
        tags: From a model of tags, N×K booleans in the order of `classes`.

    Example:
        >>> import torch
        >>> found = predict("ceit_nano_24", torch.rand(8, 24, 24))
        >>> oddest = [found.names[index] for index in found.novelty.argsort()[-3:]]
    """

    labels: np.ndarray = field(metadata=_COLUMN)
    probabilities: np.ndarray = field(metadata=_COLUMN)
    classes: np.ndarray = field(metadata=_COLUMN)
    names: list[str] = field(metadata=_COLUMN)
    unfamiliar: np.ndarray | None = field(metadata=_COLUMN)
    novelty: np.ndarray | None = field(metadata=_COLUMN)
    predictions: list[Prediction]
    accuracy: float | None = None
    accuracy_by_split: dict[str, float] = field(default_factory=dict)
    shifted: bool | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    false_alarm_rate: float | None
    skipped: list[str] = field(default_factory=list)
    note: str = ""
    detection: Detection | None = None
    maps: np.ndarray | None = field(default=None, metadata=_COLUMN)
    task: str
    threshold: float | None
    unsure: np.ndarray | None = field(default=None, metadata=_COLUMN)
    regions: list[list[Region]] | None = field(default=None, metadata=_COLUMN)
    values: np.ndarray | None = field(default=None, metadata=_COLUMN)
    intervals: np.ndarray | None = field(default=None, metadata=_COLUMN)
    tags: np.ndarray | None = field(default=None, metadata=_COLUMN)

    def __repr__(self) -> str:
        parts = [f"{len(self.names)} images"]
        for split, scores in list(self.scores.items())[-3:]:
            parts.append(f"{scores.headline().partition(' (')[0]} ({split})")
        if self.unfamiliar is None or self.false_alarm_rate is None:
            parts.append("no flags for unfamiliar images (see .note)")
        else:
            rate = f"{100 * self.false_alarm_rate:.3g}%"
            parts.append(f"{self.unfamiliar.sum()} unfamiliar at a rate of {rate}")
        if self.unsure is not None:
            parts.append(f"{self.unsure.sum()} unsure")
        if self.shifted:
            parts.append("shifted")
        if self.skipped:
            parts.append(f"{len(self.skipped)} skipped")
        return f"<Predictions: {', '.join(parts)}>"


def _cells(column: np.ndarray | None, count: int) -> list[Any]:
    return [None] * count if column is None else column.tolist()


def predictions_of(
    run: ModelRun,
    task: str,
    *,
    labels: np.ndarray,
    classes: np.ndarray,
    true_labels: Sequence[str | None],
    probabilities: np.ndarray | None = None,
    tops: Sequence[tuple[Guess, ...]] | None = None,
    unsure: np.ndarray | None = None,
    regions: list[list[Region]] | None = None,
    values: np.ndarray | None = None,
    intervals: np.ndarray | None = None,
    tags: np.ndarray | None = None,
) -> Predictions:
    """A task's answers, as columns and as rows, beside what the run found. It has no scores yet."""
    count = len(run.rows)
    names = run.names
    label_cells = labels.tolist()
    unfamiliar_cells = _cells(run.unfamiliar, count)
    novelty_cells = _cells(run.novelty, count)
    unsure_cells = _cells(unsure, count)
    value_cells = _cells(values, count)
    interval_cells = _cells(intervals, count)
    rows = [
        Prediction(
            image=names[index],
            label=str(label_cells[index]),
            probability=tops[index][0].probability if tops and tags is None else None,
            true_label=true_labels[index],
            unfamiliar=unfamiliar_cells[index],
            novelty=novelty_cells[index],
            top=tops[index] if tops else (),
            unsure=unsure_cells[index],
            regions=None if regions is None else regions[index],
            value=value_cells[index],
            interval=interval_cells[index] and tuple(interval_cells[index]),
            tags=None if tags is None else classes[tags[index]].tolist(),
        )
        for index in range(count)
    ]
    return Predictions(
        task=task,
        labels=labels,
        probabilities=np.zeros((count, 0), np.float32) if probabilities is None else probabilities,
        classes=classes,
        names=names,
        unfamiliar=run.unfamiliar,
        novelty=run.novelty,
        predictions=rows,
        false_alarm_rate=run.predictor.false_alarm_rate,
        threshold=run.predictor.threshold,
        unsure=unsure,
        regions=regions,
        values=values,
        intervals=intervals,
        tags=tags,
    )
