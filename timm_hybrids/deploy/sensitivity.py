"""Which layers stay int8: all of them, less the noisiest for their work until few predictions would change."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .graph import batches

_RIVALS = 5


@torch.no_grad()
def keep_within_budget(
    model: nn.Module,
    work: Mapping[Any, float],
    skips: Collection[Any],
    images: Tensor,
    scores: Tensor,
    max_disagreement: float,
) -> None:
    """Switch `active` off in some of the layers of `work`, or else on in all `skips` if there is room for them too.

    `scores` are the float model's logits for the images.
    """
    best = scores.topk(min(_RIVALS, scores.shape[1]))
    margins = best.values[:, 0] - best.values[:, 1]

    def noise(layers: Collection[Any], count: int) -> float:
        """The mean square that these layers add to the gaps between the leading logits, on so many images."""
        for layer in (*work, *skips):
            layer.active = layer in layers
        outputs = torch.cat([model(batch)[0] for batch in batches(images[:count])])
        errors = (outputs - scores[: len(outputs)]).gather(1, best.indices[: len(outputs)])
        return float((errors[:, :1] - errors[:, 1:]).square().mean())

    def acceptable(variance: float) -> bool:
        return (
            float(torch.special.ndtr(-margins / (variance + 1e-20) ** 0.5).mean())
            <= max_disagreement
        )

    if skips and acceptable(noise([*work, *skips], 256)):
        return
    if acceptable(total := noise(work, 256)):
        return
    own = {layer: noise([layer], 16) + 1e-20 for layer in work}
    kept = sorted(work, key=lambda layer: own[layer] / work[layer])
    while kept and not acceptable(total * sum(own[layer] for layer in kept) / sum(own.values())):
        kept.pop()
    for layer in work:
        layer.active = layer in kept
