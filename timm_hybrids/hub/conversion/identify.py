"""Which of our architectures a set of tensors belongs to, and with which classes, channels and size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import HybridsError, option
from ...models import ARCHITECTURES
from ...weights.alterations import layer_names, mismatch
from ...weights.load_state import head_weight, input_weight, square_side
from ..resolve import config_of, create

# With this share of their tensors in common, a checkpoint is taken for an altered form of an architecture.
_NEAR = 0.6


def first_convs(name: str | None) -> set[str]:
    """The first layer of the named model, or of each of ours."""
    names = [name] if name else ARCHITECTURES
    return {layer for one in names for layer in layer_names(config_of(one)[0], "first_conv")[:1]}


def stored_arguments(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> dict[str, int]:
    head, first = head_weight(tensors, cfg), input_weight(tensors, cfg)
    channels = {"in_chans": first.shape[1]} if first is not None and first.ndim == 4 else {}
    return {"num_classes": 0 if head is None else len(head), **channels}


def _shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(key, value.shape) for key, value in tensors.items() if not key.endswith(("_tracked", "pos_embed"))}


def _skeleton(name: str, args: Mapping[str, Any]) -> Any:
    with torch.device("meta"):
        return create(name, **args)


def stored_size(name: str, args: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """The image size that the position embedding was made for, if it is not the architecture's own."""
    if "pos_embed" not in tensors or tensors["pos_embed"].ndim != 3:
        return None
    model = _skeleton(name, args)
    if getattr(model, "pos_embed", None) is None or model.pos_embed.shape[1] == tensors["pos_embed"].shape[1]:
        return None
    count = tensors["pos_embed"].shape[1] - model.pos_embed.shape[1] + model.patch_embed.num_patches
    return (square_side(count) * model.patch_embed.feat_ratio(),) * 2


def identify(tensors: Mapping[str, Tensor], origin: str) -> str:
    stored, ranks, states = _shapes(tensors), {}, {}
    for name in ARCHITECTURES:
        cfg, _ = config_of(name)
        if input_weight(tensors, cfg) is not None:
            own = states[name] = _skeleton(name, stored_arguments(tensors, cfg)).state_dict()
            same_grid = (
                "pos_embed" in tensors.keys() & own.keys() and own["pos_embed"].shape == tensors["pos_embed"].shape
            )
            ranks[name] = (len(stored & _shapes(own)) / len(stored | _shapes(own)), same_grid)
    nearest = max(ranks, key=ranks.__getitem__, default=None)
    if nearest is None or ranks[nearest][0] < _NEAR:
        raise HybridsError(
            f"The tensors of {origin} match no architecture of timm_hybrids; name one with {option('model')} "
            "(timm's own count too) to load them or to see which keys differ."
        )
    if ranks[nearest][0] < 1:
        raise HybridsError(
            f"{origin} is nearly a {nearest}. {mismatch(states[nearest], tensors)} If it was built with other "
            f"arguments, give {option('model')} and those."
        )
    return nearest
