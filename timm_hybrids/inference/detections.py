"""How well a detector tells faults from good images, and where it sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Contract

GOOD_CLASS, FAULT = "good class", "fault"


@dataclass(frozen=True)
class Detection:
    """How a detector did on labelled images that it had not learnt from. Every score is a fraction.

    Args:
        auroc: The chance that a faulty image gets a higher novelty than a good one; None unless there are both.
        interval: Its 95% confidence interval.
        caught: For each fault, the share of its images that were flagged.
        false_alarms: The share of good images that were flagged; None without any.
        false_alarm_rate: The rate that the threshold was set for.
        images: How many images each class has.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=2)
        >>> images, labels = digits.images[:60] / 16, digits.target[:60]
        >>> detector = fit(images[:30][labels[:30] == 1], labels[:30][labels[:30] == 1]).model
        >>> predict(detector, images[30:], labels[30:]).detection.auroc > 0.9
        True
    """

    auroc: float | None
    interval: tuple[float, float] | None
    caught: dict[str, float]
    false_alarms: float | None
    false_alarm_rate: float
    images: dict[str, int]

    def __str__(self) -> str:
        parts = [
            f"caught {share:.0%} of {self.images[name]} {name}"
            for name, share in self.caught.items()
        ]
        if self.false_alarms is not None:
            good = sum(count for name, count in self.images.items() if name not in self.caught)
            parts.append(f"false alarms on {self.false_alarms:.1%} of {good} good images")
        line = f"at a rate of {100 * self.false_alarm_rate:.3g}%, {'; '.join(parts)}"
        if self.auroc is None or self.interval is None:
            return line
        low, high = self.interval
        return f"AUROC {self.auroc:.1%} (95% interval {low:.1%} to {high:.1%}); {line}"


def good_class(contract: Contract) -> str:
    return dict(contract.settings).get(GOOD_CLASS, "good")


def _auroc_interval(auroc: float, good: int, faulty: int) -> tuple[float, float]:
    """Newcombe's score interval (2006), which stays wide when few images are all ranked rightly."""
    values, middle = np.linspace(0, 1, 2001), (good + faulty) / 2 - 1
    spread = 1 + middle * ((1 - values) / (2 - values) + values / (1 + values))
    inside = values[
        np.abs(values - auroc)
        <= 1.96 * np.sqrt(values * (1 - values) * spread / (good * faulty)) + 5e-4
    ]
    return float(inside[0]), float(inside[-1])


def score_detection(
    labels: Sequence[str],
    good: str,
    novelty: np.ndarray,
    flagged: np.ndarray,
    rate: float,
    units: np.ndarray,
) -> Detection:
    """Images of one unit count as one in the interval."""
    from sklearn.metrics import roc_auc_score

    names = np.array(labels)
    faulty, auroc, interval = names != good, None, None
    if faulty.any() and not faulty.all():
        auroc = float(roc_auc_score(faulty, novelty))
        interval = _auroc_interval(auroc, len(set(units[~faulty])), len(set(units[faulty])))
    shares = {str(name): float(flagged[names == name].mean()) for name in np.unique(names)}
    counts = {name: int((names == name).sum()) for name in shares}
    false_alarms = shares.pop(good, None)
    return Detection(auroc, interval, shares, false_alarms, rate, counts)


def enlarged(grid: Tensor, size: Sequence[int]) -> np.ndarray:
    """A detector's coarse map at an image's height and width."""
    return F.interpolate(grid[None, None], tuple(size), mode="bilinear")[0, 0].clamp(min=0).numpy()
