"""How much each view counts, by the head's error on images that it did not learn from."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..features.table import FeatureColumns
from ..features.views import Pretrained, View, by_branch
from ..models.macs import count_parameters
from .ridge import USUAL_PENALTY, left_out_errors, standardisation
from .targets import Targets

STEP_SIZE = 0.4
# With fewer scored images than this the steps are shorter, so that luck moves the weights less.
ENOUGH_IMAGES = 40
# A costly backbone must lower the error by this share of what guessing gives, and by more than a
# standard error.
LEAST_COSTLY_GAIN = 0.01
# In parameters times pixels: about ResNet-18 at 200 pixels.
COSTLY = 5e11
# A view must have this share of the largest weight.
LEAST_WEIGHT = 0.02
_ROUNDING = 1e-6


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


def rivals(views: Iterable[View]) -> list[list[View]]:
    """The views of each backbone, the cheapest first. Those without a backbone go with that one."""
    plain = []
    by_backbone: dict[Pretrained, list[View]] = {}
    for view in views:
        if view.backbone:
            by_backbone.setdefault(view.backbone.pretrained, []).append(view)
        else:
            plain.append(view)
    ordered = sorted(by_backbone.values(), key=_rough_cost) or [[]]
    return [plain + ordered[0], *ordered[1:]]


def _rough_cost(views: list[View]) -> int:
    backbone = views[0].backbone
    assert backbone
    return count_parameters(backbone.pretrained.model) * math.prod(backbone.size)


def even_mix(views: Collection[View]) -> Mix:
    """Each backbone has the same weight, however many views it gives."""
    weights = {view: 1 / len(rival) for rival in rivals(views) for view in rival}
    return Mix({view: weights[view] for view in views}).only(weights)


class Gain(NamedTuple):
    """By how much an error is lower, as a share of the error of guessing."""

    mean: float
    standard_error: float


class LeftOutError:
    """The squared error of a mix on left-out groups, as a share of the error of guessing."""

    def __init__(
        self, kernels: Mapping[Any, Tensor], targets: Targets, positions: np.ndarray
    ) -> None:
        self.views = list(kernels)
        self.kernels = torch.stack(list(kernels.values()))[:, positions[:, None], positions]
        targets = targets.part(positions)
        self.matrix = targets.matrix()
        self.weights = targets.weights()
        self.groups = targets.groups
        self.scored = torch.from_numpy(targets.can_be_scored())
        self.scored_images = int(self.scored.sum())
        self.error_weights = self.weights * self.scored
        self.of_guessing = self.error_weights @ self.matrix.square().sum(1)

    def vector(self, mix: Mix) -> Tensor:
        return torch.tensor([mix.weights.get(view, 0.0) for view in self.views])

    def _residuals_at(self, view_weights: Tensor, penalty: float | Tensor) -> Tensor:
        kernel = torch.tensordot(view_weights, self.kernels, 1)
        return left_out_errors(kernel, self.matrix, self.weights, self.groups, penalty)

    def residuals(self, mix: Mix) -> Tensor:
        return self._residuals_at(self.vector(mix), mix.penalty)

    def at(self, view_weights: Tensor, penalty: float | Tensor) -> Tensor:
        errors = self._residuals_at(view_weights, penalty).square().sum(1)
        return self.error_weights @ errors / self.of_guessing

    def of(self, mix: Mix) -> float:
        return float(self.at(self.vector(mix), mix.penalty))

    def gain(self, mix: Mix, over: Mix) -> Gain:
        differences = (self.residuals(over).square() - self.residuals(mix).square()).sum(1)
        parts = (self.error_weights * differences / self.of_guessing)[self.scored]
        return Gain(float(parts.sum()), float(parts.std(correction=0)) * len(parts) ** 0.5)


def descend(
    error: LeftOutError, weights: Tensor, penalty: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Exponentiated gradient descent. Stopping early keeps the weights near where they began."""
    weights = weights.clone()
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
    return weights, penalty


def _improved(error: LeftOutError, mix: Mix, steps: int) -> Mix:
    weights, penalty = descend(error, error.vector(mix), torch.tensor(mix.penalty), steps)
    by_view = dict(zip(error.views, weights.tolist(), strict=True))
    return Mix({view: by_view[view] for view in mix.weights}, float(penalty))


def _without_costly(error: LeftOutError, mix: Mix) -> Mix:
    """Without each costly backbone whose gain may be luck, from the costliest down."""
    for rival in reversed(rivals(mix.weights)[1:]):
        if _rough_cost(rival) < COSTLY:
            break
        smaller = mix.only([view for view in mix.weights if view not in rival])
        gain = error.gain(mix, over=smaller)
        if gain.mean < max(LEAST_COSTLY_GAIN, gain.standard_error):
            mix = smaller
    return mix


def _prune(error: LeftOutError, mix: Mix) -> Mix:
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
        if without < lowest + _ROUNDING:
            mix = smaller
            lowest = without
    return mix


def choose_mix(kernels: Kernels, targets: Targets, positions: np.ndarray, trim: Trim) -> Mix:
    """The mix that the labels at these positions speak for; an even one where they cannot tell."""
    if len(np.unique(targets.groups[positions])) == 1:
        # As in a fold of two groups, whose head must be like the final one to calibrate it.
        targets = replace(targets, groups=np.arange(len(targets)))
    error = LeftOutError(kernels, targets, positions)
    # By all the labels, since a fold's scores must be on the final head's scale to calibrate it.
    mix = replace(even_mix(kernels), penalty=targets.first_penalty())
    if not error.of_guessing > 0:
        return trim(mix)
    mix = _improved(error, mix, targets.descent_steps)
    trimmed = trim(mix)
    if len(trimmed.weights) < len(mix.weights):
        mix = _improved(error, trimmed, targets.descent_steps // 2)
    return _prune(error, _without_costly(error, mix))
