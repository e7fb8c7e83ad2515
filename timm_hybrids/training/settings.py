"""Checks of the keywords that fit and probe take, for callers that no command-line parser stands before."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from PIL import ImageColor

from ..errors import HybridsError, option

_LOWEST = {
    "seed": 0,
    "max_labels": 1,
    "max_parameters": 1,
    "count": 0,
    "epochs": 1,
    "batch_size": 2,
    "shift": 0,
}
_CHOICES = {
    "in_chans": (1, 3),
    "method": ("auto", "head", "fine-tune", "one-class"),
    "optimizer": ("adamw", "muon"),
    "precision": ("fp32", "bf16"),
}


def _problem(name: str, value: Any) -> str | None:
    if name in _CHOICES:
        return None if value in _CHOICES[name] else " or ".join(map(str, _CHOICES[name]))
    if name == "lr":
        return (
            None if isinstance(value, Real) and 0 < float(value) < math.inf else "a number above 0"
        )
    if name == "background":
        try:
            ImageColor.getrgb(str(value))
        except ValueError:
            return "a colour, such as black, white or '#808080'"
        return None
    fits = isinstance(value, Integral) and _LOWEST[name] <= int(value) < 2**32
    return None if fits else f"a whole number, at least {_LOWEST[name]} and under 2**32"


def require_valid(**keywords: Any) -> None:
    """None stands for the default."""
    for name, value in keywords.items():
        if value is not None and (wanted := _problem(name, value)):
            raise HybridsError(f"{option(name, value)} is not valid: it must be {wanted}.")


def image_size(img_size: int | Sequence[int] | None) -> tuple[int, int] | None:
    if img_size is None:
        return None
    sides = list(img_size) if isinstance(img_size, Sequence) else [img_size]
    if len(sides) not in (1, 2) or not all(
        isinstance(side, Integral) and 1 <= int(side) <= 4096 for side in sides
    ):
        raise HybridsError(
            f"{option('img_size')} takes one side, or a height and a width, of 1 to 4096 pixels."
        )
    return int(sides[0]), int(sides[-1])
