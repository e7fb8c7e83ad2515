"""A model's embedding: the taps that its contract names, or else its pre-logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts import Preprocessing, Tap
from ..data.preprocess import batch_size, normalize
from ..errors import HybridsError
from ..models.pooling import tap_features
from .run import evaluating


def forward_embedding(model: Any, x: Tensor, taps: Sequence[Tap]) -> Tensor:
    """The N×D embedding of one normalised batch. Without taps, the pre-logits."""
    if not taps:
        if not hasattr(model, "forward_head"):
            raise HybridsError(
                "This model has no pre-logits to embed with; build it without features_only."
            )
        return model.forward_head(model.forward_features(x), pre_logits=True).flatten(1)
    count = len(model.feature_info)
    levels = sorted({tap.level % count if tap.level < 0 else tap.level for tap in taps})
    maps = model.forward_intermediates(x, indices=levels, stop_early=True, intermediates_only=True)
    by_level = dict(zip(levels, maps, strict=True))
    return torch.cat([tap_features(by_level[tap.level % count], tap) for tap in taps], dim=1)


def embeddings(
    model: Any, images: Tensor, preprocessing: Preprocessing, taps: Sequence[Tap] = ()
) -> Tensor:
    """The embedding, as float32 on the CPU, of bytes or of floats in 0..1."""
    like = next(model.parameters())
    parts = []
    with evaluating(model) as ready:
        for batch in images.split(batch_size(images.shape[1:])):
            x = normalize(batch, preprocessing).to(like)
            parts.append(forward_embedding(ready, x, taps).float().cpu())
    return torch.cat(parts)
