"""Rounds weights onto the int8 grid so that the errors cancel on real inputs (GPTQ, arXiv 2210.17323).

Rounding each weight to its nearest step is the largest source of int8 error in a ResNet.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .sensitivity import watching

# Weights stay within ±64: x86 CPUs without VNNI add pairs of products in 16 bits, which ±127 would overflow.
PEAK = 64
_BLOCK, _ROWS_PER_BATCH = 128, 1024


def _input_rows(layer: Any, x: Tensor) -> Tensor:
    """A sample of the vectors that the layer's weight matrix multiplies."""
    if isinstance(layer, nn.Conv2d):
        x = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]
    rows = x.reshape(-1, x.shape[-1])
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_ROWS_PER_BATCH]]


def _round(weight: Tensor, step: Tensor, moments: Tensor) -> Tensor:
    """Round column by column, and let the later columns make up for each error."""
    columns, peak_at = weight.T.clone(memory_format=torch.contiguous_format), weight.abs().argmax(1)
    moments = moments + (0.01 * moments.diag().mean() + 1e-12) * torch.eye(len(moments))
    # The upper Cholesky factor of the inverse, from one factorisation.
    spread = torch.linalg.solve_triangular(
        torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1), torch.eye(len(moments)), upper=True
    )
    for start in range(0, len(spread), _BLOCK):
        end, errors = min(start + _BLOCK, len(spread)), []
        for index in range(start, end):
            rounded = (columns[index] / step).round().clamp(-PEAK, PEAK) * step
            # Each row keeps its peak, from which the quantiser finds the same step again.
            rounded = torch.where(peak_at == index, weight[:, index], rounded)
            errors.append((columns[index] - rounded) / spread[index, index])
            columns[index:end] -= spread[index, index:end].outer(errors[-1])
            columns[index] = rounded
        columns[end:] -= spread[start:end, end:].T @ torch.stack(errors)
    return columns.T


@torch.no_grad()
def round_weights(model: nn.Module, layers: Sequence[Any], images: Tensor | None) -> None:
    """Round these layers in place. Depthwise ones, and all of them without images, go to the nearest step."""
    moments: dict[nn.Module, Tensor] = {}

    def gather(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = _input_rows(layer, inputs[0])
        moments[layer] = moments.get(layer, 0) + rows.T @ rows

    with watching([layer for layer in layers if getattr(layer, "groups", 1) == 1], gather, before=True):
        for batch in () if images is None else images.split(16):
            model(batch)
    for layer in layers:
        weight = layer.weight.flatten(1)
        step = weight.abs().amax(1).clamp(min=1e-20) / PEAK
        rounded = _round(weight, step, moments[layer]) if layer in moments else (weight.T / step).round().mul(step).T
        layer.weight.copy_(rounded.reshape(layer.weight.shape))
