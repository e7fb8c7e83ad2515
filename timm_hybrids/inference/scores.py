"""Scores of classes that a rare class or a small sample cannot flatter, and the words for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from ..contracts import BALANCED, RECALL, Metric
from ..errors import some

_Z = 1.959964  # Of a two-sided 95% interval.
FEWEST_SCORED = 5
MIN_PROBABILITIES = (0.5, 0.8, 0.9, 0.99)


@dataclass(frozen=True)
class ClassScores:
    """How well one class was recognised: an entry of `Scores.per_class`.

    Args:
        recall: The share of its images that were right; None if it has none.
        precision: The share of the guesses of this class that were right; None if it was never
            guessed.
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
        answered: For a `min_probability` of 0.5, 0.8, 0.9 and 0.99: that value, how many images
            reach it, and how many of those were right.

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
    answered: tuple[tuple[float, int, int], ...] = field(default=(), repr=False)

    def _classes_scored(self) -> int:
        return sum(scores.images > 0 for scores in self.per_class.values())

    def _worst(self) -> list[tuple[str, float, int]]:
        """The name, recall and images of up to three classes that had mistakes, worst first."""
        mistaken = [
            (name, scores.recall, scores.images)
            for name, scores in self.per_class.items()
            if scores.recall is not None and scores.recall < 1
        ]
        return sorted(mistaken, key=lambda entry: entry[1])[:3]

    def for_all_classes(self) -> "Scores":
        """With an interval that holds whatever the recall of classes that had no scored image."""
        share = self._classes_scored() / len(self.per_class)
        low, high = self.interval
        return replace(self, interval=(share * low, share * high + (1 - share)))

    def headline(self) -> str:
        """The scores in one line."""
        scored = self._classes_scored()
        classes = len(self.per_class)
        if scored == 1 and classes > 1:
            return (
                f"no balanced accuracy: all {self.images} images are of one class; "
                f"recall {self.accuracy:.2%}"
            )
        low, high = self.interval
        which = "" if scored == classes else f" of {scored} of the {classes} classes"
        return (
            f"balanced accuracy {self.balanced_accuracy:.1%} "
            f"(95% interval {low:.1%} to {high:.1%}) on {self.images} images{which}; "
            f"accuracy {self.accuracy:.2%}, "
            f"where always guessing the commonest class gets {self.majority_accuracy:.1%}"
        )

    def details(self) -> list[str]:
        """Lines on the classes with the lowest recall, and on what `min_probability` keeps."""
        worst = [f"{name} {recall:.0%} of {images}" for name, recall, images in self._worst()]
        lines = [f"lowest recall: {', '.join(worst)}"] if worst else []
        for least, answered, right in self.answered:
            line = f"at a probability of {least} or more: {answered} of {self.images} answered"
            if answered:
                line += f", {right} right ({right / answered:.1%})"
            lines.append(line)
        return lines

    def metrics(self, data: str) -> list[Metric]:
        """The accuracy as a contract stores it, with what keeps it from flattering."""
        balanced = Metric(
            BALANCED, self.balanced_accuracy, data, "measured", self.interval, images=self.images
        )
        guessing = "accuracy of always guessing the commonest class"
        details = [balanced, Metric(guessing, self.majority_accuracy, data, "measured")]
        for name, recall, images in self._worst():
            details.append(Metric(f"{RECALL}{name} ({images} images)", recall, data, "measured"))
        for least, answered, right in self.answered:
            kept = f"at a probability of {least} or more ({answered} of {self.images} images)"
            details.append(Metric(f"answered {kept}", answered / self.images, data, "measured"))
            if answered:
                details.append(Metric(f"accuracy {kept}", right / answered, data, "measured"))
        accuracy = Metric("accuracy", self.accuracy, data, "measured", images=self.images)
        return [replace(accuracy, details=tuple(details))]

    def cautions(self, split: str) -> list[str]:
        """Why these scores say less than they seem to: one sentence each."""
        counts = {name: scores.images for name, scores in self.per_class.items()}
        scored = self._classes_scored()
        chance = 1 / (scored if scored > 1 else len(counts))
        messages = []
        if len(counts) > 1 and self.interval[0] <= chance:
            messages.append(
                "The model is not clearly better than always guessing the commonest class: "
                f"its {split} balanced accuracy may be as low as {self.interval[0]:.1%}, "
                f"and that guess gets {chance:.1%}. Check the labels, or add more."
            )
        # A rare class moves the mean as much as a common one, so it is held to twice the number.
        enough = min(2 * FEWEST_SCORED, max(FEWEST_SCORED, self.images / scored / 2))
        few = [f"{name} ({count})" for name, count in counts.items() if count < enough]
        if few:
            messages.append(
                f"Too few {split} images to tell how well these classes are recognised: "
                f"{some(few)}."
            )
        return messages


def _design_effect(right: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> float:
    """How many images count as one, when those of a group tend to be right or wrong together."""
    from scipy.special import stdtrit

    groups = np.unique(groups, return_inverse=True)[1]
    count = groups.max() + 1
    if count == len(groups):
        return 1.0
    weights = 1 / np.bincount(targets)[targets]
    residuals = weights * (right - np.average(right, weights=weights))
    if count == 1 or not residuals.any():
        # Nothing shows how alike they are, so a class counts once a group.
        return len(groups) / len(np.unique(groups * (targets.max() + 1) + targets))
    ratio = np.square(np.bincount(groups, residuals)).sum() / np.square(residuals).sum()
    # Few groups measure that ratio badly (Korn and Graubard, 1998).
    return float(max(1.0, ratio) * (stdtrit(count - 1, 0.975) / _Z) ** 2)


def _exact_interval(share: float, images: float) -> tuple[float, float]:
    """Clopper and Pearson's."""
    from scipy.special import betaincinv

    right = share * images
    wrong = (1 - share) * images
    low = betaincinv(right, wrong + 1, 0.025) if share > 0 else 0.0
    high = betaincinv(right + 1, wrong, 0.975) if share < 1 else 1.0
    return low, high


def _interval(recalls: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Exact intervals for classes of like size, joined in squares (Zou and Donner, 2008).

    Pooling every class would hide one uncertain rare class among sure ones, and pooling none
    fails for many tiny ones.
    """
    octaves = np.log2(counts / counts.min()).astype(int)
    below = []
    above = []
    for octave in np.unique(octaves):
        pooled = octaves == octave
        recall = recalls[pooled].mean()
        low, high = _exact_interval(recall, pooled.sum() ** 2 / (1 / counts[pooled]).sum())
        below.append(pooled.mean() * (recall - low))
        above.append(pooled.mean() * (high - recall))
    mean = float(recalls.mean())
    return max(0.0, mean - math.hypot(*below)), min(1.0, mean + math.hypot(*above))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _answered(right: np.ndarray, probabilities: np.ndarray) -> tuple[tuple[float, int, int], ...]:
    kept = {least: right[probabilities >= least] for least in MIN_PROBABILITIES}
    return tuple((least, len(answers), int(answers.sum())) for least, answers in kept.items())


def score(
    targets: ArrayLike,
    predicted: ArrayLike,
    classes: Sequence[str],
    groups: ArrayLike | None = None,
    probabilities: ArrayLike | None = None,
) -> Scores:
    """`targets` and `predicted` index `classes`, for one image or more.

    `groups` widen the interval. `probabilities` are those of the predicted classes.
    """
    targets = np.asarray(targets)
    predicted = np.asarray(predicted)
    right = targets == predicted
    counts = np.bincount(targets, minlength=len(classes))
    guesses = np.bincount(predicted, minlength=len(classes))
    hits = np.bincount(targets[right], minlength=len(classes))
    present = counts > 0
    recalls = hits[present] / counts[present]
    effect = 1.0 if groups is None else _design_effect(right, targets, np.asarray(groups))
    per_class = {
        name: ClassScores(
            recall=_share(int(hits[index]), int(counts[index])),
            precision=_share(int(hits[index]), int(guesses[index])),
            images=int(counts[index]),
        )
        for index, name in enumerate(classes)
    }
    return Scores(
        accuracy=int(right.sum()) / len(right),
        balanced_accuracy=float(recalls.mean()),
        interval=_interval(recalls, counts[present] / effect),
        majority_accuracy=int(counts.max()) / len(right),
        images=len(right),
        per_class=per_class,
        answered=() if probabilities is None else _answered(right, np.asarray(probabilities)),
    )
