"""How near numbers came: the mean absolute error and R², with intervals."""

from dataclasses import dataclass, replace

import numpy as np

from ..contracts import Metric
from .scoring import bootstrap_interval


@dataclass(frozen=True, kw_only=True)
class NumberScores:
    """How close the predicted numbers of one split were. Errors are in the units of the labels.

    Args:
        mean_absolute_error: The mean distance between the predicted and the true number.
        error_interval: Its 95% confidence interval; None for fewer than five groups of images.
        r2: The share of the variance that is explained; None if the true numbers are all equal.
        r2_interval: Its 95% confidence interval, or None likewise.
        median_guess_error: The mean absolute error of always guessing these images' median.
        median_guess_r2: The R² of that guess.
        images: How many images were scored.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> images = load_digits().images[:40] / 16
        >>> scores = fit(images, images.mean((1, 2))).scores["cross-validation"]
        >>> scores.mean_absolute_error < scores.median_guess_error
        True
    """

    mean_absolute_error: float
    error_interval: tuple[float, float] | None
    r2: float | None
    r2_interval: tuple[float, float] | None
    median_guess_error: float
    median_guess_r2: float | None
    images: int

    @property
    def accuracy(self) -> None:
        """Numbers have none."""
        return None

    def headline(self) -> str:
        """The scores in one line."""
        line = f"mean absolute error {self.mean_absolute_error:.3g}"
        if self.error_interval:
            line += " (95% interval {:.3g} to {:.3g})".format(*self.error_interval)
        line += f" on {self.images} images"
        guess = f"always guessing the median errs by {self.median_guess_error:.3g}"
        if self.r2 is None:
            return f"{line}; {guess}"
        line += f"; R² {self.r2:.3f}"
        if self.r2_interval:
            line += " ({:.3f} to {:.3f})".format(*self.r2_interval)
        return f"{line}; {guess}, with an R² of {self.median_guess_r2:.3f}"

    def details(self) -> list[str]:
        """Further lines of a report: none."""
        return []

    def metrics(self, data: str) -> list[Metric]:
        """As a contract stores them. `data` names the images."""
        figures = [
            ("mean absolute error", self.mean_absolute_error, self.error_interval),
            ("mean absolute error of always guessing the median", self.median_guess_error, None),
            ("R²", self.r2, self.r2_interval),
            ("R² of always guessing the median", self.median_guess_r2, None),
        ]
        error, *others = (
            Metric(name, value, data, "measured", interval, images=self.images, is_fraction=False)
            for name, value, interval in figures
            if value is not None
        )
        return [replace(error, details=tuple(others))]

    def cautions(self, split: str) -> list[str]:
        """Why these scores say less than they seem to: one sentence each."""
        if self.error_interval is None:
            return [f"Too few {split} images or groups to tell how large the error is."]
        if self.r2 is None or self.error_interval[1] < self.median_guess_error:
            return []
        return [
            f"The model is not clearly better than always guessing the median: its {split} error "
            f"may be as large as {self.error_interval[1]:.3g}, and that guess errs by "
            f"{self.median_guess_error:.3g}. Check the labels, or add more."
        ]


def _r2(truth: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of `weights`, which sums to 1."""
    centred = truth - truth.mean()
    variance = weights @ centred**2 - (weights @ centred) ** 2
    return 1 - weights @ (answers - truth) ** 2 / variance.clip(min=1e-6 * truth.var())


def score_numbers(truth: np.ndarray, answers: np.ndarray, groups: np.ndarray) -> NumberScores:
    truth = truth.astype(float)
    errors = np.abs(answers - truth)
    median = np.full_like(truth, np.median(truth))
    evenly = np.full((1, len(truth)), 1 / len(truth))
    scores = NumberScores(
        mean_absolute_error=float(errors.mean()),
        error_interval=bootstrap_interval(lambda weights: weights @ errors, groups, low=0),
        r2=None,
        r2_interval=None,
        median_guess_error=float(np.abs(median - truth).mean()),
        median_guess_r2=None,
        images=len(truth),
    )
    if not np.ptp(truth):
        return scores
    return replace(
        scores,
        r2=float(_r2(truth, answers, evenly)[0]),
        r2_interval=bootstrap_interval(
            lambda weights: _r2(truth, answers, weights), groups, high=1
        ),
        median_guess_r2=float(_r2(truth, median, evenly)[0]),
    )
