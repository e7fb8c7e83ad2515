"""The splits of a labelled data set. Those that we make are seeded, stratified and by group."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..errors import HybridsError, option, some
from .dataset import Dataset, is_training, natural_order
from .memory import Values, to_array
from .vocabulary import GOOD_NAMES, is_fault_name, is_good_name, is_series

HELD_OUT_SHARE = 0.15
HELD_OUT_MOST = 5000
MOST_DRAWN_FROM = 20_000
LEFT_OUT = "weight 0"  # The split of the images that take part in nothing.


@dataclass
class Splits:
    """Which rows of the data are for what.

    Args:
        data: The data.
        classes: The classes; for numbers and tags, the names of the targets.
        rows: For each split's name, its rows.
        made: The names of the splits that were not given.
    """

    data: Dataset
    classes: tuple[str, ...]
    rows: dict[str, np.ndarray]
    made: tuple[str, ...]

    def targets(self, rows: np.ndarray) -> Tensor:
        """The number of each row's class; for numbers and tags, N×K floats."""
        if self.data.targets is not None:
            return torch.from_numpy(self.data.targets[rows]).float()
        number: dict[str | None, int] = {name: index for index, name in enumerate(self.classes)}
        return torch.tensor([number[self.data.labels[row]] for row in rows], dtype=torch.long)

    def sizes(self) -> dict[str, int]:
        return {name: len(rows) for name, rows in self.rows.items()}

    def describe(self) -> str:
        sizes = [
            f"{count} {name} (held out here)" if name in self.made else f"{count} {name}"
            for name, count in self.sizes().items()
        ]
        if self.data.task == "numbers":
            learnt = "numbers"
        elif len(self.classes) == 1:
            learnt = "one tag" if self.data.task == "tags" else "one class"
        else:
            learnt = f"{len(self.classes)} {self.data.task}"
        return f"{self.data.title}: {learnt}; {', '.join(sizes)}"


def group_ids(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """A number for each row's group; without groups, each image is its own."""
    groups = [data.groups[row] for row in rows] if data.groups else rows
    return np.unique(groups, return_inverse=True)[1]


def one_per_group(data: Dataset, rows: np.ndarray, most: int) -> np.ndarray:
    """A seeded sample of rows that a statistical test may treat as independent."""
    rows = np.random.RandomState(0).permutation(rows)
    _, firsts = np.unique(group_ids(data, rows), return_index=True)
    return rows[np.sort(firsts)][:most]


def _classes_to_keep(data: Dataset) -> Sequence[str | None]:
    """The label of each row, of which training must keep one. Numbers and tags have none such."""
    return data.labels if data.task == "classes" else [None] * len(data)


def _stratum(data: Dataset, row: int) -> str | float:
    if data.task == "numbers" and data.targets is not None:
        return float(data.targets[row, 0])
    return data.labels[row] or ""


def draw(
    data: Dataset, rows: np.ndarray, wanted: float, seed: int, spare_classes: bool = True
) -> np.ndarray:
    """About `wanted` rows in whole groups, taken at even steps through them in order of label."""
    members = defaultdict(list)
    for row, group_id in zip(rows, group_ids(data, rows), strict=True):
        members[group_id].append(row)
    shuffled = np.random.RandomState(seed).permutation(len(members))
    groups = [members[group_id] for group_id in shuffled]
    groups.sort(key=lambda group: _stratum(data, group[0]))

    classes = _classes_to_keep(data)
    left = Counter(classes[row] for row in rows)
    taken: list[int] = []
    passed = 0
    for group in groups:
        passed += len(group)
        due = passed * wanted / len(rows)
        if len(taken) + len(group) / 2 > due:
            continue
        counts = Counter(classes[row] for row in group)
        if not spare_classes or all(left[label] > count for label, count in counts.items()):
            left.subtract(counts)
            taken += group
    return np.array(sorted(taken), dtype=int)


def _refuse_objection(data: Dataset) -> None:
    if data.objection:
        raise HybridsError(data.objection)


def _require_classes(data: Dataset, who: str) -> None:
    if data.task != "classes":
        raise HybridsError(
            f"The labels of {data.title} are {data.task}, but {who} takes classes; use a plain fit."
        )


def _warn_of_unlabelled(count: int) -> None:
    if count:
        warnings.warn(f"Left out {count} image(s) without a label.", stacklevel=3)


def _classes_of(data: Dataset, rows: dict[str, np.ndarray]) -> tuple[str, ...]:
    present = {str(data.labels[row]) for row in rows["train"]}
    classes = [name for name in data.class_order or natural_order(present) if name in present]
    if len(classes) < 2:
        raise HybridsError(
            f"{data.title} has one class, {classes[0]}; a classifier needs two or more."
        )
    for name, part in rows.items():
        strays = natural_order({str(data.labels[row]) for row in part} - present)
        if strays:
            raise HybridsError(
                f"The {name} split has classes that train lacks: {some(strays)}; rename or move "
                "them."
            )
    return tuple(classes)


def given_splits(data: Dataset) -> Splits:
    """The labelled rows as the data divides them; those without a split are for training."""
    _refuse_objection(data)
    given = defaultdict(list)
    unlabelled = 0
    for row, (label, split) in enumerate(zip(data.labels, data.splits, strict=True)):
        if label is not None:
            given[split or "train"].append(row)
        elif split != LEFT_OUT:
            unlabelled += 1
    if not given:
        fix = "pass labels="
        if data.sources:
            fix = "put the images in one folder a class, or add metadata.csv"
        raise HybridsError(
            f"{data.title} has no labels; {fix}. If all the images are good ones, "
            f"{option('method', 'one-class')} learns to flag others."
        )
    if "train" not in given:
        raise HybridsError(f"{data.title} has no labelled train split, only {some(given)}.")
    rows = _in_order({name: np.array(part) for name, part in given.items()})
    if data.targets is not None and not np.ptp(data.targets[rows["train"]], axis=0).any():
        raise HybridsError(
            f"Every training image of {data.title} has the label {data.labels[rows['train'][0]]}; "
            "label some that differ."
        )
    classes = _classes_of(data, rows) if data.task == "classes" else data.target_names
    _warn_of_unlabelled(unlabelled)
    return Splits(data=data, classes=classes, rows=rows, made=())


def _checked_weights(weights: Values, count: int) -> np.ndarray:
    if isinstance(weights, np.ma.MaskedArray):
        weights = weights.filled(0)
    if isinstance(weights, Iterable) and not hasattr(weights, "__array__"):
        weights = list(weights)
    values = to_array(weights)
    are_numbers = values.shape == (count,) and values.dtype.kind in "buif"
    if not (are_numbers and (values >= 0).all() and 0 < values.sum() < np.inf):
        raise HybridsError(
            f"sample_weight needs {count} finite weights, none below zero and not all zero."
        )
    return values.astype(float)


def weighed(data: Dataset, weights: Values | None) -> tuple[Dataset, np.ndarray | None]:
    """The data with its images of weight 0 left out, and the weights unless the rest are alike."""
    if weights is None:
        return data, None
    values = _checked_weights(weights, len(data))
    kept = values > 0
    data = replace(
        data,
        labels=[label if keep else None for label, keep in zip(data.labels, kept, strict=True)],
        splits=[name if keep else LEFT_OUT for name, keep in zip(data.splits, kept, strict=True)],
        targets=None if data.targets is None else np.where(kept[:, None], data.targets, np.nan),
    )
    return data, values if np.ptp(values[kept]) else None


def for_training(data: Dataset) -> np.ndarray:
    return np.array([is_training(split) for split in data.splits])


def _training_classes(data: Dataset) -> list[str]:
    return natural_order(filter(None, compress(data.labels, for_training(data))))


def has_one_class(data: Dataset) -> bool:
    """Whether the training labels call for a detector. good, ok and normal count as one."""
    if data.task != "classes":
        return False
    classes = _training_classes(data)
    return len(classes) == 1 or (len(classes) > 1 and all(map(is_good_name, classes)))


def _good_class(data: Dataset) -> str | None:
    """The class that a detector learns, or None if no training image has a label."""
    classes = _training_classes(data)
    named_good = [name for name in classes if is_good_name(name)]
    if named_good or not classes:
        return next(iter(named_good), None)
    if len(classes) > 1:
        raise HybridsError(
            f"{data.title} has the classes {some(classes)}; name the one to learn from good, or "
            "give its images alone."
        )

    # One class of another name is good only if nothing suggests that it marks the faults.
    (name,) = classes
    training = for_training(data)
    unlabelled = [
        data.names[row] for row in np.flatnonzero(training).tolist() if data.labels[row] is None
    ]
    unlabelled += map(str, data.unlisted)
    if unlabelled:
        raise HybridsError(
            f"{data.title} has the one class {name}, and {len(unlabelled)} image(s) without a "
            f"label ({some(unlabelled, 3)}); either could be the good ones. Give the good images "
            "the label good, or put them in a folder called good."
        )
    tested = set(filter(None, compress(data.labels, ~training)))
    if is_fault_name(name) or (name in tested and any(map(is_good_name, tested))):
        raise HybridsError(
            f"The training images of {data.title} are all {name}, which a detector would learn as "
            "good; give it good images, under the label good."
        )
    return name


def good_splits(data: Dataset) -> Splits:
    """For a detector: the good training images, and as a test split all other labelled images."""
    _refuse_objection(data)
    _require_classes(data, "a detector")
    classes = natural_order(filter(None, data.labels))
    if len(classes) > 1 and is_series(classes):  # day1 and day2 say nothing of faults.
        data = replace(data, labels=[None] * len(data))
    training = for_training(data)
    if not training.any():
        names = natural_order(filter(None, data.splits))
        raise HybridsError(f"{data.title} has no train split, only {some(names)}.")

    good = _good_class(data)
    labels = np.array(data.labels, object)
    labelled = labels.astype(bool)
    splits = np.array(data.splits, object)
    if good is None:
        # Beside a folder called train, a loose image is none of the training images.
        learnt = splits == "train" if "train" in data.splits else training
        tested_good = filter(is_good_name, natural_order(labels[labelled]))
        good = next(tested_good, GOOD_NAMES[0])
        labels[learnt] = good
    labels[[label is not None and is_good_name(label) for label in labels]] = good
    learnt = training & (labels == good)
    _warn_of_unlabelled(int((training & ~learnt & ~labelled).sum()))

    rows = {"train": np.flatnonzero(learnt), "test": np.flatnonzero(~learnt & labelled)}
    faults = [name for name in natural_order(labels[rows["test"]]) if name != good]
    return Splits(
        data=replace(data, labels=labels.tolist()),
        classes=(good, *faults),
        rows={name: part for name, part in rows.items() if len(part)},
        made=(),
    )


def _in_order(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: rows[name] for name in ("train", "val", "test", *rows) if name in rows}


def hold_out(splits: Splits, seed: int, wanted: Sequence[str]) -> Splits:
    """Adds those of "test" and "val" that are wanted and lacking, as far as the images allow."""
    rows = dict(splits.rows)
    made = []
    size = max(1, min(HELD_OUT_MOST, HELD_OUT_SHARE * len(rows["train"])))
    # Test first, so that it is the same with and without validation: fit may start from probe's
    # result.
    for name in ("test", "val"):
        if name not in wanted or name in rows:
            continue
        drawn = draw(splits.data, rows["train"], size, seed)
        if len(drawn):
            rows["train"] = np.setdiff1d(rows["train"], drawn)
            rows[name] = drawn
            made.append(name)
    return replace(splits, rows=_in_order(rows), made=tuple(made))


def for_epochs(splits: Splits) -> tuple[str, ...]:
    """Training in epochs chooses on a validation split. If that is made, so is a test split."""
    return () if "val" in splits.rows else ("val", "test")


def spare_test(splits: Splits, max_labels: int | None) -> tuple[str, ...]:
    """A head learns every label that it may, so a test split is made only of the spare ones."""
    spare = max_labels and max_labels <= (1 - HELD_OUT_SHARE) * len(splits.rows["train"])
    return ("test",) if spare else ()


def sample(data: Dataset, rows: np.ndarray, most: int, seed: int) -> np.ndarray:
    """About `most` rows in the classes' proportions, with at least one of each class."""
    if most >= len(rows):
        return rows
    taken = set(draw(data, rows, most, seed, spare_classes=False).tolist())
    size = len(taken)
    classes = _classes_to_keep(data)
    counts = Counter(classes[row] for row in taken)
    shuffled = np.random.RandomState(seed).permutation(rows).tolist()
    for row in shuffled:
        if not counts[classes[row]]:
            counts[classes[row]] += 1
            taken.add(row)
    for row in shuffled:  # The commoner classes make room for those.
        if len(taken) > size and counts[classes[row]] > 1 and row in taken:
            counts[classes[row]] -= 1
            taken.remove(row)
    return np.array(sorted(taken), dtype=int)


def limit_labels(splits: Splits, max_labels: int | None, seed: int) -> Splits:
    if not max_labels:
        return splits
    if splits.data.task == "classes" and max_labels < len(splits.classes):
        raise HybridsError(
            f"{option('max_labels', max_labels)} is too few for {len(splits.classes)} classes; "
            "raise it."
        )
    train = sample(splits.data, splits.rows["train"], max_labels, seed)
    return replace(splits, rows=splits.rows | {"train": train})


def drop_unneeded_images(splits: Splits, max_labels: int | None, seed: int) -> Splits:
    """Without the training images that neither `max_labels` nor a split that is made could use."""
    most = max_labels and max(2 * max_labels, MOST_DRAWN_FROM, len(splits.classes))
    return limit_labels(splits, most, seed)


def make_folds(
    targets: Sequence[int] | np.ndarray,
    groups: np.ndarray,
    most: int,
    seed: int,
    every_image: bool = False,
) -> np.ndarray:
    """The fold, from 0, in which cross-validation holds each image out. Groups stay whole.

    Unless `every_image`, images that are all there is of a class get -1: every fold learns them,
    and none scores them.
    """
    targets = np.asarray(targets)
    _, groups = np.unique(groups, return_inverse=True)
    # Each pair of a group and a class that occurs.
    pair_group, pair_class = np.unique(np.stack([groups, targets]), axis=1)
    groups_per_class = np.bincount(pair_class)

    # Groups are dealt in order of their rarest class, which spreads each class over the folds.
    class_rank = groups_per_class.argsort(kind="stable").argsort()
    rarest = np.full(groups.max() + 1, len(groups_per_class))
    np.minimum.at(rarest, pair_group, class_rank[pair_class])
    tie_break = np.random.RandomState(seed).permutation(len(rarest))
    turn = np.lexsort((tie_break, rarest)).argsort()
    if every_image:
        return (turn % most)[groups]

    group_fold = turn % min(most, groups_per_class.max())
    class_in_fold, _ = np.unique(np.stack([pair_class, group_fold[pair_group]]), axis=1)
    in_one_fold = np.bincount(class_in_fold)[pair_class] == 1
    group_fold[pair_group[in_one_fold]] = -1
    folds = group_fold[groups]
    scored = folds >= 0
    if len(np.unique(targets[scored])) < 2:  # Scores of one class would reward guessing it.
        return np.full(len(targets), -1)
    return np.where(scored, np.searchsorted(np.unique(folds[scored]), folds), -1)
