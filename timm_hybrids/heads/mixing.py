"""How much each view counts, by the head's error on images that it did not learn from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..features.table import FeatureColumns
from ..features.views import View, by_branch
from .ridge import USUAL_PENALTY, left_out_errors, standardisation
from .targets import Targets

STEPS = 8
STEP_SIZE = 0.4
# With fewer scored images than this the steps are shorter, so that luck moves the weights less.
ENOUGH_IMAGES = 40
# A branch must lower the error by this share of what guessing gives.
LEAST_GAIN = 0.002
# A view must have this share of the largest weight.
LEAST_WEIGHT = 0.02


@dataclass(frozen=True)
class Mix:
    """Some views, with weights that add up to 1, and the ridge penalty that goes with them."""

    weights: dict[View, float]
    penalty: float = USUAL_PENALTY

    def only(self, views: Collection[View]) -> Self:
        kept = {view: weight for view, weight in self.weights.items() if view in views}
        total = sum(kept.values())
        return replace(self, weights={view: weight / total for view, weight in kept.items()})


# Takes views away until the model is small enough.
Trim = Callable[[Mix], Mix]
# For each view, the inner products of the images' standardised features.
Kernels = dict[View, Tensor]


def kernels_of(columns: FeatureColumns) -> Kernels:
    """Of the views that vary at all; or of the first, if none does."""
    kernels = {}
    for view, values in columns.items():
        mean, scale = standardisation(values)
        if scale.any():
            standard = (values - mean) * scale
            kernels[view] = standard @ standard.T
    first, values = next(iter(columns.items()))
    return kernels or {first: torch.zeros(len(values), len(values))}


class _LeftOutError:
    """The squared error of a mix on left-out groups, as a share of the error of guessing."""

    def __init__(self, kernels: Kernels, targets: Targets, positions: np.ndarray) -> None:
        self.views = list(kernels)
        self.kernels = torch.stack([one[positions][:, positions] for one in kernels.values()])
        targets = targets.part(positions)
        self.matrix = targets.matrix()
        self.weights = targets.weights()
        self.groups = targets.groups
        scored = targets.can_be_scored()
        self.scored_images = int(scored.sum())
        self.error_weights = self.weights * torch.from_numpy(scored)
        self.of_guessing = self.error_weights @ self.matrix.square().sum(1)

    def vector(self, mix: Mix) -> Tensor:
        return torch.tensor([mix.weights.get(view, 0.0) for view in self.views])

    def at(self, view_weights: Tensor, penalty: float | Tensor) -> Tensor:
        kernel = torch.tensordot(view_weights, self.kernels, 1)
        errors = left_out_errors(kernel, self.matrix, self.weights, self.groups, penalty)
        return self.error_weights @ errors.square().sum(1) / self.of_guessing

    def of(self, mix: Mix) -> float:
        return float(self.at(self.vector(mix), mix.penalty))


def _descend(error: _LeftOutError, mix: Mix, steps: int) -> Mix:
    """Exponentiated gradient descent. Stopping early keeps the weights near even."""
    weights = error.vector(mix)
    penalty = torch.tensor(mix.penalty)
    step_size = STEP_SIZE * min(1, error.scored_images / ENOUGH_IMAGES) ** 0.5
    for _ in range(steps):
        variables = (weights.clone().requires_grad_(), penalty.clone().requires_grad_())
        slopes, penalty_slope = torch.autograd.grad(error.at(*variables), variables)
        used = weights > 0
        slopes = (slopes - weights @ slopes)[used]
        slopes = slopes / (slopes.square().mean().sqrt() + 1e-9)
        weights[used] *= (-step_size * slopes).exp()
        weights = weights / weights.sum()
        penalty = penalty * (-step_size * penalty_slope.sign() / 3).exp()
    by_view = dict(zip(error.views, weights.tolist(), strict=True))
    return Mix({view: by_view[view] for view in mix.weights}, float(penalty))


def _prune(error: _LeftOutError, mix: Mix) -> Mix:
    """Without faint views, and without each branch that adds nothing, from the costliest down."""
    least = LEAST_WEIGHT * max(mix.weights.values())
    mix = mix.only([view for view, weight in mix.weights.items() if weight >= least])
    lowest = error.of(mix)
    for branch in reversed(by_branch(mix.weights)):
        others = [view for view in mix.weights if view.branch != branch]
        if not others:
            break
        smaller = mix.only(others)
        without = error.of(smaller)
        if without < lowest + LEAST_GAIN:
            mix = smaller
            lowest = without
    return mix


def choose_mix(kernels: Kernels, targets: Targets, positions: np.ndarray, trim: Trim) -> Mix:
    """The mix that the labels at these positions speak for; an even one where they cannot tell."""
    error = _LeftOutError(kernels, targets, positions)
    mix = Mix(dict.fromkeys(kernels, 1 / len(kernels)))
    if not error.of_guessing > 0:
        return trim(mix)
    mix = _descend(error, mix, STEPS)
    trimmed = trim(mix)
    if len(trimmed.weights) < len(mix.weights):
        mix = _descend(error, trimmed, STEPS // 2)
    return _prune(error, mix)
