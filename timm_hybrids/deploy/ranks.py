"""The novelty score's uses of `topk`, as a search. LiteRT's converter and Micro have no top-k."""

import torch
from torch import Tensor, fx

from .graph import arguments, aten, calls_of, respell, tidy

_PARTS = 8
_ROUNDS = 7


def _ranked(values: Tensor, rank: int) -> Tensor:
    """Each row's `rank`th largest, from 1, as N×1. It is within 2⁻²¹ of the row's range."""
    lower_bound = -(-values).amax(1, keepdim=True)
    step = values.amax(1, keepdim=True) - lower_bound
    for _ in range(_ROUNDS):
        step = step * (1 / _PARTS)
        marks = lower_bound + step * torch.arange(1.0, _PARTS)
        counts = (values[:, None] >= marks[..., None]).float().sum(2)
        marks_passed = (counts >= rank).float().sum(1, keepdim=True)
        lower_bound = lower_bound + step * marks_passed
    return lower_bound


def _mean_of_largest(values: Tensor, count: int) -> Tensor:
    least = _ranked(values, count)
    return least + (values - least).relu().sum(1, keepdim=True) * (1 / count)


def _negated(values: Tensor, rank: int) -> Tensor:
    return -_ranked(values, rank)[:, 0]


def _rewrite_reader(reader: fx.Node, values: fx.Node, count: int) -> None:
    if reader.target is aten.mean.dim and arguments(reader)[1:3] == [[1], True]:
        respell(reader, _mean_of_largest, values, count)
    elif reader.target is aten.neg.default:
        for column in list(reader.users):
            if column.target is aten.select.int and column.args[1] == 1:
                rank = arguments(column)[2] % count + 1
                respell(column, _negated, values, rank)


def without_topk(model: fx.GraphModule) -> None:
    """Rewrite `x.topk(k).values.mean(1, keepdim=True)` and `(-x.topk(k).values)[:, i]`."""
    for topk in calls_of(model, aten.topk.default):
        values, count, axis, largest = arguments(topk)[:4]
        if axis != -1 or not largest:
            continue
        top_values = [part for part in topk.users if part.args[1] == 0]
        for reader in [reader for part in top_values for reader in part.users]:
            _rewrite_reader(reader, values, count)
    tidy(model)
