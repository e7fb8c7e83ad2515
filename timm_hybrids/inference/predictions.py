"""What `predict` gives."""

from dataclasses import dataclass, field

import numpy as np

from .detections import Detection
from .scores import Scores

_COLUMN = {"json": False}  # The JSON has these row by row.


@dataclass(frozen=True, slots=True)
class Guess:
    """One of an image's likeliest classes.

    Args:
        label: The class, as text.
        probability: The model's probability for it.

    Example:
        >>> import torch
        >>> best, second = predict("ceit_nano_24", torch.rand(1, 24, 24), top_k=2).predictions[0].top
        >>> best.probability >= second.probability
        True
    """

    label: str
    probability: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """One image's row, as in the command's JSON: labels are text, and what is not known is None.

    Args:
        image: Its path, or its place in the array.
        label: The likeliest class.
        probability: The model's probability for that class; None for a detector.
        true_label: The data's label.
        unfamiliar: Whether the image is unlike the training data.
        novelty: How unlike, to rank by.
        top: The `top_k` likeliest classes, best first.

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


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The predictions for N images and K classes, as columns and as rows.

    Args:
        labels: The likeliest class of each image: text or integers, as `fit` was given them. A detector gives the name
            of its good class, or "fault".
        probabilities: N×K, in the order of `classes`; a detector has no columns.
        classes: The model's classes, of the type of `labels`; the outputs' numbers if it has no class names.
        names: Each image's path, or its place in the array.
        unfamiliar: For each image, whether it is unlike the training data; None without a reference that can tell.
        novelty: How unlike, to rank by; None as `unfamiliar` is.
        predictions: The same as a row for each image.
        accuracy: On the labelled images, without those seen in training unless all are; None if there are none.
        accuracy_by_split: For each split that the data names.
        shifted: `check`'s verdict on the whole batch.
        scores: For each split, or under "all" where the data has none. Copies of training images, and images of
            their groups, are scored apart under a name that ends in "seen in training".
        false_alarm_rate: The rate that holds for `unfamiliar`: the one asked for, unless the reference is too small.
        skipped: The names of the damaged images that were left out.
        note: How many are unfamiliar and how many are expected by chance, or why they cannot be judged.
        detection: A detector's scores on the labelled images; otherwise None.
        maps: With `maps=True`, the novelty at each pixel: N×H×W, or an array of arrays if the images differ in size.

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
    accuracy: float | None
    accuracy_by_split: dict[str, float]
    shifted: bool | None
    scores: dict[str, Scores]
    false_alarm_rate: float | None
    skipped: list[str]
    note: str
    detection: Detection | None = None
    maps: np.ndarray | None = field(default=None, metadata=_COLUMN)

    def __repr__(self) -> str:
        parts = [f"{len(self.names)} images", f"{len(self.classes)} classes"]
        for split, scores in list(self.scores.items())[-3:]:
            parts.append(f"balanced accuracy {scores.balanced_accuracy:.1%} ({split})")
        if self.unfamiliar is None or self.false_alarm_rate is None:
            parts.append("no flags for unfamiliar images (see .note)")
        else:
            parts.append(
                f"{self.unfamiliar.sum()} unfamiliar at a rate of {100 * self.false_alarm_rate:.3g}%"
            )
        if self.shifted:
            parts.append("shifted")
        if self.skipped:
            parts.append(f"{len(self.skipped)} skipped")
        return f"<Predictions: {', '.join(parts)}>"
