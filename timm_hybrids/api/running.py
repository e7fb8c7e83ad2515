"""What `predict`, `embed` and `check` share: a model made ready for some images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..deploy.optimize import optimize
from ..hub.resolve import ModelLike, model_sources
from ..models.folding import is_fused
from ..weights.fingerprints import Fingerprint, fingerprint_of
from .keywords import require_valid

# From here on, the time saved pays for making the copy.
FEWEST_TO_OPTIMIZE = 1000
_LARGEST_KEPT_BLOCK = 2**25 - 2**16
# Under a model's first parameter: the fingerprint of its weights, and their optimized copy. The
# model itself is not touched, and the copy goes when it does.
_FAST_COPIES = WeakTensorKeyDictionary()


def with_background(contract: Contract, background: str | None) -> Preprocessing:
    """The contract's preprocessing, with another colour behind transparency if one is given."""
    require_valid(background=background)
    if background is None:
        return contract.preprocessing
    return replace(contract.preprocessing, background=background)


def _optimized(model: nn.Module) -> nn.Module:
    # glibc keeps up to twice the largest block that was freed. With less, every batch faults its
    # maps in again.
    torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8)
    return optimize(model)


def _kept_copy(model: Any, fingerprint: Fingerprint | None) -> nn.Module:
    """The same one at each call, for as long as the weights are unchanged."""
    key = next(model.parameters())
    fingerprint = fingerprint or fingerprint_of(model.state_dict(), model.pretrained_cfg)
    copied_at, copy = _FAST_COPIES.get(key, (None, None))
    if fingerprint is None or fingerprint != copied_at:
        copy = _optimized(model)
        _FAST_COPIES[key] = (fingerprint, copy)
    return copy


def fast_for(model: nn.Module, images: int, fingerprint: Fingerprint | None = None) -> nn.Module:
    """An optimized copy where that pays, with the same outputs; otherwise the model.

    A caller that has the `fingerprint` of the weights spares reading them again.
    """
    like = next(model.parameters())
    can_be_optimized = like.is_cpu and like.dtype == torch.float32 and not is_fused(model)
    if not can_be_optimized:
        return model
    if getattr(model, "keeps_fast_copy", False):
        return _kept_copy(model, fingerprint)
    return _optimized(model) if images >= FEWEST_TO_OPTIMIZE else model


def inputs_of(model: ModelLike, data: Dataset) -> tuple[Path, ...]:
    """What an output must not replace."""
    return (*data.sources, *model_sources(model))
