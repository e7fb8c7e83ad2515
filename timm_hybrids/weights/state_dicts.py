"""Finds one model's tensors in whatever a trainer stored."""

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import HybridsError, option, some
from .alterations import require_plain
from .key_maps import LAYOUTS, Tensors, find_layout, translate

_PLAIN = ("state_dict", "model", "model_state_dict", "state", "net")
_EMA = ("state_dict_ema", "model_ema", "ema_state_dict")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_WRAPPER = re.compile(r"^(?:module\.|_orig_mod\.|model\.|timm_model\.)")
# AveragedModel's counter, and the statistics that timm's split BatchNorm uses in training only.
_BOOKKEEPING = re.compile(r"(^|\.)n_averaged$|\.aux_bn\.")


@dataclass
class Checkpoint:
    """Tensors under our keys, whether they are averaged ones, and whatever else the file held."""

    tensors: Tensors
    layout: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    averaged: bool = False


def require_finite(tensors: Mapping[str, Any]) -> None:
    stored = {
        key: value
        for key, value in tensors.items()
        if isinstance(value, Tensor) and not value.is_meta
    }
    # A finite sum clears a tensor several times sooner than a look at each value.
    doubtful = (
        key
        for key, tensor in stored.items()
        if tensor.dtype != torch.float32 or not tensor.sum().isfinite()
    )
    if broken := [key for key in doubtful if not stored[key].isfinite().all()]:
        raise HybridsError(
            f"NaN or infinite weights in {some(broken)}; use a checkpoint from before the divergence."
        )


def _is_state_dict(stored: Any) -> bool:
    entries = stored.items() if isinstance(stored, Mapping) else ()
    return bool(entries) and all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in entries
    )


def _all_tensors(stored: Any, origin: str, wrappers: tuple[str, ...]) -> Tensors:
    """The state dict inside the usual wrappers. Those under other names become prefixes."""
    for _ in range(3):
        if isinstance(stored, Mapping):
            stored = next(
                (stored[key] for key in wrappers if isinstance(stored.get(key), Mapping)), stored
            )
    if _is_state_dict(stored):
        return dict(stored)
    if not isinstance(stored, Mapping) or not stored:
        raise HybridsError(f"{origin} holds no state dict.")
    nested = {
        name: part for name, part in stored.items() if _is_state_dict(part) and name not in _EMA
    }
    if not nested:
        strays = [
            key
            for key, value in stored.items()
            if not (isinstance(key, str) and isinstance(value, Tensor))
        ]
        fix = (
            f" It has EMA weights only: pass {option('ema', True)}."
            if any(key in stored for key in _EMA)
            else ""
        )
        raise HybridsError(f"{origin} holds no state dict, but {some(strays)}.{fix}")
    return {
        f"{name}.{key}": tensor for name, part in nested.items() for key, tensor in part.items()
    }


def _prefixes(keys: Collection[str], first_convs: Collection[str]) -> list[str]:
    """Each prefix under which a model's first layer lies, but for those inside another such model."""
    anchors = [*(f"{name}.weight" for name in first_convs), *(layout.marker for layout in LAYOUTS)]
    found = {
        key.removesuffix(anchor)
        for key in keys
        for anchor in anchors
        if f".{key}".endswith(f".{anchor}")
    }
    # Without EasyCV's head, its "backbone." is a prefix like any other.
    found -= {
        prefix
        for prefix in found
        if f"{prefix}backbone." in found and f"{prefix}backbone.head.weight" in keys
    }
    return sorted(
        prefix
        for prefix in found
        if not any(prefix.startswith(outer) for outer in found - {prefix})
    )


def _choose(prefixes: list[str], origin: str, averaged: bool) -> str:
    wanted = [
        prefix for prefix in prefixes if bool(_AVERAGED.search(prefix)) == averaged
    ] or prefixes
    if len(wanted) > 1:
        raise HybridsError(
            f"{origin} holds several models, under {some(wanted)}; choose one, as in {option('prefix', wanted[0])}."
        )
    return wanted[0] if wanted else ""


def _under(prefix: str, tensors: Tensors, origin: str, others: Collection[str]) -> Tensors:
    inside = {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }
    if not inside:
        known = sorted({key.partition(".")[0] for key in tensors})
        raise HybridsError(
            f"No tensor of {origin} has the prefix {prefix}; their names start with {some(known)}."
        )
    if beside := [key for key in tensors if not key.startswith((prefix, *others))]:
        layers = [key for key in beside if tensors[key].ndim > 1]
        lacks = " If a classifier is among them, this model lacks it." if layers else ""
        warnings.warn(
            f"The model in {origin} lies under {prefix!r}; left out beside it: {some(layers or beside)}.{lacks}",
            stacklevel=2,
        )
    while all(_WRAPPER.match(key) for key in inside):
        inside = {_WRAPPER.sub("", key): tensor for key, tensor in inside.items()}
    return inside


def unwrap(
    stored: Any,
    origin: str,
    *,
    first_convs: Collection[str] = (),
    ema: bool = False,
    prefix: str | None = None,
) -> Checkpoint:
    """Find the model and give its tensors our keys.

    Unless `prefix` says where it lies, it is found by a published layout or by one of the layers in `first_convs`.
    """
    extras = stored if isinstance(stored, Mapping) else {}
    wrapped_ema = ema and any(extras.get(key) for key in _EMA)
    found = _all_tensors(stored, origin, (*_EMA, *_PLAIN) if ema else _PLAIN)
    require_plain(found)
    tensors = {
        key.replace("._orig_mod.", "."): value
        for key, value in found.items()
        if not _BOOKKEEPING.search(key)
    }
    prefixes = _prefixes(tensors, first_convs)
    prefix = (
        prefix.removesuffix(".") + "."
        if prefix
        else _choose(prefixes, origin, ema and not wrapped_ema)
    )
    averaged = wrapped_ema or "n_averaged" in found or bool(_AVERAGED.search(prefix))
    if ema and not averaged:
        raise HybridsError(f"{origin} has no EMA weights; leave out {option('ema', True)}.")
    tensors = _under(prefix, tensors, origin, [other for other in prefixes if other])
    require_finite(tensors)
    if layout := find_layout(tensors):
        return Checkpoint(translate(tensors, layout), layout.name, extras, averaged)
    return Checkpoint(tensors, None, extras, averaged)
