"""Labels and groups, from whatever holds them to text."""

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import HybridsError
from .dataset import LabelType, nfc


def _plain(value: Any, what: str) -> str | int | None:
    if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return nfc(value) or None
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
        raise HybridsError(f"{what} lack {count - len(groups)} value(s); give every image a group.")
    return groups
