"""Which layers stay int8: all, less the noisiest for their work, until few predictions change."""

from collections.abc import Collection

import torch
from torch import Tensor, fx, nn

from .graph import batches, nodes_of
from .int8_layer import Int8Layer
from .skips import Int8Skip

_RIVALS = 5
_IMAGES_FOR_A_MODEL = 256
_IMAGES_FOR_A_LAYER = 16


class Budget:
    """Says whether a model's rounding would change too many of the exact model's predictions.

    A prediction changes when a gap changes its sign: that between the best class and a rival, or
    with `cutoffs`, that between any output and its cutoff.
    """

    def __init__(
        self, images: Tensor, logits: Tensor, max_disagreement: float, cutoffs: tuple[float, ...]
    ) -> None:
        self.images = images
        self.logits = logits
        self.max_disagreement = max_disagreement
        self.leading_classes: Tensor | None = None
        if cutoffs:
            self.margins = (logits - torch.tensor(cutoffs)).abs()
        else:
            best = logits.topk(min(_RIVALS, logits.shape[1]))
            self.leading_classes = best.indices
            self.margins = best.values[:, :1] - best.values[:, 1:2]

    @torch.no_grad()
    def noise(self, model: nn.Module, count: int = _IMAGES_FOR_A_MODEL) -> float:
        """The mean square error of the gaps, on so many images."""
        outputs = torch.cat([model(batch)[0] for batch in batches(self.images[:count])])
        errors = outputs - self.logits[:count]
        if self.leading_classes is not None:
            leading = errors.gather(1, self.leading_classes[:count])
            errors = leading[:, :1] - leading[:, 1:]
        return float(errors.square().mean()) + 1e-20

    def disagreement(self, noise: float) -> float:
        """The share of predictions that so much noise is expected to change."""
        chances = torch.special.ndtr(-self.margins / noise**0.5)
        return float(chances.sum(1).clamp(max=1).mean())

    def allows(self, noise: float) -> bool:
        return self.disagreement(noise) <= self.max_disagreement


def _activate_only(model: fx.GraphModule, chosen: Collection[nn.Module]) -> None:
    for _, module in nodes_of(model, Int8Layer | Int8Skip):
        module.active = module in chosen


def keep_within_budget(model: fx.GraphModule, budget: Budget) -> None:
    """Switch off some of the layers, or else switch on all skips if there is room for them too."""
    layers = [layer for _, layer in nodes_of(model, Int8Layer)]
    skips = [skip for _, skip in nodes_of(model, Int8Skip)]
    if skips:
        _activate_only(model, layers + skips)
        if budget.allows(budget.noise(model)):
            return
    _activate_only(model, layers)
    total_noise = budget.noise(model)
    if budget.allows(total_noise):
        return
    noise_of = {}
    for layer in layers:
        _activate_only(model, [layer])
        noise_of[layer] = budget.noise(model, _IMAGES_FOR_A_LAYER)
    kept = sorted(layers, key=lambda layer: noise_of[layer] / layer.macs)
    while kept:
        share = sum(noise_of[layer] for layer in kept) / sum(noise_of.values())
        if budget.allows(share * total_noise):
            break
        kept.pop()
    _activate_only(model, kept)
