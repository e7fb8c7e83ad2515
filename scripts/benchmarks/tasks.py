"""The eight few-label tasks of the manual, and their splits by group."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import balanced_accuracy_score

from timm_hybrids import fit, predict

TASKS = ("latin", "steel", "clothes", "colour_photos", "satellite", "blood", "speech", "tiles")
TEST_SHARE = 0.4
MOST_IMAGES = 1000


@dataclass(frozen=True)
class Task:
    """Without natural groups, each image is its own."""

    images: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def load(cls, folder: Path, name: str) -> "Task":
        data = np.load(folder / f"{'letters' if name == 'latin' else name}.npz")
        rows = np.flatnonzero(
            np.char.startswith(data["labels"].astype(str), "Latin" if name == "latin" else "")
        )
        if name in ("latin", "steel", "clothes"):
            rows = rows[np.random.RandomState(0).permutation(len(rows))[:MOST_IMAGES]]
        groups = data["groups"][rows] if "groups" in data else np.arange(len(rows))
        return cls(data["images"][rows], data["labels"][rows], groups)

    def split(self, seed: int, labels_a_class: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows of the labelled images, of their pool, and of a test with other groups."""
        random = np.random.RandomState(seed)
        classes = np.unique(self.labels)
        in_test = np.zeros(len(self.labels), bool)
        for label in classes:
            candidates = random.permutation(np.unique(self.groups[self.labels == label]))
            in_test |= np.isin(self.groups, candidates[: round(TEST_SHARE * len(candidates))])
        pool = random.permutation(np.flatnonzero(~in_test))
        labelled = np.concatenate(
            [pool[self.labels[pool] == label][:labels_a_class] for label in classes]
        )
        return labelled, pool, np.flatnonzero(in_test)

    def score(self, labelled: np.ndarray, test: np.ndarray, **options: object) -> float:
        """The balanced accuracy, in percent, of `fit` on these rows."""
        model = fit(self.images[labelled], self.labels[labelled], **options).model
        return 100 * balanced_accuracy_score(
            self.labels[test], predict(model, self.images[test]).labels
        )
