"""Finds one model's tensors in whatever a trainer stored."""

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeGuard

import torch
from torch import Tensor

from ..errors import HybridsError, option, some
from .alterations import require_plain
from .key_maps import LAYOUTS, Tensors, find_layout, translate

# The keys under which trainers store a state dict, and that of its moving average.
_PLAIN_KEYS = ("state_dict", "model", "model_state_dict", "state", "net")
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict")
_DEEPEST_NESTING = 3
_AVERAGED_NAME = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_WRAPPER_PREFIX = re.compile(r"^(?:module\.|_orig_mod\.|model\.|timm_model\.)")
# AveragedModel's counter, and the statistics that timm's split BatchNorm uses in training only.
_BOOKKEEPING = re.compile(r"(^|\.)n_averaged$|\.aux_bn\.")


@dataclass
class Checkpoint:
    """One model's tensors.

    Args:
        tensors: Under our keys.
        layout: The name of the published layout that they had, if any.
        extras: Whatever else the file held.
        averaged: Whether they are a moving average.
    """

    tensors: Tensors
    layout: str | None = None
    extras: Mapping[str, object] = field(default_factory=dict)
    averaged: bool = False


def _is_finite(tensor: Tensor) -> bool:
    # A finite sum clears a tensor several times sooner than a look at each value.
    if tensor.dtype == torch.float32 and tensor.sum().isfinite():
        return True
    return bool(tensor.isfinite().all())


def require_finite(tensors: Mapping[str, object]) -> None:
    broken = [
        key
        for key, value in tensors.items()
        if isinstance(value, Tensor) and not value.is_meta and not _is_finite(value)
    ]
    if broken:
        raise HybridsError(
            f"NaN or infinite weights in {some(broken)}; "
            "use a checkpoint from before the divergence."
        )


def _is_named_tensor(key: object, value: object) -> bool:
    return isinstance(key, str) and isinstance(value, Tensor)


def _is_state_dict(stored: object) -> TypeGuard[Mapping[str, Tensor]]:
    if not isinstance(stored, Mapping) or not stored:
        return False
    return all(_is_named_tensor(key, value) for key, value in stored.items())


def _one_level_down(stored: object, keys: tuple[str, ...]) -> object:
    """The mapping under the first of these keys that has one, or else `stored` itself."""
    if isinstance(stored, Mapping):
        for key in keys:
            if isinstance(stored.get(key), Mapping):
                return stored[key]
    return stored


def _all_tensors(stored: object, title: str, usual_keys: tuple[str, ...]) -> Tensors:
    """The state dict under the usual keys. Those under other keys get these as prefixes."""
    for _ in range(_DEEPEST_NESTING):
        stored = _one_level_down(stored, usual_keys)
    if _is_state_dict(stored):
        return dict(stored)
    if not isinstance(stored, Mapping) or not stored:
        raise HybridsError(f"{title} holds no state dict.")

    tensors = {}
    for name, part in stored.items():
        if _is_state_dict(part) and name not in _EMA_KEYS:
            tensors.update({f"{name}.{key}": tensor for key, tensor in part.items()})
    if tensors:
        return tensors

    other_keys = [key for key, value in stored.items() if not _is_named_tensor(key, value)]
    message = f"{title} holds no state dict, but {some(other_keys)}."
    if any(key in stored for key in _EMA_KEYS):
        message += f" It has EMA weights only: pass {option('ema', True)}."
    raise HybridsError(message)


def _model_prefixes(keys: Collection[str], first_convs: Collection[str]) -> list[str]:
    """Each prefix under which a model's first layer lies, but for those inside another model."""
    first_keys = [f"{name}.weight" for name in first_convs]
    first_keys += [layout.marker for layout in LAYOUTS]
    prefixes = set()
    for key in keys:
        for first_key in first_keys:
            if key == first_key or key.endswith(f".{first_key}"):
                prefixes.add(key.removesuffix(first_key))

    # Without EasyCV's head, its "backbone." is a prefix like any other.
    prefixes -= {
        prefix
        for prefix in prefixes
        if f"{prefix}backbone." in prefixes and f"{prefix}backbone.head.weight" in keys
    }

    def is_outermost(prefix: str) -> bool:
        return not any(prefix.startswith(other) for other in prefixes - {prefix})

    return sorted(filter(is_outermost, prefixes))


def _is_averaged(prefix: str) -> bool:
    return _AVERAGED_NAME.search(prefix) is not None


def _only_prefix(prefixes: list[str], title: str, averaged: bool) -> str:
    """That of the one model, or of the one that is, or is not, a moving average."""
    candidates = [prefix for prefix in prefixes if _is_averaged(prefix) == averaged] or prefixes
    if len(candidates) > 1:
        raise HybridsError(
            f"{title} holds several models, under {some(candidates)}; "
            f"choose one, as in {option('prefix', candidates[0])}."
        )
    return candidates[0] if candidates else ""


def _tensors_under(prefix: str, tensors: Tensors, title: str) -> Tensors:
    inside = {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }
    if not inside:
        first_words = sorted({key.partition(".")[0] for key in tensors})
        raise HybridsError(
            f"No tensor of {title} has the prefix {prefix}; "
            f"their names start with {some(first_words)}."
        )
    while all(_WRAPPER_PREFIX.match(key) for key in inside):
        inside = {_WRAPPER_PREFIX.sub("", key): tensor for key, tensor in inside.items()}
    return inside


def _warn_of_leftovers(tensors: Tensors, prefix: str, prefixes: list[str], title: str) -> None:
    """Names the tensors that belong neither to the chosen model nor to another."""
    in_models = (prefix, *(other for other in prefixes if other))
    leftovers = [key for key in tensors if not key.startswith(in_models)]
    if not leftovers:
        return
    layers = [key for key in leftovers if tensors[key].ndim > 1]
    message = f"The model in {title} lies under {prefix!r}; "
    message += f"left out beside it: {some(layers or leftovers)}."
    if layers:
        message += " If a classifier is among them, this model lacks it."
    warnings.warn(message, stacklevel=2)


def unwrap(
    stored: object,
    title: str,
    *,
    first_convs: Collection[str] = (),
    ema: bool = False,
    prefix: str | None = None,
) -> Checkpoint:
    """Find the model and give its tensors our keys.

    Args:
        stored: What a checkpoint holds.
        title: What messages call it.
        first_convs: Layers by which the model is found, if it has no published layout.
        ema: Whether to take the moving average.
        prefix: Where the model lies, if the user says so.
    """
    extras = stored if isinstance(stored, Mapping) else {}
    ema_has_own_key = ema and any(extras.get(key) for key in _EMA_KEYS)
    all_tensors = _all_tensors(stored, title, (*_EMA_KEYS, *_PLAIN_KEYS) if ema else _PLAIN_KEYS)
    require_plain(all_tensors)
    tensors = {
        key.replace("._orig_mod.", "."): tensor
        for key, tensor in all_tensors.items()
        if not _BOOKKEEPING.search(key)
    }

    prefixes = _model_prefixes(tensors, first_convs)
    if prefix:
        prefix = prefix.removesuffix(".") + "."
    else:
        prefix = _only_prefix(prefixes, title, averaged=ema and not ema_has_own_key)
    averaged = ema_has_own_key or "n_averaged" in all_tensors or _is_averaged(prefix)
    if ema and not averaged:
        raise HybridsError(f"{title} has no EMA weights; leave out {option('ema', True)}.")

    model_tensors = _tensors_under(prefix, tensors, title)
    _warn_of_leftovers(tensors, prefix, prefixes, title)
    require_finite(model_tensors)
    layout = find_layout(model_tensors)
    return Checkpoint(
        tensors=translate(model_tensors, layout) if layout else model_tensors,
        layout=layout.name if layout else None,
        extras=extras,
        averaged=averaged,
    )
