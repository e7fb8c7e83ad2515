"""Labels and groups, from whatever holds them to text."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import HybridsError, some
from .dataset import Dataset, LabelType, natural_order, nfc, readable

_OFTEN_MISSING = {
    *("-1", "-100", "-", "?", "na", "n/a", "<na>", "nan", "null", "none", "unknown", "unlabeled", "unlabelled"),
    *("#n/a", "#ref!", "#value!", "#name?", "#div/0!"),
}


def may_mean_missing(label: str) -> bool:
    return label.strip().lower() in _OFTEN_MISSING


def _plain(value: Any, what: str) -> str | int | None:
    if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return nfc(readable(value)) or None
    # pandas' own missing value, known by name so that pandas need not be there.
    if value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    found = f"fractions, such as {value}" if isinstance(value, float) else f"values of type {type(value).__name__}"
    raise HybridsError(f"{what} hold {found}; give one name or whole number for each image.")


def as_texts(values: Any, count: int, what: str) -> tuple[list[str | None], LabelType]:
    """One text for each image, None where it is missing, and whether all were given as whole numbers."""
    if isinstance(values, Mapping | Set):
        raise HybridsError(f"{what} are a {type(values).__name__}; give a list, in the order of the images.")
    if not hasattr(values, "__len__") and hasattr(values, "__iter__"):
        values = list(values)
    if getattr(values, "ndim", 1) > 1 and tuple(values.shape[1:]) != (1,):  # Before a large one is copied.
        shape = "×".join(map(str, values.shape))
        raise HybridsError(f"{what} have shape {shape} for {count} images; give one value each, not one-hot.")
    array = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=object, ndmin=1)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (count,):
        advice = "give one value each, not one-hot" if array.ndim > 1 else "give one value each"
        raise HybridsError(f"{what} have shape {'×'.join(map(str, array.shape))} for {count} images; {advice}.")
    plain = [_plain(value, what) for value in array]
    kinds = {type(value) for value in plain if value is not None}
    return [None if value is None else str(value) for value in plain], "integer" if kinds == {int} else "text"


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
        warnings.warn(f"{title} has empty or repeated class names; classes of one name are merged.", stacklevel=2)
    by_position: dict[str | None, str | None] = {str(position): name for position, name in enumerate(texts)}
    present = set(filter(None, labels))
    are_names, are_positions = present <= set(names), present <= by_position.keys()
    if not are_names and not are_positions:
        strays = natural_order(present - by_position.keys() - set(names) or present)
        raise HybridsError(f"{title} has {len(texts)} class names, but labels {some(strays)}.")
    if are_names and are_positions:
        are_positions = label_type == "integer"
        if any(by_position[label] != label for label in present):
            reading = "positions in its class names" if are_positions else "class names, not as positions among them"
            warnings.warn(f"The labels of {title} are read as {reading}.", stacklevel=2)
    return [by_position.get(label) for label in labels] if are_positions else labels, names_type, names


def warn_of_doubtful_labels(data: Dataset) -> None:
    counts = Counter(filter(None, data.labels))
    for label in natural_order(filter(may_mean_missing, counts)):
        warnings.warn(
            f"{data.title}: the label {label} of {counts[label]} image(s) is read as a class; "
            "if it means unlabelled, remove the label or those images.",
            stacklevel=3,
        )
    spellings = defaultdict(list)
    for label in counts:
        plain = label.strip()
        spellings[plain.casefold() if len(plain) > 2 else plain].append(label)  # A and a may well be two classes.
    if alike := [" and ".join(map(repr, sorted(labels))) for labels in spellings.values() if len(labels) > 1]:
        message = f"{data.title}: labels that differ only in case or spaces are separate classes: {some(alike)}."
        warnings.warn(message, stacklevel=3)
