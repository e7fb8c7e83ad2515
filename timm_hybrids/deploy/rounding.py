"""Rounds weights onto the int8 grid so that the errors cancel on real inputs (GPTQ, arXiv 2210.17323).

What error is left in the mean moves into the bias.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .graph import nodes_of, run_watched

_BLOCK, _ROWS_PER_BATCH, _DAMPING = 128, 512, 0.01
_WIDEST = 4608  # A covariance takes memory by the square of its width, and time by the cube.


class Inputs:
    """The mean and covariance of the vectors that a layer's weight matrix multiplies."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.groups = layer, getattr(layer, "groups", 1)
        width = layer.weight[0].numel()
        self.count, self.total = 0, torch.zeros(width * self.groups)
        self.products = torch.zeros(width, width) if self.groups == 1 and width <= _WIDEST else None

    def add(self, x: Tensor) -> None:
        layer, draw = self.layer, torch.Generator().manual_seed(self.count)
        if isinstance(layer, nn.Conv2d):
            (rows, columns), (down, across) = layer.kernel_size, layer.dilation
            x = F.pad(x, [int(side) for side in layer.padding[::-1] for _ in range(2)])
            x = x.unfold(2, (rows - 1) * down + 1, layer.stride[0])
            x = x.unfold(3, (columns - 1) * across + 1, layer.stride[1])
            x = x[..., ::down, ::across].permute(0, 2, 3, 1, 4, 5)
        places = x.shape[:3] if isinstance(layer, nn.Conv2d) else x.shape[:-1]
        chosen = torch.randperm(places.numel(), generator=draw)[:_ROWS_PER_BATCH]
        sample = x[torch.unravel_index(chosen, places)].flatten(1)
        self.count += len(sample)
        self.total += sample.sum(0)
        if self.products is not None:
            self.products.addmm_(sample.T, sample)

    def mean(self) -> Tensor:
        """A row for each output channel."""
        by_group = (self.total / self.count).view(self.groups, -1)
        return by_group.repeat_interleave(len(self.layer.weight) // self.groups, 0)

    def covariance(self) -> Tensor | None:
        if self.products is None:
            return None
        mean, moments = self.total / self.count, self.products / self.count
        covariance = moments - mean.outer(mean)
        covariance.diagonal().add_(
            _DAMPING * moments.diag().mean() + 1e-12
        )  # A sample leaves directions unseen.
        return covariance


def _round(levels: Tensor, peak: int, covariance: Tensor) -> Tensor:
    """Round column by column, and let the later columns make up for each error."""
    # With covariance = U Uᵀ, each column's target moves by the earlier columns' errors, weighted by U.
    upper = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
    upper = upper / upper.diag()
    exact, errors = levels.T.contiguous(), torch.zeros(levels.shape[::-1])
    free = (
        exact.abs() < peak - 0.01
    )  # The largest weight stays, since a quantiser takes the step from it.
    for start in range(0, len(exact), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = exact[block] + upper[:start, block].T @ errors[:start]
        for index, target in enumerate(targets, start):
            moved = torch.addmv(target, errors[start:index].T, upper[start:index, index])
            errors[index] = (exact[index] - moved.round_().clamp_(-peak, peak)) * free[index]
    return (exact - errors).round().T


@torch.no_grad()
def round_weights(
    layer: Any, peak: int, inputs: Inputs, input_step: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights as whole numbers within ±peak, each output channel's step, and the bias that goes with them.

    Grouped and very wide layers go to the nearest step.
    """
    weight = layer.weight.flatten(1)
    # The bias is counted in steps of the product, and must fit in 32 bits even beside a row of zeros.
    step = torch.maximum(weight.abs().amax(1) / peak, layer.bias.abs() / input_step / 2**29).clamp(
        min=1e-7
    )
    levels, covariance = weight / step[:, None], inputs.covariance()
    levels = levels.round() if covariance is None else _round(levels, peak, covariance)
    bias = layer.bias + ((weight - levels * step[:, None]) * inputs.mean()).sum(1)
    return levels.to(torch.int8).reshape(layer.weight.shape).contiguous(), step, bias


@torch.no_grad()
def round_ahead(model: fx.GraphModule, images: Tensor) -> None:
    """Put the weights on the grid that a runtime's own quantiser will choose, which then has nothing to round."""
    inputs = {layer: Inputs(layer) for _, layer in nodes_of(model, nn.Conv2d | nn.Linear)}
    run_watched(model, images, inputs, lambda layer, x, _: inputs[layer].add(x))
    for layer, seen in inputs.items():
        levels, steps, bias = round_weights(layer, 127, seen, torch.inf)
        layer.weight.copy_((levels.flatten(1) * steps[:, None]).view_as(levels))
        layer.bias.copy_(bias)
