"""What training starts from: the decoded images of each split, with copies and groups kept together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..contracts import Preprocessing
from ..data.formats.rows import FEWEST_PIXELS
from ..data.preprocess import decode
from ..data.splits import Splits, hold_out, limit_labels, make_folds
from ..features.copies import copy_numbers, copy_radius, grouped_by, sketch, with_groups
from .batches import Labelled
from .loop import Log
from .ridge import Labels

# Classes count as uneven when the commonest has over this many times the images of the rarest.
UNEVEN, FOLDS = 1.5, 5


def silent(line: str) -> None:
    """The log of a caller that wants none."""


@dataclass(frozen=True)
class Conditions:
    """What holds for any way of training. `emphasis` has the user's weight for each row of the data."""

    seed: int
    device: torch.device
    log: Log
    balance: bool = True
    max_labels: int | None = None
    emphasis: np.ndarray | None = None


@dataclass(frozen=True)
class Job:
    """Every method takes rows of the data. The private fields run parallel to `_rows`, which ascend."""

    splits: Splits
    preprocessing: Preprocessing
    conditions: Conditions
    copy_radius: float
    _rows: np.ndarray
    _images: Tensor
    _sketches: Tensor
    _units: np.ndarray

    def _at(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._rows, rows)

    def images(self, rows: np.ndarray) -> Tensor:
        places = self._at(rows)
        in_a_run = (
            len(places) and (np.diff(places) == 1).all()
        )  # A view then spares a second copy in memory.
        return self._images[places[0] : places[-1] + 1] if in_a_run else self._images[places]

    def sketches(self, rows: np.ndarray) -> Tensor:
        return self._sketches[self._at(rows)]

    def units(self, rows: np.ndarray) -> np.ndarray:
        return self._units[self._at(rows)]

    def labelled(self, rows: np.ndarray) -> Labelled:
        return self.images(rows), self.splits.targets(rows)

    @property
    def balanced(self) -> bool:
        """Whether every class is given the same weight."""
        counts = self.splits.targets(self.splits.rows["train"]).bincount()
        return self.conditions.balance and bool(counts.max() > UNEVEN * counts.min())

    def labels(self, rows: np.ndarray) -> Labels:
        given = self.conditions.emphasis
        emphasis = torch.ones(len(rows)) if given is None else torch.from_numpy(given[rows]).float()
        return Labels(
            self.splits.targets(rows),
            self.units(rows),
            emphasis,
            len(self.splits.classes),
            self.balanced,
        )

    def folds(self) -> tuple[np.ndarray, np.ndarray]:
        """Every row that may be learnt, and the fold that holds each out, or -1. A validation split is the one fold."""
        train, val = self.splits.rows["train"], self.splits.rows.get("val")
        if val is None:
            return train, make_folds(
                self.splits.targets(train).numpy(), self.units(train), FOLDS, self.conditions.seed
            )
        return np.concatenate([train, val]), np.repeat([-1, 0], [len(train), len(val)])


def make_job(
    splits: Splits, preprocessing: Preprocessing, conditions: Conditions, wanted: Sequence[str]
) -> Job:
    """Decodes every split, so that a damaged image stops the run early, and makes any of `wanted` that lack."""
    data, rows = splits.data, np.sort(np.concatenate(list(splits.rows.values())))
    images = decode(data, rows, preprocessing)
    sketches, learnt = sketch(images), np.searchsorted(rows, splits.rows["train"])
    radius = copy_radius(sketches[learnt], splits.targets(rows[learnt]).numpy())
    # Images of a few pixels are alike by chance, and would all be grouped as copies.
    pictures = any(
        math.prod(data.image(row, "white").size) >= FEWEST_PIXELS for row in rows.tolist()
    )
    units = with_groups(
        copy_numbers(sketches, radius) if pictures else np.arange(len(rows)), data, rows
    )
    grouped = hold_out(replace(splits, data=grouped_by(data, rows, units)), conditions.seed, wanted)
    splits = replace(limit_labels(grouped, conditions.max_labels, conditions.seed), data=data)
    conditions.log(splits.describe())
    return Job(splits, preprocessing, conditions, radius, rows, images, sketches, units)
