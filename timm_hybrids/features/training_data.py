"""What every way of training starts from: the splits, with copies and groups kept together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from ..data.splits import Splits, for_epochs, hold_out, limit_labels
from ..errors import HybridsError, some
from .images import DecodedImages
from .table import Features

Log = Callable[[str], object]


def silent(line: str) -> None:
    """The log of a caller that wants none."""


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What holds for any way of training. `sample_weights` has one for each row of the data."""

    seed: int
    device: torch.device
    log: Log = silent
    balance: bool = True
    max_labels: int | None = None
    sample_weights: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """Every method takes rows of the data."""

    splits: Splits
    settings: RunSettings
    images: DecodedImages
    features: Features

    @property
    def dataset(self) -> Dataset:
        return self.splits.data

    @property
    def preprocessing(self) -> Preprocessing:
        return self.images.preprocessing

    def sample_weights(self, rows: np.ndarray) -> Tensor:
        if self.settings.sample_weights is None:
            return torch.ones(len(rows))
        return torch.from_numpy(self.settings.sample_weights[rows]).float()


def _with_independent_groups(images: DecodedImages) -> Dataset:
    """The data, with groups that also keep copies together."""
    groups = images.groups(images.rows)
    if len(np.unique(groups)) == len(groups):
        return replace(images.data, groups=None)
    numbers = np.arange(len(images.data)) + len(groups)
    numbers[images.rows] = groups
    return replace(images.data, groups=[f"{number:09d}" for number in numbers.tolist()])


def load_training_data(
    splits: Splits, preprocessing: Preprocessing, settings: RunSettings, wanted: Sequence[str]
) -> TrainingData:
    """Reads every split, and makes those of `wanted` that the data lacks."""
    rows = np.concatenate(list(splits.rows.values()))
    images = DecodedImages(splits.data, rows, preprocessing, typical=splits.rows["train"])
    grouped = replace(splits, data=_with_independent_groups(images))
    grouped = hold_out(grouped, settings.seed, wanted)
    grouped = limit_labels(grouped, settings.max_labels, settings.seed)
    settings.log(grouped.describe())
    return TrainingData(
        splits=replace(grouped, data=splits.data),
        settings=settings,
        images=images,
        features=Features(images, settings.device),
    )


def _unseen(data: TrainingData, split: str, earlier: np.ndarray) -> np.ndarray:
    """The rows of a split that share no group with the earlier rows."""
    rows = data.splits.rows[split]
    seen = np.isin(data.images.groups(rows), data.images.groups(earlier))
    if seen.any():
        names = data.dataset.groups or data.dataset.names
        shared = some(dict.fromkeys(names[row] for row in rows[seen]))
        data.settings.log(
            f"left out {seen.sum()} {split} images that are copies of images that the model has "
            f"seen, or share their group: {shared}"
        )
    return rows[~seen]


def load_for_epochs(
    splits: Splits, preprocessing: Preprocessing, settings: RunSettings, need_test: bool
) -> TrainingData:
    """For a loop that gives one score for a split, and so cannot score some images apart.

    There is a validation split, and a test split if that is needed. No scored image shares
    its group with one that is learnt or chooses the epoch, which would inflate the score.
    """
    if splits.data.task != "classes":
        raise HybridsError(
            f"The labels of {splits.data.title} are {splits.data.task}, but this command takes "
            "classes; use a plain fit."
        )
    wanted = ("val", "test") if need_test else for_epochs(splits)
    data = load_training_data(splits, preprocessing, settings, wanted)
    if "val" not in data.splits.rows or (need_test and "test" not in data.splits.rows):
        raise HybridsError(
            f"{splits.data.title} has too few images or groups to hold any out; "
            "add some, or a val split."
        )
    rows = {"train": data.splits.rows["train"]}
    rows["val"] = _unseen(data, "val", rows["train"])
    seen_by_the_model = np.concatenate([rows["train"], rows["val"]])
    for name in data.splits.rows:
        if name not in rows:
            rows[name] = _unseen(data, name, seen_by_the_model)
    for name, part in rows.items():
        if not len(part) and (need_test or name == "val"):
            raise HybridsError(
                f"Every {name} image of {splits.data.title} is a copy of a training or validation "
                "image, or shares its group; add images of other groups."
            )
    rows = {name: part for name, part in rows.items() if len(part)}
    return replace(data, splits=replace(data.splits, rows=rows))
