"""Which of our architectures a set of tensors belongs to, and with which classes, channels and size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import HybridsError
from ..hub.resolve import config_of, create
from ..models import ARCHITECTURES
from ..weights.load_state import head_weight, input_weight


def stored_arguments(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> dict[str, Any]:
    head, first = head_weight(tensors, cfg), input_weight(tensors, cfg)
    channels = {"in_chans": first.shape[1]} if first is not None and first.ndim == 4 else {}
    return {"num_classes": 0 if head is None else len(head), **channels}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    skipped = ("num_batches_tracked", "pos_embed")
    return {key: value.shape for key, value in tensors.items() if not key.endswith(skipped)}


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
    if (side := round(max(count, 1) ** 0.5)) ** 2 != count:
        raise HybridsError(f"pos_embed has {count} positions, which is no square grid; give --img-size H W.")
    return (side * model.patch_embed.feat_ratio(),) * 2


def identify(tensors: Mapping[str, Tensor], origin: str) -> str:
    matches = {}
    for name in ARCHITECTURES:
        cfg, _ = config_of(name)
        if input_weight(tensors, cfg) is None:
            continue
        own = _skeleton(name, stored_arguments(tensors, cfg)).state_dict()
        if _shapes(own) == _shapes(tensors):
            matches[name] = "pos_embed" in tensors and own["pos_embed"].shape == tensors["pos_embed"].shape
    if not matches:
        raise HybridsError(
            f"The tensors of {origin} match no architecture of timm_hybrids; name one with --model "
            "(timm's own count too) to load them or to see which keys differ."
        )
    return max(matches, key=matches.__getitem__)
