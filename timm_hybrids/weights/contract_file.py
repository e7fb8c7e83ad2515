"""Reading contract.json, in every version of its format."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ..contracts import FORMAT_VERSION, ONE_CLASS, Branch, Contract, Metric, Preprocessing, Tap
from ..errors import HybridsError

_type_hints = cache(get_type_hints)


def _parsed(kind: Any, stored: Any, name: str) -> Any:
    """A JSON value as the type that a field is annotated with."""
    form = get_origin(kind)
    parts = get_args(kind)
    if kind in (Contract, Preprocessing, Metric, Tap, Branch) and isinstance(stored, Mapping):
        # Others may add keys of their own to any record.
        hints = {field: hint for field, hint in _type_hints(kind).items() if field in stored}
        return kind(**{field: _parsed(hint, stored[field], field) for field, hint in hints.items()})
    if form in (UnionType, Union):
        return None if stored is None else _parsed(parts[0], stored, name)
    is_list = isinstance(stored, list | tuple)
    if form is tuple and is_list and (... in parts or len(stored) == len(parts)):
        return tuple(_parsed(parts[0], item, name) for item in stored)
    if kind is str and type(stored) in (int, float):  # Format 1 holds whatever `save` was given.
        return str(stored)
    if form is Literal and stored in parts:
        return stored
    if type(stored) is kind or (kind is float and type(stored) is int):
        return stored
    raise TypeError(f"{name} cannot be {stored!r:.40}")


def parse_contract(stored: Any, origin: object) -> Contract:
    """One reader serves every version, since the fields that older ones lack have defaults."""
    try:
        version = stored["format_version"]
        if version == 3 and stored.get("detector"):
            stored = {**stored, "task": ONE_CLASS}
        if version in range(1, FORMAT_VERSION + 1):
            return _parsed(Contract, stored, "the contract")
    except (ValueError, KeyError, TypeError) as error:
        raise HybridsError(
            f"{origin} is not a valid contract ({error}); restore it from its source."
        ) from error
    raise HybridsError(
        f"{origin} has format_version {version!r}, and this timm_hybrids reads up to "
        f"{FORMAT_VERSION}; upgrade timm_hybrids."
    )


def read_contract(path: Path) -> Contract:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise HybridsError(
            f"{path} is not a valid contract ({error}); restore it from its source."
        ) from error
    return parse_contract(stored, path)
