"""Scores in the form that a contract stores."""

from ..contracts import BALANCED, RECALL, Metric
from ..inference.scores import Scores

WORST_CLASSES = 3


def metric_of(scores: Scores, data: str) -> Metric:
    """One split's accuracy, with what keeps it from flattering. `data` names the images."""
    missed = [
        Metric(f"{RECALL}{name} ({own.images} images)", own.recall, data, "measured")
        for name, own in scores.per_class.items()
        if own.recall is not None and own.recall < 1
    ]
    details = (
        Metric(BALANCED, scores.balanced_accuracy, data, "measured", scores.interval, images=scores.images),
        Metric("accuracy of always guessing the commonest class", scores.majority_accuracy, data, "measured"),
        *sorted(missed, key=lambda metric: metric.value)[:WORST_CLASSES],
    )
    return Metric("accuracy", scores.accuracy, data, "measured", details=details, images=scores.images)
