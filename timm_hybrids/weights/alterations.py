"""Recognises, by the names of its tensors, a model that was altered after it was built."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from ..errors import HybridsError, some

_WRAPPED_LAYERS = {
    r"\blora_|\bbase_layer\.|\bmodules_to_save\.": "unmerged LoRA or other peft layers; call merge_and_unload() first",
    r"_(orig|mask)$": "pruning masks or spectral norm; make them permanent with torch.nn.utils.prune.remove first",
    r"\bparametrizations\.": "parametrized layers; call torch.nn.utils.parametrize.remove_parametrizations first",
    r"\b_packed_params\b|\.zero_point$": "quantised layers; use the float model that it was made from",
}


def layer_names(cfg: Mapping[str, Any], role: str) -> tuple[str, ...]:
    """The layers that a `pretrained_cfg` names as its "classifier" or "first_conv"."""
    names = cfg.get(role) or ("head" if role == "classifier" else ())
    return (names,) if isinstance(names, str) else tuple(names)


def head_keys(keys: Collection[str], cfg: Mapping[str, Any]) -> list[str]:
    prefixes = tuple(f"{name}." for name in layer_names(cfg, "classifier"))
    return [key for key in keys if key.startswith(prefixes)]


def require_plain(keys: Collection[str]) -> None:
    """Refuse layers that another library has wrapped: no architecture's name rebuilds them."""
    for pattern, cause in _WRAPPED_LAYERS.items():
        # An attention mask is no pruning mask: that has the original weights beside it.
        found = [key for key in keys if re.search(pattern, key)]
        found = [
            key
            for key in found
            if not key.endswith("_mask") or key.removesuffix("mask") + "orig" in keys
        ]
        if found:
            raise HybridsError(f"The model has {cause} ({some(found, 1)}).")


def replaced_head(keys: Collection[str], cfg: Mapping[str, Any]) -> str | None:
    """What to say if the classifier's place holds something else than one linear layer."""
    head = head_keys(keys, cfg)
    if not head or f"{layer_names(cfg, 'classifier')[0]}.weight" in head:
        return None
    return f"The head was replaced by layers ({some(head, 3)}) that the architecture's name cannot rebuild"


def mismatch(own: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> str | None:
    """How stored tensors differ from a model's own, with the likely cause; None if they fit."""
    missing = [key for key in own if key not in stored and not key.endswith("num_batches_tracked")]
    left_over = [key for key in stored if key not in own]
    reshaped = [key for key in own if key in stored and stored[key].shape != own[key].shape]
    problems = {"missing": missing, "left over": left_over, "of another shape": reshaped}
    if not any(problems.values()):
        return None
    found = (
        "Tensors "
        + "; ".join(f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys)
        + "."
    )
    if any(
        key.endswith("running_mean") and key.replace("running_mean", "weight") in stored
        for key in missing
    ):
        return f"{found} Its BatchNorm layers seem to have been replaced by another norm."
    if any(
        key.endswith("running_mean") and key.replace("running_mean", "weight") in own
        for key in left_over
    ):
        return f"{found} Some of its norms seem to have been replaced by BatchNorm."
    if left_over and all(
        re.match(r"(head|fc|classifier)\.", key) for key in (*missing, *left_over, *reshaped)
    ):
        return f"{found} Its head seems to have been replaced; only the architecture's own classifier can be rebuilt."
    return found
