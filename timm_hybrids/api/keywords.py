"""Checks of the public functions' keywords, for callers that no parser of flags stands before."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from PIL import ImageColor

from ..errors import HybridsError, option

_LOWEST = {
    "batch_size": 2,
    "count": 0,
    "epochs": 1,
    "max_labels": 1,
    "max_parameters": 1,
    "seed": 0,
    "shift": 0,
    "top_k": 1,
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "in_chans": (1, 3),
    "method": ("auto", "head", "fine-tune", "one-class"),
    "optimizer": ("adamw", "muon"),
    "precision": ("fp32", "bf16"),
}
# For the others, None stands for the default.
_NEVER_NONE = ("count", "method", "seed", "top_k")


def _is_colour(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        ImageColor.getrgb(value)
    except ValueError:
        return False
    return True


def _wanted(name: str, value: object) -> str | None:
    """What the value should be, if it is not."""
    if name in _CHOICES:
        return None if value in _CHOICES[name] else " or ".join(map(str, _CHOICES[name]))
    if name == "background":
        return None if _is_colour(value) else "a colour, such as black, white or '#808080'"
    number = float(value) if isinstance(value, Real) else math.nan
    if name == "lr":
        return None if 0 < number < math.inf else "a number above 0"
    if name == "threshold":
        return None if math.isfinite(number) else "a finite number"
    if name == "min_probability":
        return None if 0 <= number <= 1 else "a probability, from 0 to 1"
    if isinstance(value, Integral) and _LOWEST[name] <= number < 2**32:
        return None
    return f"a whole number, at least {_LOWEST[name]} and under 2**32"


def require_valid(**keywords: object) -> None:
    for name, value in keywords.items():
        if value is None and name not in _NEVER_NONE:
            continue
        wanted = _wanted(name, value)
        if wanted:
            given = f"{name}=None" if value is None else option(name, value)
            raise HybridsError(f"{given} is not valid: it must be {wanted}.")


def image_size(img_size: int | Sequence[int] | None) -> tuple[int, int] | None:
    if img_size is None:
        return None
    sides = list(img_size) if isinstance(img_size, Sequence) else [img_size]
    in_range = all(isinstance(side, Integral) and 1 <= int(side) <= 4096 for side in sides)
    if len(sides) not in (1, 2) or not in_range:
        raise HybridsError(
            f"{option('img_size')} takes one side, or a height and a width, of 1 to 4096 pixels."
        )
    return int(sides[0]), int(sides[-1])
