"""Scoring the labelled images of a run, split by split."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..inference.learnt import SEEN, scored_apart
from ..inference.model_run import ModelRun
from .trained import SplitScores

Kind = TypeVar("Kind", bound=SplitScores)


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
