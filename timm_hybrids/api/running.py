"""What predict, embed and check share: a model made ready for some images."""

from dataclasses import replace
from pathlib import Path

import torch
from PIL import ImageColor
from torch import nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..deploy.optimize import optimize
from ..errors import HybridsError, option
from ..hub.resolve import ModelLike, model_sources
from ..models.folding import is_fused

# From here on, the time saved pays for making the copy.
FEWEST_TO_OPTIMIZE = 1000
_LARGEST_KEPT_BLOCK = 2**25 - 2**16


def with_background(contract: Contract, background: str | None) -> Preprocessing:
    """The contract's preprocessing, with another colour behind transparency if one is given."""
    if background is None:
        return contract.preprocessing
    try:
        ImageColor.getrgb(background)
    except (ValueError, TypeError, AttributeError):
        raise HybridsError(
            f"{option('background', background)} is no colour; try black, white or '#808080'."
        ) from None
    return replace(contract.preprocessing, background=background)


def fast_for(model: nn.Module, images: int) -> nn.Module:
    """An optimized copy where that pays, with the same outputs; otherwise the model."""
    like = next(model.parameters())
    if (
        images < FEWEST_TO_OPTIMIZE
        or not like.is_cpu
        or like.dtype != torch.float32
        or is_fused(model)
    ):
        return model
    # glibc keeps up to twice the largest block that was freed. With less, every batch faults its maps in again.
    torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8)
    return optimize(model)


def inputs_of(model: ModelLike, data: Dataset) -> tuple[Path, ...]:
    """What an output must not replace."""
    return (*data.sources, *model_sources(model))
