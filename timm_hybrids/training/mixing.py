"""How much each block counts, by the head's error on images that it did not learn from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..features.extraction import Features
from ..features.views import Block
from .ridge import USUAL_PENALTY, Labels, left_out_errors, standardisation

STEPS, STEP_SIZE = 8, 0.4
# With fewer scored images than this the steps are shorter, so that luck moves the weights less.
ENOUGH_IMAGES = 40
# A branch must lower the error by this share of what guessing gives; a block must have this share of the top weight.
LEAST_GAIN, LEAST_WEIGHT = 0.002, 0.02


@dataclass(frozen=True)
class Mix:
    """The weights add up to 1."""

    weights: dict[Block, float]
    penalty: float = USUAL_PENALTY

    def only(self, blocks: Collection[Block]) -> Self:
        total = sum(self.weights[block] for block in blocks)
        return replace(
            self,
            weights={block: own / total for block, own in self.weights.items() if block in blocks},
        )


# Takes blocks away until the model is small enough.
Trim = Callable[[Mix], Mix]


def kernels_of(features: Features) -> dict[Block, Tensor]:
    """The standardised features' inner products, for each block that varies at all."""
    kernels = {}
    for block, values in features.items():
        mean, scale = standardisation(values)
        if scale.any():
            standard = (values - mean) * scale
            kernels[block] = standard @ standard.T
    return kernels or {next(iter(features)): torch.zeros(len(values), len(values))}


class _Search:
    def __init__(self, kernels: dict[Block, Tensor], labels: Labels, rows: np.ndarray) -> None:
        self.blocks, self.labels = list(kernels), labels.part(rows)
        self.kernels = torch.stack([kernel[rows][:, rows] for kernel in kernels.values()])
        # An image whose class has no other unit is wrong whatever the weights.
        scored = self.labels.units_in_class()[self.labels.targets.numpy()] > 1
        self.shares, self.scored = (
            self.labels.weights() * torch.from_numpy(scored),
            int(scored.sum()),
        )
        self.guessing = self.shares @ self.labels.wanted().square().sum(1)

    def _vector(self, mix: Mix) -> Tensor:
        return torch.tensor([mix.weights.get(block, 0.0) for block in self.blocks])

    def _error(self, weights: Tensor, penalty: float | Tensor) -> Tensor:
        errors = left_out_errors(torch.tensordot(weights, self.kernels, 1), self.labels, penalty)
        return self.shares @ errors.square().sum(1) / self.guessing

    def error(self, mix: Mix) -> float:
        return float(self._error(self._vector(mix), mix.penalty))

    def descend(self, mix: Mix, steps: int) -> Mix:
        """Exponentiated gradient descent. Stopping early keeps the weights near even, unless the labels insist."""
        weights, penalty = self._vector(mix), torch.tensor(mix.penalty)
        size = STEP_SIZE * min(1, self.scored / ENOUGH_IMAGES) ** 0.5
        for _ in range(steps):
            inputs = weights.clone().requires_grad_(), penalty.clone().requires_grad_()
            slopes, slope = torch.autograd.grad(self._error(*inputs), inputs)
            slopes = (slopes - weights @ slopes)[weights > 0]
            weights[weights > 0] *= (-size * slopes / (slopes.square().mean().sqrt() + 1e-9)).exp()
            weights, penalty = weights / weights.sum(), penalty * (-size * slope.sign() / 3).exp()
        found = dict(zip(self.blocks, weights.tolist(), strict=True))
        return Mix({block: found[block] for block in mix.weights}, float(penalty))

    def prune(self, mix: Mix) -> Mix:
        """Without faint blocks, and without each branch that adds nothing, from the costliest down."""
        top = max(mix.weights.values())
        mix = mix.only(
            [block for block, weight in mix.weights.items() if weight >= LEAST_WEIGHT * top]
        )
        error = self.error(mix)
        for branch in reversed(dict.fromkeys(block.branch for block in mix.weights)):
            if others := [block for block in mix.weights if block.branch != branch]:
                rest = mix.only(others)
                if (without := self.error(rest)) < error + LEAST_GAIN:
                    mix, error = rest, without
        return mix


def choose_mix(kernels: dict[Block, Tensor], labels: Labels, rows: np.ndarray, trim: Trim) -> Mix:
    """The mix that the labels of these rows speak for; an even one where they cannot tell."""
    search, mix = _Search(kernels, labels, rows), Mix(dict.fromkeys(kernels, 1 / len(kernels)))
    if not search.guessing > 0:
        return trim(mix)
    mix = search.descend(mix, STEPS)
    if len((trimmed := trim(mix)).weights) < len(mix.weights):
        mix = search.descend(trimmed, STEPS // 2)
    return search.prune(mix)
