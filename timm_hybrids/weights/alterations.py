"""Recognises, by the names of its tensors, a model that was altered after it was built."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from torch import Tensor

from ..errors import HybridsError, some
from .timm_types import PretrainedCfg

# A pattern in a tensor's name, and what to say of a model that has it.
_WRAPPED_LAYERS = {
    r"\blora_|\bbase_layer\.|\bmodules_to_save\.": (
        "unmerged LoRA or other peft layers; call merge_and_unload() first"
    ),
    r"_(orig|mask)$": (
        "pruning masks or spectral norm; make them permanent with torch.nn.utils.prune.remove first"
    ),
    r"\bparametrizations\.": (
        "parametrized layers; call torch.nn.utils.parametrize.remove_parametrizations first"
    ),
    r"\b_packed_params\b|\.zero_point$": (
        "quantised layers; use the float model that it was made from"
    ),
}


def layer_names(cfg: PretrainedCfg, role: Literal["classifier", "first_conv"]) -> tuple[str, ...]:
    """The layers that a `pretrained_cfg` names as its "classifier" or "first_conv"."""
    names = cfg.get(role)
    if not names:
        return ("head",) if role == "classifier" else ()
    return (names,) if isinstance(names, str) else tuple(names)


def head_keys(keys: Collection[str], cfg: PretrainedCfg) -> list[str]:
    prefixes = tuple(f"{name}." for name in layer_names(cfg, "classifier"))
    return [key for key in keys if key.startswith(prefixes)]


def _is_attention_mask(key: str, keys: Collection[str]) -> bool:
    """A pruning mask, in contrast, has the original weights beside it."""
    return key.endswith("_mask") and key.removesuffix("mask") + "orig" not in keys


def require_plain(keys: Collection[str]) -> None:
    """Refuse layers that another library has wrapped: no architecture's name rebuilds them."""
    for pattern, cause in _WRAPPED_LAYERS.items():
        wrapped = [
            key for key in keys if re.search(pattern, key) and not _is_attention_mask(key, keys)
        ]
        if wrapped:
            raise HybridsError(f"The model has {cause} ({some(wrapped, 1)}).")


def replaced_head(keys: Collection[str], cfg: PretrainedCfg) -> str | None:
    """What to say if the classifier's place holds something else than one linear layer."""
    head = head_keys(keys, cfg)
    classifier = layer_names(cfg, "classifier")[0]
    if not head or f"{classifier}.weight" in head:
        return None
    return (
        f"The head was replaced by layers ({some(head, 3)}) "
        "that the architecture's name cannot rebuild"
    )


def _has_other_norm(absent_keys: list[str], state: Mapping[str, Tensor]) -> bool:
    """Whether `state` has the scale of a norm whose running mean it lacks."""
    means = [key for key in absent_keys if key.endswith("running_mean")]
    return any(key.replace("running_mean", "weight") in state for key in means)


def mismatch(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> str | None:
    """How stored tensors differ from a model's, with the likely cause; None if they fit."""
    missing = [
        key for key in expected if key not in stored and not key.endswith("num_batches_tracked")
    ]
    left_over = [key for key in stored if key not in expected]
    reshaped = [
        key for key in expected if key in stored and stored[key].shape != expected[key].shape
    ]
    problems = {"missing": missing, "left over": left_over, "of another shape": reshaped}
    listings = [f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys]
    if not listings:
        return None

    message = f"Tensors {'; '.join(listings)}."
    if _has_other_norm(missing, stored):
        return f"{message} Its BatchNorm layers seem to have been replaced by another norm."
    if _has_other_norm(left_over, expected):
        return f"{message} Some of its norms seem to have been replaced by BatchNorm."
    differing = [*missing, *left_over, *reshaped]
    if left_over and all(key.startswith(("head.", "fc.", "classifier.")) for key in differing):
        return (
            f"{message} Its head seems to have been replaced; "
            "only the architecture's own classifier can be rebuilt."
        )
    return message
