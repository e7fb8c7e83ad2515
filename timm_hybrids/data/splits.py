"""One class list and the splits of a labelled data set. Splits that we make are seeded, stratified and by group."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..errors import HybridsError, option, some
from .dataset import Dataset, natural_order
from .memory import Values, to_array

HELD_OUT_SHARE, HELD_OUT_MOST, MOST_DRAWN_FROM = 0.15, 5000, 20_000
GOOD_NAMES = ("good", "ok", "normal")


def is_good_name(label: str) -> bool:
    """Whether a detector takes this class for the good one."""
    return label.casefold() in GOOD_NAMES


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

    def describe(self) -> str:
        sizes = [
            f"{count} {name} (held out here)" if name in self.made else f"{count} {name}"
            for name, count in self.sizes().items()
        ]
        classes = "one class" if len(self.classes) == 1 else f"{len(self.classes)} classes"
        return f"{self.data.title}: {classes}; {', '.join(sizes)}"


def group_ids(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """A number for each row's group; without groups, each image is its own."""
    return np.unique(
        [data.groups[row] for row in rows] if data.groups else rows, return_inverse=True
    )[1]


def one_per_group(data: Dataset, rows: np.ndarray, most: int) -> np.ndarray:
    """A seeded sample of rows that a statistical test may treat as independent."""
    rows = np.random.RandomState(0).permutation(rows)
    return rows[np.sort(np.unique(group_ids(data, rows), return_index=True)[1])][:most]


def draw(
    data: Dataset, rows: np.ndarray, wanted: float, seed: int, spare_classes: bool = True
) -> np.ndarray:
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
    groups = (
        {name: {data.groups[row] for row in part} for name, part in rows.items()}
        if data.groups
        else {}
    )
    # Test splits may share scenes with one another: a corrupted one is made from the clean one.
    for first in ("train", "val"):
        own = groups.pop(first, set())
        for second, others in groups.items():
            if shared := sorted(own & others):
                message = f"{len(shared)} group(s) are in both {first} and {second}, which inflates the scores"
                warnings.warn(f"{message}: {some(shared)}.", stacklevel=3)


def given_splits(data: Dataset) -> Splits:
    """The labelled rows as the data divides them; those without a split are for training."""
    given = defaultdict(list)
    for row, (label, split) in enumerate(zip(data.labels, data.splits, strict=True)):
        if label is not None:
            given[split or "train"].append(row)
    if not given:
        advice = (
            "put the images in one folder a class, or add metadata.csv"
            if data.sources
            else "pass labels="
        )
        raise HybridsError(
            f"{data.title} has no labels; {advice}. If all the images are good ones, {option('method', 'one-class')} "
            "learns to flag others."
        )
    if "train" not in given:
        raise HybridsError(f"{data.title} has no labelled train split, only {some(given)}.")
    if unlabelled := data.labels.count(None):
        warnings.warn(f"Left out {unlabelled} image(s) without a label.", stacklevel=2)
    rows = {name: np.array(part) for name, part in given.items()}

    present = {str(data.labels[row]) for row in rows["train"]}
    classes = (
        [name for name in data.class_order if name in present]
        if data.class_order
        else natural_order(present)
    )
    if len(classes) < 2:
        raise HybridsError(
            f"{data.title} has one class, {classes[0]}; a classifier needs two or more."
        )
    for name, part in rows.items():
        if strays := natural_order({str(data.labels[row]) for row in part} - present):
            raise HybridsError(
                f"The {name} split has classes that train lacks: {some(strays)}; rename or move them."
            )
    return Splits(data, tuple(classes), _in_order(rows), ())


def weighed(data: Dataset, weights: Values | None) -> tuple[Dataset, np.ndarray | None]:
    """The data without the labels whose weight is 0, and the weights unless the others are all alike."""
    if weights is None:
        return data, None
    values = to_array(weights if hasattr(weights, "__array__") else list(weights))  # type: ignore[arg-type]
    numbers = values.shape == (len(data),) and values.dtype.kind in "buif"
    if not (numbers and (values >= 0).all() and 0 < values.sum() < np.inf):
        raise HybridsError(
            f"sample_weight needs {len(data)} finite weights, none below zero and not all zero."
        )
    labels = [label if weight else None for label, weight in zip(data.labels, values, strict=True)]
    return replace(data, labels=labels), values.astype(float) if np.ptp(
        values[values > 0].astype(float)
    ) else None


def for_training(data: Dataset) -> np.ndarray:
    return np.array([split in (None, "train") for split in data.splits])


def has_one_class(data: Dataset) -> bool:
    return len(set(compress(data.labels, for_training(data))) - {None}) == 1


def good_splits(data: Dataset) -> Splits:
    """For a detector: the good training images, and as a test split every other image that has a label."""
    training, labels = for_training(data), np.array(data.labels, object)
    if not training.any():
        raise HybridsError(f"{data.title} has no train split, only {some(set(data.splits))}.")
    present = natural_order(filter(None, labels[training]))
    good = (
        present
        if len(present) == 1
        else [name for name in present if name.casefold() in GOOD_NAMES]
    )
    if present and len(good) != 1:
        raise HybridsError(
            f"{data.title} has the classes {some(present)}; name the one to learn from good, or give its images alone."
        )
    learnt = training & (labels == good[0]) if present else training
    if unlabelled := int((training & ~learnt & ~labels.astype(bool)).sum()):
        warnings.warn(f"Left out {unlabelled} image(s) without a label.", stacklevel=2)
    rows = {"train": np.flatnonzero(learnt), "test": np.flatnonzero(~learnt & labels.astype(bool))}
    faults = natural_order(labels[rows["test"]])
    name = (
        good[0]
        if present
        else next((name for name in faults if name.casefold() in GOOD_NAMES), GOOD_NAMES[0])
    )
    labels[learnt] = name
    classes = (name, *(fault for fault in faults if fault != name))
    rows = {split: own for split, own in rows.items() if len(own)}
    return Splits(replace(data, labels=labels.tolist()), classes, rows, ())


def _in_order(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: rows[name] for name in ("train", "val", "test", *rows) if name in rows}


def hold_out(splits: Splits, seed: int, wanted: Sequence[str]) -> Splits:
    """Adds those of "test" and "val" that are wanted and lacking, as far as the images allow."""
    rows, made = dict(splits.rows), []
    size = max(1, min(HELD_OUT_MOST, HELD_OUT_SHARE * len(rows["train"])))
    # Test first, so that it is the same with and without validation: fit may start from probe's result.
    for name in ("test", "val"):
        if (
            name in wanted
            and name not in rows
            and len(drawn := draw(splits.data, rows["train"], size, seed))
        ):
            rows["train"], rows[name] = np.setdiff1d(rows["train"], drawn), drawn
            made.append(name)
    return replace(splits, rows=_in_order(rows), made=tuple(made))


def for_epochs(splits: Splits) -> tuple[str, ...]:
    """Training in epochs chooses on a validation split. If that has to be made, so is a test split."""
    return () if "val" in splits.rows else ("val", "test")


def spare_test(splits: Splits, max_labels: int | None) -> tuple[str, ...]:
    """A head learns from every label that it may, so a test split is made only of those beyond `max_labels`."""
    spare = max_labels and max_labels <= (1 - HELD_OUT_SHARE) * len(splits.rows["train"])
    return ("test",) if spare else ()


def sample(data: Dataset, rows: np.ndarray, most: int, seed: int) -> np.ndarray:
    """About `most` rows in the classes' proportions, with at least one of each class."""
    if most >= len(rows):
        return rows
    taken = set(draw(data, rows, most, seed, spare_classes=False).tolist())
    size, counts = len(taken), Counter(data.labels[row] for row in taken)
    shuffled = np.random.RandomState(seed).permutation(rows).tolist()
    for row in shuffled:
        if not counts[data.labels[row]]:
            counts[data.labels[row]] += 1
            taken.add(row)
    for row in shuffled:  # The commoner classes make room for those.
        if len(taken) > size and counts[data.labels[row]] > 1 and row in taken:
            counts[data.labels[row]] -= 1
            taken.remove(row)
    return np.array(sorted(taken), dtype=int)


def limit_labels(splits: Splits, max_labels: int | None, seed: int) -> Splits:
    if not max_labels:
        return splits
    if max_labels < len(splits.classes):
        raise HybridsError(
            f"{option('max_labels', max_labels)} is too few for {len(splits.classes)} classes; raise it."
        )
    return replace(
        splits,
        rows=splits.rows | {"train": sample(splits.data, splits.rows["train"], max_labels, seed)},
    )


def drop_unneeded_images(splits: Splits, max_labels: int | None, seed: int) -> Splits:
    """Without the training images that neither `max_labels` nor a split that is made could use."""
    most = max_labels and max(2 * max_labels, MOST_DRAWN_FROM, len(splits.classes))
    return limit_labels(splits, most, seed)


def make_splits(
    data: Dataset, seed: int, max_labels: int | None = None, need_test: bool = False
) -> Splits:
    """The data's splits with a validation split, and a test split if needed; or an error if these cannot be made."""
    given = given_splits(data)
    _report_shared_groups(data, given.rows)
    splits = hold_out(given, seed, ("val", "test") if need_test else for_epochs(given))
    if "val" not in splits.rows or (need_test and "test" not in splits.rows):
        raise HybridsError(
            f"{data.title} has too few images or groups to hold any out; add some, or a val split."
        )
    return limit_labels(splits, max_labels, seed)


def make_folds(
    targets: Sequence[int] | np.ndarray,
    groups: np.ndarray,
    most: int,
    seed: int,
    every_image: bool = False,
) -> np.ndarray:
    """The fold, from 0, in which each image is held out for cross-validation; whole groups stay together.

    Unless `every_image`, those that are all there is of a class get -1: every fold learns them, and none scores them.
    """
    targets, groups = np.asarray(targets), np.unique(groups, return_inverse=True)[1]
    group_of, class_of = np.unique(np.stack([groups, targets]), axis=1)
    spread = np.bincount(class_of)
    # Groups are dealt in order of their rarest class, which spreads each class over the folds.
    rarest = np.full(groups.max() + 1, len(spread))
    np.minimum.at(rarest, group_of, spread.argsort(kind="stable").argsort()[class_of])
    order = np.lexsort((np.random.RandomState(seed).permutation(len(rarest)), rarest))
    if every_image:
        return (order.argsort() % most)[groups]
    folds = order.argsort() % min(most, spread.max())
    cells = np.unique(np.stack([class_of, folds[group_of]]), axis=1)
    folds[group_of[np.bincount(cells[0])[class_of] == 1]] = -1
    scored = folds[groups] >= 0
    if len(np.unique(targets[scored])) < 2:  # Scores of one class would reward guessing it.
        return np.full(len(targets), -1)
    return np.where(scored, np.searchsorted(np.unique(folds[folds >= 0]), folds[groups]), -1)
