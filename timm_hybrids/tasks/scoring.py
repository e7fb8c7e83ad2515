"""What tasks share in scoring and showing the images of a run."""

import math
import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from matplotlib.figure import Figure

from ..data.preprocess import decode
from ..inference.learnt import SEEN, scored_apart
from ..inference.model_run import ModelRun
from ..output.sheet import MOST_SHOWN, image_sheet, short_name
from .head_task import HeadTask
from .predictions import Predictions
from .trained import SplitScores

Kind = TypeVar("Kind", bound=SplitScores)
FEWEST_GROUPS = 5
RESAMPLES = 1000


def labelled_positions(run: ModelRun) -> np.ndarray:
    return np.flatnonzero([run.data.labels[row] is not None for row in run.rows])


def overall_positions(run: ModelRun) -> np.ndarray:
    """The labelled images that the model did not learn from; or all, if it learnt from all."""
    labelled = labelled_positions(run)
    seen = run.seen[labelled]
    return labelled if seen.all() else labelled[~seen]


def score_splits(run: ModelRun, score: Callable[[np.ndarray], Kind]) -> dict[str, Kind]:
    """With a warning for each reason to doubt a score. `score` takes positions in the run.

    Images that the model learnt from are scored apart.
    """
    unsplit = "no split" if any(run.data.splits[row] for row in run.rows) else "all"
    by_split: dict[str, list[int]] = {}
    for position in labelled_positions(run).tolist():
        split = run.data.splits[run.rows[position]] or unsplit
        name = scored_apart(split) if run.seen[position] else split
        by_split.setdefault(name, []).append(position)
    scores = {}
    for name, positions in by_split.items():
        scores[name] = score(np.array(positions))
        if name.endswith(SEEN):
            copies = f"{len(positions)} images are copies of training images or share their group"
            messages = [f"{copies}: see {name!r}."]
        else:
            messages = scores[name].cautions("scored" if name == unsplit else name)
        for message in messages:
            warnings.warn(message, stacklevel=4)
    return scores


def bootstrap_interval(
    statistic: Callable[[np.ndarray], np.ndarray],
    groups: np.ndarray,
    low: float = -math.inf,
    high: float = math.inf,
) -> tuple[float, float] | None:
    """The 95% interval, within `low` and `high`, by the Bayesian bootstrap of whole groups.

    `statistic` takes rows of weights for the images, each of which sums to 1, and gives a value
    for each row.
    """
    from scipy.special import stdtrit

    groups = np.unique(groups, return_inverse=True)[1]
    count = groups.max() + 1
    if count < FEWEST_GROUPS:
        return None
    random = np.random.RandomState(0)
    values = []
    for _ in range(RESAMPLES // 50):
        weights = random.exponential(size=(50, count))[:, groups]
        values.append(statistic(weights / weights.sum(1, keepdims=True)))
    ends = np.quantile(np.concatenate(values), [0.025, 0.975])
    value = statistic(np.full((1, len(groups)), 1 / len(groups)))[0]
    # Resampling few groups shows too little spread.
    widening = stdtrit(count - 1, 0.975) / 1.96 * math.sqrt((count + 1) / (count - 1))
    ends = (value + widening * (ends - value)).clip(low, high)
    return float(ends[0]), float(ends[1])


def captioned_sheet(
    predictions: Predictions, run: ModelRun, positions: np.ndarray, title: str, task: HeadTask
) -> Figure:
    """The first of these images, each with its map, its answer and any true label."""
    positions = positions[:MOST_SHOWN]
    captions = []
    for position in positions:
        row = predictions.predictions[position]
        lines = [short_name(row.image), row.label[:22]]
        if row.true_label is not None:
            lines.append(f"true: {row.true_label[:16]}")
        captions.append("\n".join(lines))
    images = decode(run.data, run.rows[positions], run.predictor.preprocessing, warn=False)
    return image_sheet(images, captions, title, task.heat(run, positions.tolist()))
