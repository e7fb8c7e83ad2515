"""The backbones that `fit` tries: those that the user names, or the wheel's and, for photographs, one from the Hub."""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import huggingface_hub as hub
from torch import nn

from ..data.spec import ImageSpec
from ..errors import HybridsError, option, quiet_loading
from ..features.candidates import is_tiny_grey
from ..features.views import Pretrained
from ..models.folding import is_fused
from ..weights.fetch import hub_reason, required_hub_file
from ..weights.filenames import WEIGHTS
from .resolve import ModelLike, as_model, open_model, require_weights

FOUNDATION, PHOTO_BACKBONE = "hybrid_vit_micro_24.synthetic", "resnet18.a1_in1k"
SECONDS_TO_ANSWER = 4


@dataclass(frozen=True)
class Backbones:
    """`lacking` says why the default one from the Hub is not among them; it is empty if nothing is amiss."""

    opened: list[Pretrained]
    lacking: str = ""


def listed(backbones: Sequence[ModelLike] | ModelLike | None) -> list[ModelLike] | None:
    if backbones is None:
        return None
    if not (
        names := [backbones]
        if isinstance(backbones, str | os.PathLike | nn.Module)
        else list(backbones)
    ):
        raise HybridsError(f"{option('backbones')} is empty; name at least one, or leave it out.")
    return list(dict.fromkeys(names))


def open_backbone(model: ModelLike) -> Pretrained:
    live = as_model(model)
    known = require_weights(live)
    if is_fused(live) or not hasattr(live, "reset_classifier"):
        raise HybridsError(
            f"{known.name} is optimized, features_only or a detector; pass a whole, original model."
        )
    return Pretrained(live, known)


def _photo_backbone() -> Pretrained:
    """From the cache without a request, or else only if the Hub answers soon: its client retries for minutes."""
    repo = f"timm/{PHOTO_BACKBONE}"
    if not isinstance(file := hub.try_to_load_from_cache(repo, WEIGHTS), str):
        asking = ThreadPoolExecutor(1)  # The client's own limit does not cover looking up the name.
        answer = asking.submit(
            hub.get_hf_file_metadata, hub.hf_hub_url(repo, WEIGHTS), timeout=SECONDS_TO_ANSWER
        )
        asking.shutdown(wait=False)
        if not wait([answer], SECONDS_TO_ANSWER + 1).done:
            raise HybridsError("the Hub did not answer")
        if error := answer.exception():
            raise HybridsError(hub_reason(error))
        file = required_hub_file(repo)
    return Pretrained.of(open_model(PHOTO_BACKBONE, pretrained_cfg_overlay={"file": str(file)}))


def open_backbones(
    named: Sequence[ModelLike] | None, spec: ImageSpec, model_args: Mapping[str, Any]
) -> Backbones:
    """`model_args` are for the foundation model."""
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
    try:
        return Backbones([foundation, _photo_backbone()])
    except HybridsError as error:
        lacking = f"{PHOTO_BACKBONE} could not be had ({str(error).rstrip('.')}), so only the shipped weights were tried."
    warnings.warn(f"{lacking} On photographs it adds much; run again with a network.", stacklevel=4)
    return Backbones([foundation], lacking)
