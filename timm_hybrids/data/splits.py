"""One class list and the splits of a labelled data set. Splits that we make are seeded, stratified and by group."""

import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import HybridsError, some
from .dataset import Dataset, natural_order

HELD_OUT_SHARE, HELD_OUT_MOST = 0.15, 5000


@dataclass
class Splits:
    """`rows` maps each split's name to rows of the data; `made` names the splits that were not given."""

    data: Dataset
    classes: tuple[str, ...]
    rows: dict[str, np.ndarray]
    made: tuple[str, ...]

    def targets(self, rows: np.ndarray) -> Tensor:
        number: dict[str | None, int] = {name: index for index, name in enumerate(self.classes)}
        return torch.tensor([number[self.data.labels[row]] for row in rows], dtype=torch.long)

    def sizes(self) -> dict[str, int]:
        return {name: len(rows) for name, rows in self.rows.items()}


def group_ids(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """A number for each row's group; without groups, each image is its own."""
    return np.unique([data.groups[row] for row in rows] if data.groups else rows, return_inverse=True)[1]


def one_per_group(data: Dataset, rows: np.ndarray, most: int) -> np.ndarray:
    """A seeded sample of rows that a statistical test may treat as independent."""
    rows = np.random.RandomState(0).permutation(rows)
    return rows[np.sort(np.unique(group_ids(data, rows), return_index=True)[1])][:most]


def draw(data: Dataset, rows: np.ndarray, wanted: float, seed: int, spare_classes: bool = True) -> np.ndarray:
    """About `wanted` rows in whole groups, taken at even steps through the groups in order of class."""
    members = defaultdict(list)
    for row, group in zip(rows, group_ids(data, rows), strict=True):
        members[group].append(row)
    groups = [members[group] for group in np.random.RandomState(seed).permutation(len(members))]
    groups.sort(key=lambda group: data.labels[group[0]] or "")
    left = Counter(data.labels[row] for row in rows)
    taken: list[int] = []
    seen = 0
    for group in groups:
        seen += len(group)
        if len(taken) + len(group) / 2 <= seen * wanted / len(rows):
            counts = Counter(data.labels[row] for row in group)
            if not spare_classes or all(left[label] > count for label, count in counts.items()):
                left.subtract(counts)
                taken += group
    return np.array(sorted(taken), dtype=int)


def _report_shared_groups(data: Dataset, rows: dict[str, np.ndarray]) -> None:
    groups = {name: {data.groups[row] for row in part} for name, part in rows.items()} if data.groups else {}
    # Test splits may share scenes with one another: a corrupted one is made from the clean one.
    for first in ("train", "val"):
        own = groups.pop(first, set())
        for second, others in groups.items():
            if shared := sorted(own & others):
                message = f"{len(shared)} group(s) are in both {first} and {second}, which inflates the scores"
                warnings.warn(f"{message}: {some(shared)}.", stacklevel=3)


def make_splits(
    data: Dataset, seed: int, max_labels: int | None = None, need_val: bool = True, need_test: bool = False
) -> Splits:
    """Data without any split gets a test split as well; given splits are only added to as far as needed."""
    given = defaultdict(list)
    for row, (label, split) in enumerate(zip(data.labels, data.splits, strict=True)):
        if label is not None:
            given[split or "train"].append(row)
    if not given:
        raise HybridsError(f"{data.title} has no labels; put the images in one folder a class, or add metadata.csv.")
    if "train" not in given:
        raise HybridsError(f"{data.title} has no labelled train split, only {some(given)}.")
    if unlabelled := data.labels.count(None):
        warnings.warn(f"Left out {unlabelled} image(s) without a label.", stacklevel=2)
    rows = {name: np.array(part) for name, part in given.items()}
    _report_shared_groups(data, rows)

    present = {str(data.labels[row]) for row in rows["train"]}
    classes = [name for name in data.class_order if name in present] if data.class_order else natural_order(present)
    if len(classes) < 2:
        raise HybridsError(f"{data.title} has one class, {classes[0]}; training needs two or more.")
    for name, part in rows.items():
        if strays := natural_order({str(data.labels[row]) for row in part} - present):
            raise HybridsError(f"The {name} split has classes that train lacks: {some(strays)}; rename or move them.")

    made = []
    wanted = max(1, min(HELD_OUT_MOST, HELD_OUT_SHARE * len(rows["train"])))
    missing = [] if "test" in rows or ("val" in rows and not need_test) else ["test"]
    # Test first, so that it is the same with and without validation: fit may start from probe's result.
    for name in missing + (["val"] if need_val and "val" not in rows else []):
        if len(drawn := draw(data, rows["train"], wanted, seed)):
            rows["train"], rows[name] = np.setdiff1d(rows["train"], drawn), drawn
            made.append(name)
    if (need_val and "val" not in rows) or (need_test and "test" not in rows):
        raise HybridsError(f"{data.title} has too few images or groups to hold any out; add some, or a val split.")
    if max_labels and max_labels < len(rows["train"]):
        rows["train"] = draw(data, rows["train"], max_labels, seed, spare_classes=False)
        if lost := natural_order(present - {str(data.labels[row]) for row in rows["train"]}):
            raise HybridsError(f"--max-labels {max_labels} leaves no image of {some(lost)}; raise it.")
    order = [name for name in ("train", "val", "test") if name in rows]
    return Splits(data, tuple(classes), {name: rows[name] for name in (*order, *rows)}, tuple(made))
