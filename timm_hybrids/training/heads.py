"""The one head search: features once, a mix of blocks, scores out of fold, and a head on every label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..features.extraction import Features, extract
from ..features.views import Block, assemble
from .budget import Budget
from .mixing import Mix, choose_mix, kernels_of
from .outputs import Outputs
from .ridge import USUAL_SCALE, Labels, Ridge, standardisation

MOST_SEARCHED = 600


@dataclass(frozen=True)
class Head:
    """A linear layer on the blocks' features, each block times its gain."""

    gains: dict[Block, float]
    weight: Tensor
    bias: Tensor

    def model(self, input_size: Sequence[int], **args: Any) -> Any:
        model = assemble(list(self.gains), input_size, num_classes=len(self.bias), **args)
        model.gains.copy_(torch.tensor(list(self.gains.values())))
        model.head.load_state_dict({"weight": self.weight, "bias": self.bias})
        return model

    def logits(self, features: Features) -> Tensor:
        return (
            torch.cat([features[block] * gain for block, gain in self.gains.items()], 1)
            @ self.weight.T
            + self.bias
        )


class Solver:
    """Heads on one mix."""

    def __init__(self, features: Features, labels: Labels, mix: Mix) -> None:
        means, scales = zip(
            *(standardisation(features[block]) for block in mix.weights), strict=True
        )
        scales = tuple(
            scale * weight**0.5 for scale, weight in zip(scales, mix.weights.values(), strict=True)
        )
        self.gains = {
            block: float(scale.mean()) or 1.0
            for block, scale in zip(mix.weights, scales, strict=True)
        }
        self.mean, self.scale = torch.cat(means), torch.cat(scales)
        self.relative = torch.cat(
            [scale / gain for scale, gain in zip(scales, self.gains.values(), strict=True)]
        )
        joined = torch.cat([features[block] for block in mix.weights], 1)
        self.ridge = Ridge(joined.sub_(self.mean).mul_(self.scale), labels, mix.penalty)

    def _head(self, weight: Tensor, bias: Tensor) -> Head:
        bias = bias - weight @ (self.mean * self.scale)
        return Head(self.gains, USUAL_SCALE * weight * self.relative, USUAL_SCALE * bias)

    def head(self) -> Head:
        return self._head(*self.ridge.solve())

    def hold_out(self, rows: np.ndarray) -> tuple[Head, Tensor]:
        """The head that did not learn from the marked rows, and its logits for them."""
        layer = self.ridge.solve(rows)
        return self._head(*layer), USUAL_SCALE * self.ridge.scores(layer, np.flatnonzero(rows))


def searched_rows(targets: np.ndarray, seed: int, most: int = MOST_SEARCHED) -> np.ndarray:
    """A sample to search on: every class's first image, then every class's second, and so on."""
    if len(targets) <= most:
        return np.arange(len(targets))
    random = np.random.RandomState(seed)
    order = random.permutation(len(targets))
    counts = np.bincount(targets)
    classes = np.lexsort((random.permutation(len(counts)), counts < 2))[: most // 4]
    order = order[np.isin(targets[order], classes)]
    order = order[targets[order].argsort(kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return np.sort(order[turn.argsort(kind="stable")[:most]])


class HeadSearch:
    """Chooses among blocks on a sample, and holds every image's features for those that it kept."""

    def __init__(
        self,
        blocks: Sequence[Block],
        images: Tensor,
        labels: Labels,
        seed: int,
        device: torch.device,
        max_parameters: int | None = None,
    ) -> None:
        self.labels, sample = labels, searched_rows(labels.targets.numpy(), seed)
        self.features = extract(blocks, images[sample], device)
        widths = {block: values.shape[1] for block, values in self.features.items()}
        self.budget = Budget(widths, len(images), labels.classes, max_parameters)
        self.kernels = kernels_of(
            {block: self.features[block] for block in self.budget.affordable()}
        )
        self.mix = choose_mix(
            self.kernels, labels.part(sample), np.arange(len(sample)), self.budget.trim
        )
        self.nested = len(sample) == len(images)
        if not self.nested:
            self.features = extract(list(self.mix.weights), images, device)
        self.solver = Solver(self.features, labels, self.mix)

    def hold_out(self, rows: np.ndarray) -> tuple[Head, Tensor]:
        """As `Solver.hold_out`. On few images the mix is chosen without these rows too, or it would flatter them."""
        if not self.nested:
            return self.solver.hold_out(rows)
        mix = choose_mix(self.kernels, self.labels, np.flatnonzero(~rows), self.budget.trim)
        return Solver(self.features, self.labels, mix).hold_out(rows)


def cross_validate(
    solver: Solver | HeadSearch, targets: Tensor, folds: np.ndarray
) -> tuple[list[Head], Outputs]:
    """Each fold's head, and their outputs fold after fold. `folds` may be longer, by rows that are not scored."""
    heads, parts = [], []
    for fold in range(folds.max() + 1):
        head, logits = solver.hold_out(folds == fold)
        own = targets[folds[: len(targets)] == fold]
        heads.append(head)
        parts.append(Outputs.of(logits[: len(own)], own))
    return heads, Outputs.join(parts)
