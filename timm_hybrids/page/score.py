"""How often the guess was right, on images that were drawn at random."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from scipy.stats import binomtest

# The guesses get better, so only the later half count, within these bounds.
FEWEST_COUNTED = 20
MOST_COUNTED = 100
FEWEST_TO_SHOW = 5
MOST_POINTS = 60


@dataclass(kw_only=True)
class Trial:
    """A drawn image, and the guess from before it first had a label. There were `labels` then."""

    row: int
    guess: str
    labels: int


@dataclass(frozen=True, kw_only=True)
class Point:
    """With so many `labels`, the latest guesses were `right` in so many `trials`.

    `low` and `high` bound the exact 95% interval of that share.
    """

    labels: int
    right: int
    trials: int
    low: float
    high: float


@cache
def _interval(right: int, trials: int) -> tuple[float, float]:
    interval = binomtest(right, trials).proportion_ci()
    return float(interval.low), float(interval.high)


def learning_curve(trials: Sequence[Trial], labels: Sequence[str | None]) -> list[Point]:
    """Guesses are held against the labels as they are now, so a corrected label counts."""
    judged = [trial for trial in trials if labels[trial.row] is not None]
    were_right = [trial.guess == labels[trial.row] for trial in judged]
    step = len(judged) // MOST_POINTS + 1
    points = []
    for end in reversed(range(len(judged), FEWEST_TO_SHOW - 1, -step)):
        counted = min(max(end // 2, FEWEST_COUNTED), MOST_COUNTED)
        window = were_right[:end][-counted:]
        right = sum(window)
        low, high = _interval(right, len(window))
        labels_then = judged[end - 1].labels
        points.append(
            Point(labels=labels_then, right=right, trials=len(window), low=low, high=high)
        )
    return points
