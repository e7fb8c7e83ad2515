"""Whether the labels are classes, numbers or tags, and numbers and tags as a matrix."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast, get_args

import numpy as np

from ..errors import HybridsError, option, some
from .classes import one_spelling, with_settled_classes
from .dataset import Dataset, TaskName, is_training, natural_order, require_memory
from .labels import NO_TAGS, Reading, TagList
from .vocabulary import MISSING_NUMBERS, may_mean_missing

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_TAG_SEPARATOR = re.compile(r"[;|,]")
# Whole numbers look like measurements from this many classes, and this many for each image.
_FEWEST_SUSPECT_CLASSES = 10
_SUSPECT_CLASSES_PER_IMAGE = 0.6


def checked_task(task: object) -> TaskName | None:
    if task is not None and task not in get_args(TaskName):
        raise HybridsError(f"{option('task', task)} is unknown; choose classes, numbers or tags.")
    return cast("TaskName | None", task)


def parse_number(text: str) -> float | None:
    """The finite number that this text spells, with a decimal point or a decimal comma."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def _task_of(labels: Sequence[str | None]) -> TaskName:
    kinds = set(map(type, labels))
    if Reading in kinds:
        return "numbers"
    if TagList in kinds and any(
        len(label.tags) != 1 for label in labels if isinstance(label, TagList)
    ):
        return "tags"
    return "classes"


def _without_missing(data: Dataset, marks: Collection[str]) -> list[str | None]:
    if marks:
        count = sum(label in marks for label in data.labels)
        images = f"{count} image(s) with the label {some(sorted(marks))}"
        warnings.warn(f"{data.title}: {images} are read as unlabelled.", stacklevel=4)
    return [None if label in marks else label for label in data.labels]


def _value(label: str) -> float | None:
    return label.value if isinstance(label, Reading) else parse_number(label)


def _marks_among_numbers(values: dict[str, float | None]) -> set[str]:
    """The labels that mean unlabelled: NA and its kin, and -1 or -999 far from any reading."""
    marks = {label for label, value in values.items() if value is None and may_mean_missing(label)}
    readings = [
        value
        for label, value in values.items()
        if value is not None and label not in MISSING_NUMBERS
    ]
    if readings and min(readings) >= 0 and max(readings) > 1:
        marks |= MISSING_NUMBERS & values.keys()
    elif readings and min(readings) > -200:
        marks |= {"-999"} & values.keys()
    return marks


def _as_numbers(data: Dataset, heading: str) -> Dataset:
    values = {label: _value(label) for label in dict.fromkeys(data.labels) if label is not None}
    marks = _marks_among_numbers(values)
    labels = _without_missing(data, marks)

    objection = data.objection
    words = [label for label, value in values.items() if value is None and label not in marks]
    if words:
        problem = f"{data.title} has labels that are no numbers: {some(map(repr, words))}"
        fix = f"mend or empty them, or pass {option('task', 'classes')}"
        if any(value is not None for value in values.values()):
            raise HybridsError(f"{problem}; {fix}.")
        # They name folders of new images, say, on which a model of numbers can still be run.
        objection = f"{problem}; {fix}."
        labels = [None] * len(data)

    headings = (label.heading for label in labels if isinstance(label, Reading))
    numbers = [math.nan if label is None else values[label] for label in labels]
    return replace(
        data,
        labels=[label and str(label) for label in labels],
        task="numbers",
        targets=np.array(numbers, np.float64).reshape(-1, 1),
        target_names=(next(filter(None, headings), heading or "value"),),
        objection=objection,
    )


def _parts(label: str, others: Collection[str]) -> list[str]:
    """The tags in a cell. Spaces part them only if each also stands alone, unlike "ankle boot"."""
    parts = [part.strip() for part in _TAG_SEPARATOR.split(label) if part.strip()]
    if len(parts) == 1 and all(word in others for word in label.split()):
        return label.split()
    return parts


def _tag_lists(data: Dataset, heading: str) -> list[TagList | None]:
    cells = dict.fromkeys(label for label in data.labels if type(label) is str)
    if cells and set(cells) <= {"0", "1"} and data.label_type == "integer":
        columns = (heading or "0",)
        parsed = {"0": TagList.of((), columns), "1": TagList.of(columns, columns)}
    else:
        parsed = {cell: TagList.of(_parts(cell, cells)) for cell in cells}
        parsed |= {cell: TagList.of(()) for cell in cells if cell.casefold() == NO_TAGS}
    marks = {cell for cell in cells if may_mean_missing(cell) and parsed[cell].tags}
    labels = _without_missing(data, marks)
    readings = [label for label in labels if isinstance(label, Reading)]
    if readings:
        raise HybridsError(
            f"{data.title} has labels such as {readings[0]}, which are no tags; leave out "
            f"{option('task', 'tags')}."
        )
    return [
        label if label is None or isinstance(label, TagList) else parsed[label] for label in labels
    ]


def _as_tags(data: Dataset, heading: str) -> Dataset:
    lists = _tag_lists(data, heading)
    given = [label for label in lists if label is not None]
    layouts = dict.fromkeys(label.columns for label in given)
    columns = list(dict.fromkeys(name for layout in layouts for name in layout))
    counts = Counter(tag for label in given for tag in label.tags if tag not in columns)
    spelling = one_spelling((tag for tag, _ in counts.most_common()), data.title)
    names = (*columns, *natural_order(spelling.values()))
    position = {name: index for index, name in enumerate(names)}

    require_memory(8 * len(data) * len(names), f"The tags of {data.title}")
    targets = np.zeros((len(data), len(names)))
    labels: list[str | None] = []
    for row, label in enumerate(lists):
        if label is None:
            targets[row] = math.nan
            labels.append(None)
            continue
        present = sorted({position[spelling.get(tag, tag)] for tag in label.tags})
        targets[row, present] = 1
        labels.append(";".join(names[index] for index in present) or NO_TAGS)
    return replace(data, labels=labels, task="tags", targets=targets, target_names=names)


def _class_of(label: str | None, data: Dataset, row: int) -> str | None:
    if not isinstance(label, TagList):
        return label and str(label)
    if len(label.tags) > 1:
        raise HybridsError(
            f"The image {data.names[row]} has several labels ({label}), which are tags and no "
            "classes; give each image one label, or use a model of tags."
        )
    return label.tags[0] if label.tags else None


def _as_classes(data: Dataset) -> Dataset:
    if {Reading, TagList} & set(map(type, data.labels)):
        labels = [_class_of(label, data, row) for row, label in enumerate(data.labels)]
        order = data.class_order and [name for name in data.class_order if type(name) is str]
        data = replace(data, labels=labels, class_order=order)
    return with_settled_classes(replace(data, task="classes", targets=None, target_names=()))


def _cell_of_several_tags(classes: Collection[str]) -> str | None:
    """A label whose parts also stand alone, or in another order."""
    orders: dict[tuple[str, ...], list[str]] = {}
    for label in classes:
        parts = _parts(label, classes)
        if len(parts) < 2:
            continue
        reordered = orders.setdefault(tuple(sorted(parts)), parts) != parts
        if reordered or any(part in classes for part in parts):
            return label
    return None


def _doubt_about_classes(data: Dataset) -> str | None:
    """Why labels that nobody called classes may well be tags or measurements."""
    if data.class_order:
        return None
    as_classes = f"or {option('task', 'classes')} if they are classes"
    several = _cell_of_several_tags(dict.fromkeys(filter(None, data.labels)))
    if several:
        return (
            f"{data.title} has labels such as {several!r} that look like several labels; pass "
            f"{option('task', 'tags')}, {as_classes}."
        )
    if data.label_type != "integer":
        return None
    rows = zip(data.labels, data.splits, strict=True)
    counts = Counter(label for label, split in rows if label and is_training(split))
    if len(counts) < max(_FEWEST_SUSPECT_CLASSES, _SUSPECT_CLASSES_PER_IMAGE * counts.total()):
        return None
    numbers = sorted(map(int, counts))
    if numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1:
        return None
    return (
        f"{data.title} has {len(counts)} different whole numbers among {counts.total()} labels; "
        f"pass {option('task', 'numbers')} if they are measurements, {as_classes}."
    )


def with_task(data: Dataset, task: TaskName | None, heading: str = "") -> Dataset:
    """The data with its labels read for `task`, or for the one that they show.

    `heading` names a single column of labels that came without a table.
    """
    chosen = task or _task_of(data.labels)
    if chosen == "numbers":
        return replace(_as_numbers(data, heading), label_type="text", class_order=None)
    if chosen == "tags":
        return replace(_as_tags(data, heading), label_type="text", class_order=None)
    data = _as_classes(data)
    if task is None and data.objection is None:
        return replace(data, objection=_doubt_about_classes(data))
    return data
