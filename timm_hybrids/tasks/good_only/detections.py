"""How well a detector tells faults from good images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...contracts import Metric, share_of_images
from ...inference.shift.threshold import Calibration

# The report also gives the catch at the thresholds for these rates.
OTHER_RATES = (0.01, 0.05, 0.1, 0.2)


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """What one threshold does on the labelled images.

    Args:
        threshold: The novelty above which an image is flagged.
        caught: The share of all faulty images that are over it.
        false_alarms: The share of good images that are over it; None without any.

    Example:
        >>> print(OperatingPoint(threshold=1.25, caught=0.9, false_alarms=0.05))
        threshold 1.25: catches 90% of the faults, and flags 5.0% of the good images
    """

    threshold: float
    caught: float
    false_alarms: float | None

    def __str__(self) -> str:
        line = f"threshold {self.threshold:g}: catches {self.caught:.0%} of the faults"
        if self.false_alarms is None:
            return line
        return f"{line}, and flags {self.false_alarms:.1%} of the good images"


@dataclass(frozen=True)
class Detection:
    """How a detector did on labelled images that it had not learnt. Every score is a fraction.

    Args:
        auroc: The chance that a faulty image gets a higher novelty than a good one; None unless
            there are both.
        interval: Its 95% confidence interval.
        caught: For each fault, the share of its images that were flagged.
        false_alarms: The share of good images that were flagged; None without any.
        false_alarm_rate: The rate that the threshold was set for.
        images: How many images each class has.
        thresholds: What a few thresholds would do, highest first. One of them catches every
            fault. It is empty without faults.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=2)
        >>> images = digits.images[:60] / 16
        >>> labels = digits.target[:60]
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
    thresholds: tuple[OperatingPoint, ...] = ()

    def _good_images(self) -> int:
        return sum(count for name, count in self.images.items() if name not in self.caught)

    def details(self) -> list[str]:
        """Further lines of a report."""
        return [str(point) for point in self.thresholds]

    def __str__(self) -> str:
        parts = [
            f"caught {share:.0%} of {self.images[name]} {name}"
            for name, share in self.caught.items()
        ]
        if self.false_alarms is not None:
            good = self._good_images()
            parts.append(f"false alarms on {self.false_alarms:.1%} of {good} good images")
        line = f"at a rate of {100 * self.false_alarm_rate:.3g}%, {'; '.join(parts)}"
        if self.auroc is None or self.interval is None:
            return line
        low, high = self.interval
        return f"AUROC {self.auroc:.1%} (95% interval {low:.1%} to {high:.1%}); {line}"


def detection_metrics(detection: Detection, data: str) -> list[Metric]:
    """As a contract stores them. `data` names the images."""
    rate = f"at a rate of {detection.false_alarm_rate:.1%}"
    metrics = []
    if detection.auroc is not None:
        images = sum(detection.images.values())
        metrics.append(
            Metric("AUROC", detection.auroc, data, "measured", detection.interval, images=images)
        )
    for name, share in detection.caught.items():
        images = detection.images[name]
        metrics.append(share_of_images(f"{name} caught {rate}", share, data, "measured", images))
    if detection.false_alarms is not None:
        name = f"false alarms {rate}"
        images = detection._good_images()
        metrics.append(share_of_images(name, detection.false_alarms, data, "measured", images))
    return metrics


def _auroc_interval(auroc: float, good: int, faulty: int) -> tuple[float, float]:
    """Newcombe's score interval (2006), which stays wide when few images are all ranked rightly."""
    values = np.linspace(0, 1, 2001)
    others = (good + faulty) / 2 - 1
    inflation = 1 + others * ((1 - values) / (2 - values) + values / (1 + values))
    error = np.sqrt(values * (1 - values) * inflation / (good * faulty))
    inside = values[np.abs(values - auroc) <= 1.96 * error + 5e-4]
    return float(inside[0]), float(inside[-1])


def _operating_points(
    novelty: np.ndarray, faulty: np.ndarray, calibration: Calibration
) -> tuple[OperatingPoint, ...]:
    """The thresholds have two decimals, so that they can be typed as they are shown."""
    if not faulty.any():
        return ()
    thresholds = {round(calibration.threshold_at(rate), 2) for rate in OTHER_RATES}
    under_every_fault = (math.ceil(100 * float(novelty[faulty].min()) - 1e-3) - 1) / 100
    thresholds.add(under_every_fault)
    return tuple(
        OperatingPoint(
            threshold=threshold,
            caught=float((novelty[faulty] > threshold).mean()),
            false_alarms=None if faulty.all() else float((novelty[~faulty] > threshold).mean()),
        )
        for threshold in sorted(thresholds, reverse=True)
    )


def score_detection(
    labels: Sequence[str],
    *,
    good: str,
    novelty: np.ndarray,
    threshold: float,
    rate: float,
    calibration: Calibration,
    groups: np.ndarray,
) -> Detection:
    """The images of one group count as one in the interval."""
    from sklearn.metrics import roc_auc_score

    names = np.array(labels)
    faulty = names != good
    auroc = None
    interval = None
    if faulty.any() and not faulty.all():
        auroc = float(roc_auc_score(faulty, novelty))
        interval = _auroc_interval(auroc, len(set(groups[~faulty])), len(set(groups[faulty])))
    flagged = novelty > threshold
    shares = {str(name): float(flagged[names == name].mean()) for name in np.unique(names)}
    return Detection(
        auroc=auroc,
        interval=interval,
        caught={name: share for name, share in shares.items() if name != good},
        false_alarms=shares.get(good),
        false_alarm_rate=rate,
        images={name: int((names == name).sum()) for name in shares},
        thresholds=_operating_points(novelty, faulty, calibration),
    )
