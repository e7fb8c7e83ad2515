"""The images that every model of a comparison is trained, chosen and scored on."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..contracts import Preprocessing
from ..data.corruptions import corrupt
from ..data.splits import Splits
from ..features.training_data import RunSettings, TrainingData, load_for_epochs
from ..training.batches import Labelled

CORRUPTED = "test_corrupted"


@dataclass(frozen=True, kw_only=True)
class ScoredSplit:
    """Images that choose nothing. `groups` numbers their groups from 0, with copies joined."""

    images: Tensor
    classes: Tensor
    groups: np.ndarray


@dataclass(frozen=True, kw_only=True)
class StudyData:
    """Decoded splits.

    Args:
        train: The images that are learnt.
        validation: Those that choose each run's epoch.
        tests: Those that are scored, by the name of their split.
        classes: The names of the classes.
        made: The splits that the data did not give.
        left_out: For each given split, how many images share a group with one that is learnt
            or that chooses the epoch.
    """

    train: Labelled
    validation: Labelled
    tests: dict[str, ScoredSplit]
    classes: tuple[str, ...]
    made: list[str]
    left_out: dict[str, int]

    def _splits(self) -> dict[str, Labelled | ScoredSplit]:
        return {"train": self.train, "val": self.validation, **self.tests}

    def sizes(self) -> dict[str, int]:
        return {name: len(split.images) for name, split in self._splits().items()}

    def sha256(self) -> str:
        tensors = []
        for split in self._splits().values():
            tensors += [split.images, split.classes]
        return sha256_of(tensors)

    def has_groups(self) -> bool:
        """Whether any scored images belong together, as copies or by the data's groups."""
        return any(test.groups.max() + 1 < len(test.groups) for test in self.tests.values())


def sha256_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.flatten().contiguous().numpy().data)
    return digest.hexdigest()


def _labelled(data: TrainingData, split: str) -> Labelled:
    rows = data.splits.rows[split]
    return Labelled(images=data.images.pixels(rows), classes=data.splits.targets(rows))


def _scored_splits(data: TrainingData) -> dict[str, ScoredSplit]:
    tests = {}
    for name, rows in data.splits.rows.items():
        if name in ("train", "val"):
            continue
        _, groups = np.unique(data.images.groups(rows), return_inverse=True)
        tests[name] = ScoredSplit(
            images=data.images.pixels(rows), classes=data.splits.targets(rows), groups=groups
        )
    return tests


def _count_left_out(
    given: Splits, data: TrainingData, tests: dict[str, ScoredSplit]
) -> dict[str, int]:
    kept = data.splits.sizes() | {name: len(test.images) for name, test in tests.items()}
    counts = {}
    for name, size in given.sizes().items():
        missing = size - kept.get(name, 0)
        if name != "train" and missing:
            counts[name] = missing
    return counts


def load_study_data(
    given: Splits, preprocessing: Preprocessing, settings: RunSettings
) -> StudyData:
    """Makes the splits that are missing. A lone test split gets a corrupted twin."""
    data = load_for_epochs(given, preprocessing, settings, need_test=True)
    tests = _scored_splits(data)
    made = list(data.splits.made)
    if len(tests) == 1:
        clean = tests["test"]
        tests[CORRUPTED] = ScoredSplit(
            images=corrupt(clean.images, settings.seed), classes=clean.classes, groups=clean.groups
        )
        made.append(CORRUPTED)
    return StudyData(
        train=_labelled(data, "train"),
        validation=_labelled(data, "val"),
        tests=tests,
        classes=data.splits.classes,
        made=made,
        left_out=_count_left_out(given, data, tests),
    )
