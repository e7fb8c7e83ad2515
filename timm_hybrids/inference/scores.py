"""Scores that a rare class or a small sample cannot flatter, and the words for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..contracts import BALANCED, RECALL, Metric
from ..errors import some

_Z = 1.959964  # Of a two-sided 95% interval.
FEWEST_SCORED = 5


@dataclass(frozen=True)
class ClassScores:
    """How well one class was recognised: an entry of `Scores.per_class`.

    Args:
        recall: The share of its images that were right; None if it has none.
        precision: The share of the guesses of this class that were right; None if it was never guessed.
        images: How many of the scored images belong to it.

    Example:
        >>> ClassScores(recall=0.75, precision=1.0, images=4).recall
        0.75
    """

    recall: float | None
    precision: float | None
    images: int


@dataclass(frozen=True)
class Scores:
    """How well one split was classified. Every score is a fraction.

    Args:
        accuracy: The share of images that were right.
        balanced_accuracy: The mean recall of the classes that have scored images.
        interval: The 95% confidence interval of `balanced_accuracy`.
        majority_accuracy: The accuracy of always guessing the commonest class.
        images: How many images were scored.
        per_class: Recall, precision and images, by class name.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> scores = fit(digits.images[:30] / 16, digits.target[:30]).scores["cross-validation"]
        >>> scores.images, scores.interval[0] < scores.balanced_accuracy
        (30, True)
    """

    accuracy: float
    balanced_accuracy: float
    interval: tuple[float, float]
    majority_accuracy: float
    images: int
    per_class: dict[str, ClassScores] = field(repr=False)


def _design_effect(right: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> float:
    """How many images count as one, when those of a group tend to be right or wrong together."""
    from scipy.special import stdtrit

    groups = np.unique(groups, return_inverse=True)[1]
    count, weights = groups.max() + 1, 1 / np.bincount(targets)[targets]
    if count == len(groups):
        return 1.0
    residuals = weights * (right - np.average(right, weights=weights))
    if (
        count == 1 or not residuals.any()
    ):  # Nothing shows how alike they are, so a class counts once a group.
        return len(groups) / len(np.unique(groups * (targets.max() + 1) + targets))
    ratio = np.square(np.bincount(groups, residuals)).sum() / np.square(residuals).sum()
    # Few groups measure that ratio badly (Korn and Graubard, 1998).
    return float(max(1.0, ratio) * (stdtrit(count - 1, 0.975) / _Z) ** 2)


def _interval(recalls: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Exact (Clopper-Pearson) intervals for classes of like size, joined in squares (Zou and Donner, 2008).

    Pooling every class would hide one uncertain rare class among sure ones; pooling none fails for many tiny ones.
    """
    from scipy.special import betaincinv

    octaves, below, above = np.log2(counts / counts.min()).astype(int), [], []
    for octave in np.unique(octaves):
        own = octaves == octave
        mean, images = recalls[own].mean(), own.sum() ** 2 / (1 / counts[own]).sum()
        low = betaincinv(mean * images, (1 - mean) * images + 1, 0.025) if mean > 0 else 0.0
        high = betaincinv(mean * images + 1, (1 - mean) * images, 0.975) if mean < 1 else 1.0
        below.append(own.mean() * (mean - low))
        above.append(own.mean() * (high - mean))
    mean = float(recalls.mean())
    return max(0.0, mean - math.hypot(*below)), min(1.0, mean + math.hypot(*above))


def score(
    targets: ArrayLike,
    predicted: ArrayLike,
    classes: Sequence[str],
    groups: ArrayLike | None = None,
) -> Scores:
    """Scores one or more images. `targets` and `predicted` index `classes`; `groups` widen the interval."""
    targets, predicted = np.asarray(targets), np.asarray(predicted)
    right = targets == predicted
    counts, guesses, hits = (
        np.bincount(part, minlength=len(classes)) for part in (targets, predicted, targets[right])
    )
    present = counts > 0
    recalls = hits[present] / counts[present]
    effect = 1.0 if groups is None else _design_effect(right, targets, np.asarray(groups))
    return Scores(
        accuracy=int(right.sum()) / len(right),
        balanced_accuracy=float(recalls.mean()),
        interval=_interval(recalls, counts[present] / effect),
        majority_accuracy=int(counts.max()) / len(right),
        images=len(right),
        per_class={
            name: ClassScores(
                hit / count if count else None, hit / guessed if guessed else None, count
            )
            for name, hit, count, guessed in zip(
                classes, hits.tolist(), counts.tolist(), guesses.tolist(), strict=True
            )
        },
    )


def _present(scores: Scores) -> int:
    return sum(own.images > 0 for own in scores.per_class.values())


def for_all_classes(scores: Scores) -> Scores:
    """With an interval that also holds whatever the recall of the classes that had no scored image."""
    share, (low, high) = _present(scores) / len(scores.per_class), scores.interval
    return (
        scores if share == 1 else replace(scores, interval=(share * low, share * high + 1 - share))
    )


def headline(scores: Scores) -> str:
    (low, high), present, classes = scores.interval, _present(scores), len(scores.per_class)
    if present == 1 and classes > 1:
        return f"no balanced accuracy: all {scores.images} images are of one class; recall {scores.accuracy:.2%}"
    images = f"{scores.images} images" + (
        "" if present == classes else f" of {present} of the {classes} classes"
    )
    return (
        f"balanced accuracy {scores.balanced_accuracy:.1%} (95% interval {low:.1%} to {high:.1%}) on {images}; "
        f"accuracy {scores.accuracy:.2%}, where always guessing the commonest class gets {scores.majority_accuracy:.1%}"
    )


def _worst(scores: Scores) -> list[tuple[str, float, int]]:
    """The name, recall and images of the three classes with the lowest recall, if any image of theirs was wrong."""
    scored = [
        (name, own.recall, own.images)
        for name, own in scores.per_class.items()
        if own.recall is not None
    ]
    return sorted((entry for entry in scored if entry[1] < 1), key=lambda entry: entry[1])[:3]


def worst_classes(scores: Scores) -> str:
    return ", ".join(f"{name} {recall:.0%} of {images}" for name, recall, images in _worst(scores))


def metric_of(scores: Scores, data: str) -> Metric:
    """One split's accuracy as a contract stores it, with what keeps it from flattering. `data` names the images."""
    measured = partial(Metric, data=data, origin="measured")
    details = (
        measured(
            BALANCED, scores.balanced_accuracy, interval=scores.interval, images=scores.images
        ),
        measured("accuracy of always guessing the commonest class", scores.majority_accuracy),
        *(
            measured(f"{RECALL}{name} ({images} images)", recall)
            for name, recall, images in _worst(scores)
        ),
    )
    return measured("accuracy", scores.accuracy, details=details, images=scores.images)


def cautions(scores: Scores, split: str) -> list[str]:
    """Why these scores say less than they seem to: one warning each."""
    counts = {name: own.images for name, own in scores.per_class.items()}
    present = _present(scores)
    chance = 1 / (present if present > 1 else len(counts))
    messages = []
    if len(counts) > 1 and scores.interval[0] <= chance:
        messages.append(
            f"The model is not clearly better than always guessing the commonest class: its {split} balanced "
            f"accuracy may be as low as {scores.interval[0]:.1%}, and that guess gets {chance:.1%}. "
            "Check the labels, or add more."
        )
    # A rare class moves the mean as much as a common one, so it is held to twice the number.
    enough = min(2 * FEWEST_SCORED, max(FEWEST_SCORED, scores.images / present / 2))
    if few := [f"{name} ({count})" for name, count in counts.items() if count < enough]:
        messages.append(
            f"Too few {split} images to tell how well these classes are recognised: {some(few)}."
        )
    return messages
