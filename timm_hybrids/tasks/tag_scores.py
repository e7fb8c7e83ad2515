"""How well tags were found: precision, recall and F1, with an interval."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..contracts import Metric
from ..errors import some
from .scoring import bootstrap_interval

FEWEST_SCORED = 5


@dataclass(frozen=True)
class OneTagScores:
    """How well one tag was found: an entry of `TagScores.per_tag`.

    Args:
        precision: The share of the images that were given it that have it; None if none was.
        recall: The share of its images that were given it; None if it has none.
        f1: The harmonic mean of the two; None if it has no images.
        images: How many of the scored images have it.

    Example:
        >>> OneTagScores(precision=1.0, recall=0.5, f1=2 / 3, images=4).recall
        0.5
    """

    precision: float | None
    recall: float | None
    f1: float | None
    images: int


def _percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.0%}"


@dataclass(frozen=True, kw_only=True)
class TagScores:
    """How well one split was tagged. Every score is a fraction.

    Args:
        f1: The mean F1 of the tags that some scored image has; None if there is no such tag.
        interval: Its 95% confidence interval; None for fewer than five groups of images.
        always_f1: The mean F1 of giving every image every tag.
        accuracy: The share of images whose tags were all right.
        images: How many images were scored.
        per_tag: Precision, recall, F1 and images, by tag.

    Example:
        >>> import numpy as np
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=4)
        >>> tags = np.stack([digits.target % 2, digits.target // 2], 1)
        >>> scores = fit(digits.images[:40] / 16, tags[:40]).scores["cross-validation"]
        >>> scores.f1 > scores.always_f1, list(scores.per_tag)
        (True, ['0', '1'])
    """

    f1: float | None
    interval: tuple[float, float] | None
    always_f1: float | None
    accuracy: float
    images: int
    per_tag: dict[str, OneTagScores] = field(repr=False)

    def headline(self) -> str:
        """The scores in one line."""
        all_right = f"all tags right on {self.accuracy:.1%}"
        if self.f1 is None:
            return f"no F1: none of the {self.images} images has a tag; {all_right}"
        interval = (
            " (95% interval {:.1%} to {:.1%})".format(*self.interval) if self.interval else ""
        )
        return (
            f"mean F1 {self.f1:.1%}{interval} on {self.images} images; {all_right}; "
            f"giving every tag to every image gets an F1 of {self.always_f1:.1%}"
        )

    def details(self) -> list[str]:
        """A line for each tag; of over 20, for those with the lowest F1."""
        worst = sorted(self.per_tag, key=lambda name: self.per_tag[name].f1 or 0)[:20]
        return [
            f"{name}: precision {_percent(tag.precision)}, recall {_percent(tag.recall)} "
            f"of {tag.images}, F1 {_percent(tag.f1)}"
            for name, tag in self.per_tag.items()
            if name in worst
        ]

    def metrics(self, data: str) -> list[Metric]:
        """As a contract stores them. `data` names the images."""
        if self.f1 is None:
            return []
        figures = {"mean F1 of giving every tag to every image": self.always_f1}
        for name, tag in self.per_tag.items():
            of_tag = f"of {name} ({tag.images} images)"
            figures[f"precision {of_tag}"] = tag.precision
            figures[f"recall {of_tag}"] = tag.recall
            figures[f"F1 {of_tag}"] = tag.f1
        details = tuple(
            Metric(name, value, data, "measured")
            for name, value in figures.items()
            if value is not None
        )
        return [Metric("mean F1", self.f1, data, "measured", self.interval, details, self.images)]

    def cautions(self, split: str) -> list[str]:
        """Why these scores say less than they seem to: one sentence each."""
        messages = []
        if self.interval and self.always_f1 and self.interval[0] <= self.always_f1:
            messages.append(
                "The model is not clearly better than giving every tag to every image: its "
                f"{split} F1 may be as low as {self.interval[0]:.1%}, and that guess gets "
                f"{self.always_f1:.1%}. Check the labels, or add more."
            )
        counts = {name: tag.images for name, tag in self.per_tag.items()}
        few = [f"{name} ({count})" for name, count in counts.items() if count < FEWEST_SCORED]
        if few:
            messages.append(
                f"Too few {split} images to tell how well these tags are found: {some(few)}."
            )
        return messages


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _f1_interval(
    truth: np.ndarray, answers: np.ndarray, groups: np.ndarray
) -> tuple[float, float] | None:
    """For the mean F1 of these tags. It stays wide where a tag has a few images, all found."""
    hits = (truth & answers).astype(float)
    marks = truth.astype(float) + answers

    def mean_f1(weights: np.ndarray) -> np.ndarray:
        return (2 * (weights @ hits) / (weights @ marks).clip(min=1e-12)).mean(1)

    interval = bootstrap_interval(mean_f1, groups, low=0, high=1)
    if interval is None:
        return None
    # Resampling shows no error where there was none. Yet n images, all found, allow a recall as
    # low as 0.025 ** (1 / n).
    counts = np.array([len(np.unique(groups[column])) for column in truth.T])
    recalls = 0.025 ** (1 / counts)
    shortfalls = 1 - 2 * recalls / (1 + recalls)
    unseen = float(np.linalg.norm(shortfalls)) / len(counts)
    f1 = float(mean_f1(np.ones((1, len(truth))))[0])
    return max(0.0, min(interval[0], f1 - unseen)), interval[1]


def score_tags(
    truth: np.ndarray, answers: np.ndarray, names: Sequence[str], groups: np.ndarray
) -> TagScores:
    """`truth` and `answers` are N×K booleans."""
    counts = truth.sum(0)
    given = answers.sum(0)
    hits = (truth & answers).sum(0)
    per_tag = {
        name: OneTagScores(
            precision=_share(hits[tag], given[tag]),
            recall=_share(hits[tag], counts[tag]),
            f1=_share(2 * hits[tag], counts[tag] + given[tag]) if counts[tag] else None,
            images=int(counts[tag]),
        )
        for tag, name in enumerate(names)
    }
    scores = TagScores(
        f1=None,
        interval=None,
        always_f1=None,
        accuracy=float((truth == answers).all(1).mean()),
        images=len(truth),
        per_tag=per_tag,
    )
    present = counts > 0
    if not present.any():
        return scores
    return replace(
        scores,
        f1=float(np.mean([tag.f1 for tag in per_tag.values() if tag.f1 is not None])),
        interval=_f1_interval(truth[:, present], answers[:, present], groups),
        always_f1=float(np.mean(2 * counts[present] / (counts[present] + len(truth)))),
    )
