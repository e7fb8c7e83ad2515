"""Rounds weights to int8 so that the errors cancel on real inputs (GPTQ, arXiv 2210.17323).

What error is left in the mean moves into the bias.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .graph import WeightLayer, groups_of, nodes_of, run_watched, weight_and_bias

_COLUMNS_PER_BLOCK = 128
_ROWS_PER_BATCH = 512
_DAMPING = 0.01
_WIDEST = 4608  # A covariance takes memory by the square of its width, and time by the cube.


@dataclass(frozen=True)
class RoundedWeights:
    """Whole numbers in the weights' shape, each output channel's step, and the bias for them."""

    integers: Tensor
    steps: Tensor
    bias: Tensor

    def as_floats(self) -> Tensor:
        return (self.integers.flatten(1) * self.steps[:, None]).view_as(self.integers)


def _windows(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """A view of what the kernel covers at each place, as N×H×W×C×rows×columns."""
    pad_rows, pad_columns = map(int, conv.padding)
    x = F.pad(x, (pad_columns, pad_columns, pad_rows, pad_rows))
    for axis in range(2):
        reach = (conv.kernel_size[axis] - 1) * conv.dilation[axis] + 1
        x = x.unfold(2 + axis, reach, conv.stride[axis])
    x = x[..., :: conv.dilation[0], :: conv.dilation[1]]
    return x.permute(0, 2, 3, 1, 4, 5)


class InputMoments:
    """The mean and covariance of the vectors that a layer's weight matrix multiplies."""

    def __init__(self, layer: WeightLayer) -> None:
        self.layer = layer
        self.groups = groups_of(layer)
        width = layer.weight[0].numel()
        self.count = 0
        self.total = torch.zeros(width * self.groups)
        self.products = torch.zeros(width, width) if self.groups == 1 and width <= _WIDEST else None

    def add(self, x: Tensor) -> None:
        if isinstance(self.layer, nn.Conv2d):
            x = _windows(self.layer, x)
            places = x.shape[:3]
        else:
            places = x.shape[:-1]
        generator = torch.Generator().manual_seed(self.count)
        chosen = torch.randperm(places.numel(), generator=generator)[:_ROWS_PER_BATCH]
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
        mean = self.total / self.count
        second_moments = self.products / self.count
        covariance = second_moments - mean.outer(mean)
        # A sample leaves some directions unseen.
        covariance.diagonal().add_(_DAMPING * second_moments.diag().mean() + 1e-12)
        return covariance


def _round_compensating(weights: Tensor, peak: int, covariance: Tensor) -> Tensor:
    """Round column by column, and let the later columns make up for each error."""
    # With covariance = U Uᵀ, a column's target moves by the earlier errors, weighted by U.
    upper = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)
    upper = upper / upper.diag()
    columns = weights.T.contiguous()
    errors = torch.zeros_like(columns)
    # The largest weight stays, since a quantiser takes the step from it.
    may_move = columns.abs() < peak - 0.01
    for start in range(0, len(columns), _COLUMNS_PER_BLOCK):
        block = slice(start, start + _COLUMNS_PER_BLOCK)
        targets = columns[block] + upper[:start, block].T @ errors[:start]
        for index, target in enumerate(targets, start):
            moved = torch.addmv(target, errors[start:index].T, upper[start:index, index])
            rounded = moved.round_().clamp_(-peak, peak)
            errors[index] = (columns[index] - rounded) * may_move[index]
    return (columns - errors).round().T


@torch.no_grad()
def round_weights(
    layer: WeightLayer, peak: int, moments: InputMoments, input_step: float
) -> RoundedWeights:
    """The weights within ±peak. Those of grouped and very wide layers go to the nearest step."""
    weight, bias = weight_and_bias(layer)
    matrix = weight.flatten(1)
    # The bias is counted in steps of the product, and must fit in 32 bits beside a row of zeros.
    least_steps = (bias.abs() / input_step / 2**29).clamp(min=1e-7)
    steps = torch.maximum(matrix.abs().amax(1) / peak, least_steps)
    in_steps = matrix / steps[:, None]
    covariance = moments.covariance()
    if covariance is None:
        integers = in_steps.round()
    else:
        integers = _round_compensating(in_steps, peak, covariance)
    lost = matrix - integers * steps[:, None]
    return RoundedWeights(
        integers=integers.to(torch.int8).reshape(weight.shape).contiguous(),
        steps=steps,
        bias=bias + (lost * moments.mean()).sum(1),
    )


@torch.no_grad()
def round_ahead(model: fx.GraphModule, images: Tensor) -> None:
    """Put the weights on the grid that a runtime's own quantiser will choose."""
    moments = {layer: InputMoments(layer) for _, layer in nodes_of(model, WeightLayer)}
    run_watched(model, images, moments, lambda layer, x, _: moments[layer].add(x))
    for layer in moments:
        rounded = round_weights(layer, 127, moments[layer], torch.inf)
        layer.weight.copy_(rounded.as_floats())
        layer.bias.copy_(rounded.bias)
