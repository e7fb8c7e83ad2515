"""Labels and groups, from whatever holds them to text."""

import math
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from itertools import filterfalse
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..contracts import LabelType
from ..errors import HybridsError, some
from .dataset import Dataset, natural_order, nfc, readable

_Name = TypeVar("_Name")
_MISSING = {
    *("na", "n/a", "n.a.", "<na>", "nan", "null", "\\n", "unlabeled", "unlabelled"),
    *("#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#null!", "#num!"),
}
_NEGATIVE = {"-1", "-100", "-999"}
_DOUBTFUL = {"None", "-", "?", "."}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff\u00ad"))


def may_mean_missing(label: str) -> bool:
    return label.strip().lower() in _MISSING or label in _NEGATIVE or label in _DOUBTFUL


def from_one_hot(ones: np.ndarray, names: Sequence[_Name]) -> list[_Name | None]:
    return [names[at] if ones[row, at] else None for row, at in enumerate(ones.argmax(1).tolist())]


def _plain(value: Any, what: str) -> str | int | None:
    if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return nfc(readable(value)) or None
    # pandas' own missing value, known by name so that pandas need not be there.
    if (
        value is None
        or type(value).__name__ == "NAType"
        or (isinstance(value, float) and math.isnan(value))
    ):
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    found = (
        f"fractions, such as {value}"
        if isinstance(value, float)
        else f"values of type {type(value).__name__}"
    )
    raise HybridsError(f"{what} hold {found}; give one name or whole number for each image.")


def _column(values: Any, count: int, what: str) -> np.ndarray:
    if isinstance(values, Mapping | Set):
        raise HybridsError(
            f"{what} are a {type(values).__name__}; give a list, in the order of the images."
        )
    if not hasattr(values, "__len__") and hasattr(values, "__iter__"):
        values = list(values)
    if isinstance(values, Tensor):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = np.atleast_1d(
        values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
    )
    if array.shape in ((count,), (count, 1)):
        return array.reshape(count)
    if array.ndim == 2 and len(array) == count and array.size and array.dtype.kind in "buifO":
        ones = array == 1
        if (ones | (array == 0)).all() and ones.sum(1).max() == 1:
            return np.array(
                from_one_hot(ones, list(getattr(values, "columns", range(array.shape[1])))), object
            )
    shape = "×".join(map(str, array.shape))
    raise HybridsError(
        f"{what} have shape {shape} for {count} images; give one value, or one one-hot row, for each."
    )


def as_texts(values: Any, count: int, what: str) -> tuple[list[str | None], LabelType]:
    """One text for each image, None where it is missing, and whether all were given as whole numbers."""
    array = _column(values, count, what)
    # Millions of images share a few texts.
    distinct, which = (
        (array, slice(None))
        if array.dtype.kind not in "buifSU"
        else np.unique(array, return_inverse=True)
    )
    plain = [_plain(value, what) for value in distinct]
    given = {
        type(value)
        for value in set(plain) - {None}
        if isinstance(value, int) or not may_mean_missing(str(value))
    }
    texts = np.array([None if value is None else sys.intern(str(value)) for value in plain], object)
    return texts[which].tolist(), "integer" if given == {int} else "text"


def as_groups(values: Any, count: int, what: str) -> list[str]:
    groups = [group for group in as_texts(values, count, what)[0] if group is not None]
    if len(groups) < count:
        raise HybridsError(f"{what} lack {count - len(groups)} value(s); give one for every image.")
    return groups


def with_class_names(
    labels: list[str | None], label_type: LabelType, listed: Any, title: str
) -> tuple[list[str | None], LabelType, list[str]]:
    """Labels that are positions in a list of classes, or names from it, as names; their type; and the list."""
    texts, names_type = as_texts(np.ravel(listed), np.size(listed), f"The class names of {title}")
    names = list(dict.fromkeys(filter(None, texts)))
    if len(names) < len(texts):
        warnings.warn(
            f"{title} has empty or repeated class names; classes of one name are merged.",
            stacklevel=2,
        )
    by_position: dict[str | None, str | None] = {
        str(position): name for position, name in enumerate(texts)
    }
    present = set(filter(None, labels))
    if missing := set(filter(may_mean_missing, present - set(names))):
        warnings.warn(
            f"{title}: images with the label {some(sorted(missing))} are read as unlabelled.",
            stacklevel=2,
        )
        labels, present = (
            [None if label in missing else label for label in labels],
            present - missing,
        )
    are_names, are_positions = present <= set(names), present <= by_position.keys()
    if not are_names and not are_positions:
        strays = natural_order(present - by_position.keys() - set(names) or present)
        raise HybridsError(f"{title} has {len(texts)} class names, but labels {some(strays)}.")
    if are_names and are_positions:
        are_positions = label_type == "integer"
        if any(by_position[label] != label for label in present):
            reading = (
                "positions in its class names"
                if are_positions
                else "class names, not as positions among them"
            )
            warnings.warn(f"The labels of {title} are read as {reading}.", stacklevel=2)
    return (
        [by_position.get(label) for label in labels] if are_positions else labels,
        names_type,
        names,
    )


def _means_missing(label: str, others: Collection[str], data: Dataset) -> bool:
    """Decided by the other labels; what they leave open is refused."""
    if label in _NEGATIVE:
        if set(others) == {"1"} or any(other[0] in "+-" for other in others):
            return False
        if label != "-1" or not others or not set(others) <= {"0", "1"}:
            return True
    elif label not in _DOUBTFUL:  # Among other syllables or elements, na and Na are classes.
        return label not in ("na", "Na") or not any(len(other) == 2 for other in others)
    else:
        among_symbols = label != "None" and any(
            len(other) == 1 and not other.isalnum() for other in others
        )
        if among_symbols or any(path.parent.name == label for path in data.sources):
            return False
    raise HybridsError(
        f"{data.title}: the label {label} could be a class or mean unlabelled; leave those labels empty (None in "
        "Python), or rename the class."
    )


def with_settled_labels(data: Dataset) -> Dataset:
    """Marks of a missing label become None, and spellings that differ only in spaces become one.

    The classes that the data lists stand as they are.
    """
    counts = Counter(filter(None, data.labels))
    listed = set(data.class_order or ())
    own = [label for label, _ in counts.most_common() if label not in listed]
    classes = [label for label in counts if not may_mean_missing(label)]
    changes: dict[str | None, str | None] = {}
    for label in filter(may_mean_missing, own):
        if _means_missing(label, classes, data):
            message = f"{data.title}: {counts[label]} image(s) with the label {label} are read as unlabelled."
            warnings.warn(message, stacklevel=3)
            changes[label] = None
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for label in filterfalse(changes.__contains__, own):
        plain = " ".join(label.translate(_INVISIBLE).split()) or label
        key = (
            plain.casefold() if len(plain) > 1 else plain
        )  # The letters A and a may well be two classes.
        changes[label] = spellings[key].setdefault(plain, label)
    if alike := [
        " and ".join(map(repr, sorted(found))) for found in spellings.values() if len(found) > 1
    ]:
        raise HybridsError(
            f"{data.title} has labels that differ only in case: {some(alike)}; spell each class one way, or give "
            "different classes different names."
        )
    if any(changes[label] != label for label in changes):
        data = replace(data, labels=[changes.get(label, label) for label in data.labels])
    whole = all(label.removeprefix("-").isdecimal() for label in filter(None, changes.values()))
    return data if whole else replace(data, label_type="text")
