"""Heads on one mix of views: on every label, or with some held out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..features.table import FeatureColumns
from ..features.views import View, assemble
from ..models.branched import BranchedClassifier
from .mixing import Mix
from .ridge import Linear, Ridge, standardisation
from .targets import Targets


@dataclass(frozen=True)
class Head:
    """A linear layer on the views' features, each view times its gain.

    `centre` is the layer's mean input.
    """

    gains: dict[View, float]
    layer: Linear
    centre: Tensor

    @property
    def views(self) -> list[View]:
        return list(self.gains)

    def model(self, input_size: Sequence[int], **args: bool) -> BranchedClassifier:
        """`args` are for the model's constructor."""
        outputs = len(self.layer.bias)
        model = assemble(self.views, input_size, num_classes=outputs, centred=True, **args)
        model.centre.copy_(self.centre)
        model.gains.copy_(torch.tensor(list(self.gains.values())))
        model.head.load_state_dict(self.layer._asdict())
        return model

    def __call__(self, columns: FeatureColumns) -> Tensor:
        return self.layer(torch.cat([columns[view] * gain for view, gain in self.gains.items()], 1))


class Fold(NamedTuple):
    """A head that did not learn from some images, and its outputs for them."""

    head: Head
    outputs: Tensor


class GivesHeads(Protocol):
    def head(self) -> Head:
        """The head on every label."""

    def hold_out(self, marked: np.ndarray) -> Fold:
        """The head that did not learn from the marked images."""


class Solver:
    def __init__(self, columns: FeatureColumns, targets: Targets, mix: Mix) -> None:
        self.gains = {}
        means = []
        means_after_gain = []
        scales = []
        # A view's gain takes the bulk of its scale, so that the layer's weights are of one size.
        scales_after_gain = []
        for view, weight in mix.weights.items():
            mean, scale = standardisation(columns[view])
            scale = scale * weight**0.5
            self.gains[view] = float(scale.mean()) or 1.0
            means.append(mean)
            means_after_gain.append(mean * self.gains[view])
            scales.append(scale)
            scales_after_gain.append(scale / self.gains[view])
        self.mean = torch.cat(means)
        self.centre = torch.cat(means_after_gain)
        self.scale = torch.cat(scales)
        self.scale_after_gain = torch.cat(scales_after_gain)
        self.output_scaling = targets.output_scaling()
        joined = torch.cat([columns[view] for view in mix.weights], 1)
        standardised = joined.sub_(self.mean).mul_(self.scale)
        self.ridge = Ridge(standardised, targets.matrix(), targets.weights(), mix.penalty)

    def _solve(self, left_out: np.ndarray | None) -> Linear:
        """From standardised features to the model's outputs."""
        weight, bias = self.ridge.solve(left_out)
        scale, offset = self.output_scaling
        return Linear(weight * scale[:, None], bias * scale + offset)

    def _head(self, layer: Linear) -> Head:
        bias = layer.bias - layer.weight @ (self.mean * self.scale)
        return Head(self.gains, Linear(layer.weight * self.scale_after_gain, bias), self.centre)

    def head(self) -> Head:
        return self._head(self._solve(None))

    def hold_out(self, marked: np.ndarray) -> Fold:
        layer = self._solve(marked)
        return Fold(self._head(layer), layer(self.ridge.standardised(np.flatnonzero(marked))))


def cross_validate(heads: GivesHeads, folds: np.ndarray) -> Iterator[Fold]:
    """`folds` has the fold that holds each image out, or -1."""
    for fold in range(folds.max() + 1):
        yield heads.hold_out(folds == fold)
