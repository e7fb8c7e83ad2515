"""From each run's guesses to accuracies, baselines and paired differences."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from ..data.preprocess import to_floats
from .intervals import paired_difference, summarise, verdict
from .results import BaselineResult, Difference, ScoredRun, Summary
from .study_data import StudyData

# For each test split, seeds × images: whether the guess was right.
Hits = dict[str, np.ndarray]

_LARGEST_BASELINE_SIDE = 32


def hits_of(runs: Sequence[ScoredRun], data: StudyData) -> Hits:
    hits = {}
    for split, test in data.tests.items():
        guesses = np.array([run["guesses"][split] for run in runs])
        hits[split] = guesses == test.classes.numpy()
    return hits


def accuracies(hits: Hits, data: StudyData) -> dict[str, Summary]:
    return {split: summarise(hits[split], test.groups) for split, test in data.tests.items()}


def _pixel_vectors(images: Tensor) -> np.ndarray:
    height = min(_LARGEST_BASELINE_SIDE, images.shape[2])
    width = min(_LARGEST_BASELINE_SIDE, images.shape[3])
    return F.adaptive_avg_pool2d(to_floats(images), (height, width)).flatten(1).numpy()


def baselines(data: StudyData) -> list[BaselineResult]:
    """The commonest class, and a linear model on pixels."""
    pixels = _pixel_vectors(data.train.images)
    classes = data.train.classes.numpy()
    commonest = np.bincount(classes).argmax()
    logistic = LogisticRegression(C=20 / pixels.shape[1], max_iter=2000, tol=1e-3)
    linear = make_pipeline(StandardScaler(), logistic).fit(pixels, classes)

    commonest_hits = {}
    linear_hits = {}
    for split, test in data.tests.items():
        truth = test.classes.numpy()[None]  # As if from one seed.
        commonest_hits[split] = truth == commonest
        linear_hits[split] = truth == linear.predict(_pixel_vectors(test.images))
    return [
        BaselineResult(model="majority class", accuracy=accuracies(commonest_hits, data)),
        BaselineResult(model="linear on pixels", accuracy=accuracies(linear_hits, data)),
    ]


def differences(hits_by_model: Mapping[str, Hits], data: StudyData) -> list[Difference]:
    """Each model against every earlier one, on each test split."""
    rows: list[Difference] = []
    for split, test in data.tests.items():
        for control, model in combinations(hits_by_model, 2):
            summary = paired_difference(
                hits_by_model[model][split], hits_by_model[control][split], test.groups
            )
            rows.append(
                {
                    "model": model,
                    "against": control,
                    "split": split,
                    **summary,
                    "verdict": verdict(summary),
                }
            )
    return rows
