"""The backbones that `fit` tries: those that the user names, or else the default ones."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..data.spec import ImageSpec
from ..errors import HybridsError, option, quiet_loading
from ..features.candidates import is_tiny_grey
from ..features.views import Pretrained
from ..models.folding import is_fused
from ..weights.fetch import cached_hub_file, required_hub_file
from ..weights.filenames import WEIGHTS
from ..weights.provenance import origin_of, stamp
from .limits import HubUnavailable, require_answer
from .resolve import ModelLike, as_model, open_model, require_weights

FOUNDATION = "hybrid_vit_micro_24.synthetic"
PHOTO_BACKBONE = "resnet18.a1_in1k"
# timm's name of each default backbone on the Hub, and the commit of its repository that is used.
HUB_BACKBONES = {
    PHOTO_BACKBONE: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}


@dataclass(frozen=True)
class Backbones:
    """`lacking` says which default ones could not be had, and why; it is empty if all could."""

    opened: list[Pretrained]
    lacking: str = ""


def listed(backbones: Sequence[ModelLike] | ModelLike | None) -> list[ModelLike] | None:
    """The user's `backbones` as a list without repeats."""
    if backbones is None:
        return None
    if isinstance(backbones, str | os.PathLike | nn.Module):
        return [backbones]
    if isinstance(backbones, set | frozenset):
        raise HybridsError(f"{option('backbones')} is a set, which has no order; pass a list.")
    distinct = list(dict.fromkeys(backbones))
    if not distinct:
        raise HybridsError(f"{option('backbones')} is empty; name at least one, or leave it out.")
    return distinct


def _pinned_repo(name: str) -> str:
    return f"timm/{name}@{HUB_BACKBONES[name]}"


def open_hub_backbone(name: str, **model_args: Any) -> Pretrained:
    """One of `HUB_BACKBONES`, at its revision. Once it is cached, no request is made.

    The source in its contract is `hf-hub:timm/NAME@REVISION`.
    """
    file = cached_hub_file(_pinned_repo(name))
    if file is None:
        require_answer(f"timm/{name}", WEIGHTS, HUB_BACKBONES[name])
        file = required_hub_file(_pinned_repo(name))
    model = open_model(name, pretrained_cfg_overlay={"file": str(file)}, **model_args)
    served_revision = file.parent.name  # The cache names each folder for its commit.
    contract = replace(origin_of(model).contract, source=f"hf-hub:timm/{name}@{served_revision}")
    stamp(model, contract)
    return Pretrained(model, contract)


def open_backbone(model: ModelLike) -> Pretrained:
    """A backbone that the user names. A default one keeps its pinned revision."""
    if isinstance(model, str) and model in HUB_BACKBONES:
        try:
            return open_hub_backbone(model)
        except HybridsError as error:
            raise HybridsError(f"{model} could not be had ({_cause(error)}).") from error
    live = as_model(model)
    contract = require_weights(live)
    if is_fused(live) or not hasattr(live, "reset_classifier"):
        raise HybridsError(
            f"{contract.name} cannot serve as a backbone; pass a whole timm classifier "
            "that is neither optimized nor features_only."
        )
    return Pretrained(live, contract)


def _cause(error: HybridsError) -> str:
    return str(error).rstrip(".")


def _open_from_hub(names: Sequence[str]) -> Backbones:
    """Those that can be had. A Hub that is unavailable is waited for only once."""
    opened = []
    causes = {}
    outage = None
    for name in names:
        if outage and not cached_hub_file(_pinned_repo(name)):
            causes[name] = outage
            continue
        try:
            opened.append(open_hub_backbone(name))
        except HybridsError as error:
            causes[name] = _cause(error)
            if isinstance(error, HubUnavailable):
                outage = causes[name]
    if not causes:
        return Backbones(opened)
    failures = " and ".join(f"{name} could not be had ({cause})" for name, cause in causes.items())
    tried = "the other backbones" if opened else "the shipped weights"
    return Backbones(opened, lacking=f"{failures}, so only {tried} were tried.")


def open_backbones(
    named: Sequence[ModelLike] | None,
    spec: ImageSpec,
    model_args: Mapping[str, Any],
    from_hub: Sequence[str] = (PHOTO_BACKBONE,),
) -> Backbones:
    """The named backbones, or else the foundation model and then those of `from_hub`.

    `model_args` are for the foundation model, and `from_hub` holds names in `HUB_BACKBONES`. Tiny
    grey images get the foundation model alone.
    """
    if named is not None:
        if model_args:
            raise HybridsError(
                f"{option('model_args')} cannot change {option('backbones')}; pass live models."
            )
        return Backbones([open_backbone(model) for model in named])

    with quiet_loading():
        foundation = Pretrained.of(open_model(FOUNDATION, **model_args))
    if is_tiny_grey(spec):
        return Backbones([foundation])
    others = _open_from_hub(from_hub)
    if others.lacking:
        warnings.warn(
            f"{others.lacking} On photographs it adds much; run again with a network.", stacklevel=4
        )
    return Backbones([foundation, *others.opened], others.lacking)
