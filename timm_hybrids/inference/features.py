"""A model's embedding: the taps that its contract names, or else its pre-logits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Preprocessing, Tap
from ..errors import HybridsError


def average_to(grid: Tensor, side: int) -> Tensor:
    """An N×C×H×W map averaged to N×C×side×side."""
    if grid.is_mps and (grid.shape[2] % side or grid.shape[3] % side):  # MPS pools only to a size that divides.
        return F.adaptive_avg_pool2d(grid.cpu(), side).to(grid.device)
    return F.adaptive_avg_pool2d(grid, side)


def tap_features(grid: Tensor, tap: Tap) -> Tensor:
    """One tap's part of an embedding, from the map of its level."""
    return tap.weight * F.normalize(average_to(grid.float(), tap.pool).flatten(1), dim=1)


def forward_embedding(model: Any, x: Tensor, taps: Sequence[Tap]) -> Tensor:
    """The N×D embedding of one normalised batch. Without taps, the pre-logits."""
    if not taps:
        if not hasattr(model, "forward_head"):
            raise HybridsError("This model has no pre-logits to embed with; build it without features_only.")
        return model.forward_head(model.forward_features(x), pre_logits=True).flatten(1)
    count = len(model.feature_info)
    levels = sorted({tap.level % count if tap.level < 0 else tap.level for tap in taps})
    maps = model.forward_intermediates(x, indices=levels, stop_early=True, intermediates_only=True)
    by_level = dict(zip(levels, maps, strict=True))
    return torch.cat([tap_features(by_level[tap.level % count], tap) for tap in taps], dim=1)


def embeddings(model: Any, images: Tensor, preprocessing: Preprocessing, taps: Sequence[Tap] = ()) -> Tensor:
    """The embedding, as float32 on the CPU, of bytes or of floats in 0..1."""
    # Not at the top: these import timm, which registers the models, and the adapter imports this module.
    from ..data.preprocess import batch_size, normalize
    from .run import evaluating

    like = next(model.parameters())
    with evaluating(model):
        batches = (normalize(batch, preprocessing).to(like) for batch in images.split(batch_size(images.shape[1:])))
        return torch.cat([forward_embedding(model, batch, taps).float().cpu() for batch in batches])
