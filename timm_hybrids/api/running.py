"""What `predict`, `embed` and `check` share: a model made ready for some images."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..deploy.optimize import optimize
from ..hub.resolve import ModelLike, model_sources
from ..models.folding import is_fused
from .keywords import require_valid

# From here on, the time saved pays for making the copy.
FEWEST_TO_OPTIMIZE = 1000
_LARGEST_KEPT_BLOCK = 2**25 - 2**16


def with_background(contract: Contract, background: str | None) -> Preprocessing:
    """The contract's preprocessing, with another colour behind transparency if one is given."""
    require_valid(background=background)
    if background is None:
        return contract.preprocessing
    return replace(contract.preprocessing, background=background)


def fast_for(model: nn.Module, images: int) -> nn.Module:
    """An optimized copy where that pays, with the same outputs; otherwise the model."""
    like = next(model.parameters())
    can_be_optimized = like.is_cpu and like.dtype == torch.float32 and not is_fused(model)
    if images < FEWEST_TO_OPTIMIZE or not can_be_optimized:
        return model
    # glibc keeps up to twice the largest block that was freed. With less, every batch faults its
    # maps in again.
    torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8)
    return optimize(model)


def inputs_of(model: ModelLike, data: Dataset) -> tuple[Path, ...]:
    """What an output must not replace."""
    return (*data.sources, *model_sources(model))
