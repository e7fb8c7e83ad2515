"""Labels and groups, from whatever holds them to one text for each image."""

import math
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ..contracts import LabelType
from ..errors import HybridsError, some
from .dataset import natural_order, nfc, readable
from .vocabulary import may_mean_missing

NO_TAGS = "none"


class Reading(str):
    """A label that was given as a measurement. It is text until `targets.with_task` decides."""

    __slots__ = ("heading", "value")
    value: float
    heading: str

    @classmethod
    def of(cls, text: str, value: float, heading: str = "") -> "Reading":
        reading = cls(text)
        reading.value = value
        reading.heading = heading
        return reading


class TagList(str):
    """A label that was given as a list or as a row of zeros and ones, whose `columns` it keeps."""

    __slots__ = ("columns", "tags")
    tags: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def of(cls, tags: Iterable[str], columns: tuple[str, ...] = ()) -> "TagList":
        distinct = tuple(dict.fromkeys(tags))
        label = cls(";".join(distinct) or NO_TAGS)
        label.tags = distinct
        label.columns = columns
        return label


Label = str | int | None


def from_flags(flags: np.ndarray, columns: Sequence[str]) -> list[TagList]:
    """A label for each row of N×K booleans. Equal rows share one."""
    names = tuple(columns)
    packed = np.ascontiguousarray(np.packbits(flags, axis=1))
    keys = packed.view(f"S{packed.shape[1]}")[:, 0]  # Texts sort far sooner than rows.
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    labels = [TagList.of(compress(names, flags[row]), names) for row in firsts]
    return [labels[index] for index in which.tolist()]


def from_lists(lists: Sequence[Sequence[object] | None], what: str) -> list[TagList | None]:
    """Each list names its tags, unless all are rows of zeros and ones of one length."""
    given = [row for row in lists if row is not None]
    items = [[_plain(item, what) for item in row] for row in given]
    lengths = {len(row) for row in items}
    only_flags = all(item in (0, 1) for row in items for item in row)
    if only_flags and len(lengths) == 1 and min(lengths) > 1:
        labels = from_flags(np.array(items, bool), [str(at) for at in range(min(lengths))])
    elif any(isinstance(item, Reading) for row in items for item in row):
        raise HybridsError(f"{what} hold lists of fractions; give one number for each image.")
    else:
        labels = [TagList.of(str(item) for item in row if item is not None) for row in items]
    remaining = iter(labels)
    return [None if row is None else next(remaining) for row in lists]


def _plain(value: object, what: str) -> Label:
    """One value of any library as text, an integer or None."""
    if isinstance(value, Reading | TagList):
        return value
    if value is None or value is np.ma.masked:
        return None
    if type(value).__name__ == "NAType":  # pandas' missing value; pandas need not be installed.
        return None
    given = value
    if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return nfc(readable(value)) or None
    if isinstance(value, int):
        return int(value)
    if not isinstance(value, float):
        raise HybridsError(
            f"{what} hold values of type {type(value).__name__}; give a name or a number for "
            "each image."
        )
    if math.isnan(value):
        return None
    if math.isinf(value):
        raise HybridsError(f"{what} hold {value}; give finite numbers, and NaN for unlabelled.")
    if value.is_integer():
        return int(value)
    # NumPy shows a float32 of 5.4 as 5.4, and Python as 5.400000095367432.
    return Reading.of(str(given if isinstance(given, np.generic) else value), value)


def _objects(values: Sequence[object]) -> np.ndarray:
    """An array that holds these very objects, whatever they are."""
    return np.fromiter(values, object, len(values))


def _as_array(values: object, what: str) -> np.ndarray:
    if isinstance(values, Mapping | Set):
        raise HybridsError(
            f"{what} are a {type(values).__name__}; give a list, in the order of the images."
        )
    if isinstance(values, np.ma.MaskedArray):
        return np.atleast_1d(np.array(values.tolist(), object))  # What is masked becomes None.
    if isinstance(values, Tensor):
        lacking_in_numpy = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if lacking_in_numpy else values).numpy(force=True)
    if isinstance(values, np.ndarray):
        return np.atleast_1d(values)
    if not hasattr(values, "__len__") and hasattr(values, "__iter__"):
        values = list(values)
    return np.atleast_1d(np.array(values, dtype=object))


def _from_matrix(matrix: np.ndarray, columns: Sequence[str], what: str) -> Sequence[str | None]:
    """From N×K zeros and ones, in which a row of missing values is unlabelled, or N×K tags."""
    if matrix.dtype.kind not in "buif":
        items = [_plain(item, what) for item in matrix.ravel()]
        if all(type(item) is str or item is None for item in items):
            table = _objects(items).reshape(matrix.shape).tolist()
            rows = [row if any(row) else None for row in table]
            return from_lists(rows, what)
        numbers = [math.nan if item is None else item if item in (0, 1) else 2 for item in items]
        matrix = np.reshape(numbers, matrix.shape)
    unlabelled = np.isnan(matrix).all(1)
    ones = matrix == 1
    if not ((ones | (matrix == 0)).all(1) | unlabelled).all():
        raise HybridsError(
            f"{what} have {matrix.shape[1]} columns that are not all 0 or 1; give one value for "
            "each image, or a full row of zeros and ones: one-hot, or one column for each tag."
        )
    labels = from_flags(ones, columns)
    return [None if skip else label for label, skip in zip(labels, unlabelled, strict=True)]


def _is_list(value: object) -> bool:
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim == 1
    return isinstance(value, list | tuple | Set)


def _from_ragged(values: np.ndarray, what: str) -> Sequence[str | None]:
    lists: list[Sequence[object] | None] = []
    for value in values:
        if isinstance(value, Set):
            lists.append(sorted(value, key=str))
        elif _is_list(value):
            lists.append(list(value))
        else:
            lists.append(None if _plain(value, what) is None else [value])
    return from_lists(lists, what)


def _label_type(labels: Iterable[Label]) -> LabelType:
    """Marks of a missing label, such as NA, do not make a column of integers text."""
    given = [label for label in set(labels) if label is not None]
    texts = [label for label in given if isinstance(label, str)]
    whole = len(texts) < len(given) and all(map(may_mean_missing, texts))
    return "integer" if whole else "text"


def _text(label: Label) -> str | None:
    if label is None or isinstance(label, Reading | TagList):
        return label
    return sys.intern(str(label))


def as_texts(values: object, count: int, what: str) -> tuple[list[str | None], LabelType]:
    """One text for each image, None where it is missing, and whether all were whole numbers."""
    array = _as_array(values, what)
    if array.shape not in ((count,), (count, 1)):
        if array.ndim != 2 or len(array) != count or not array.size:
            shape = "×".join(map(str, array.shape))
            raise HybridsError(
                f"{what} have shape {shape} for {count} images; give one value, or one row of "
                "zeros and ones, for each."
            )
        columns = [_plain(name, what) for name in getattr(values, "columns", range(array.shape[1]))]
        labels = _from_matrix(array, [str(name) for name in columns], what)
        by_column = any(label.columns for label in labels if isinstance(label, TagList))
        return list(labels), _label_type(columns) if by_column else "text"

    array = array.reshape(count)
    if array.dtype.kind in "buifSU":  # Millions of images share a few texts.
        distinct, which = np.unique(array, return_inverse=True)
    elif any(map(_is_list, array)):
        return list(_from_ragged(array, what)), "text"
    else:
        distinct = array
        which = np.arange(count)
    plain = [_plain(value, what) for value in distinct]
    texts = _objects([_text(label) for label in plain])
    return texts[which].tolist(), _label_type(plain)


def as_groups(values: object, count: int, what: str) -> list[str]:
    texts, _ = as_texts(values, count, what)
    if any(isinstance(text, Reading | TagList) for text in texts):
        raise HybridsError(
            f"{what} hold fractions or lists; give one name or whole number for each image."
        )
    groups = [text for text in texts if text is not None]
    if len(groups) < count:
        raise HybridsError(f"{what} lack {count - len(groups)} value(s); give one for every image.")
    return groups


def _with_column_names(
    labels: list[str | None], names: Sequence[str], title: str
) -> list[str | None]:
    """Rows of zeros and ones, with these names in place of their columns' positions."""
    named = tuple(names)
    renamed: dict[tuple[str, ...], TagList] = {}
    for label in labels:
        if isinstance(label, TagList) and label.tags not in renamed:
            if len(label.columns) > len(named):
                raise HybridsError(
                    f"{title} has {len(named)} class names, but {len(label.columns)} columns of "
                    "labels."
                )
            renamed[label.tags] = TagList.of((named[int(tag)] for tag in label.tags), named)
    return [renamed[label.tags] if isinstance(label, TagList) else label for label in labels]


def with_class_names(
    labels: list[str | None], label_type: LabelType, listed: ArrayLike, title: str
) -> tuple[list[str | None], LabelType, list[str]]:
    """Labels that are positions in a list of classes, or names from it, as names.

    Returns them with their type, and the list.
    """
    texts, names_type = as_texts(np.ravel(listed), np.size(listed), f"The class names of {title}")
    by_position = {str(position): text and str(text) for position, text in enumerate(texts)}
    names = list(dict.fromkeys(filter(None, by_position.values())))
    if len(names) < len(texts):
        message = f"{title} has empty or repeated class names; classes of one name are merged."
        warnings.warn(message, stacklevel=2)
    if label_type == "integer" and any(isinstance(label, TagList) for label in labels):
        columns = [name or position for position, name in by_position.items()]
        return _with_column_names(labels, columns, title), names_type, names

    present = set(filter(None, labels))
    missing = set(filter(may_mean_missing, present - set(names)))
    if missing:
        message = f"{title}: images with the label {some(sorted(missing))} are read as unlabelled."
        warnings.warn(message, stacklevel=2)
        labels = [None if label in missing else label for label in labels]
        present -= missing

    are_names = present <= set(names)
    are_positions = present <= by_position.keys()
    if not are_names and not are_positions:
        strays = natural_order(present - by_position.keys() - set(names) or present)
        raise HybridsError(f"{title} has {len(texts)} class names, but labels {some(strays)}.")
    if are_names and are_positions:
        are_positions = label_type == "integer"
        if any(by_position[label] != label for label in present):
            meaning = "class names, not as positions among them"
            if are_positions:
                meaning = "positions in its class names"
            warnings.warn(f"The labels of {title} are read as {meaning}.", stacklevel=2)
    if are_positions:
        labels = [label and by_position[label] for label in labels]
    return labels, names_type, names
