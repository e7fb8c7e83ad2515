"""The novelty score's uses of `topk`, as a search in plain operators. LiteRT's converter and Micro have no top-k."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from .graph import arguments, aten

_PARTS, _ROUNDS = 8, 7


def _ranked(values: Tensor, rank: int) -> Tensor:
    """Each row's `rank`th largest, from 1, as N×1. It is within 2⁻²¹ of the row's range."""
    found = -(-values).amax(1, keepdim=True)
    step = values.amax(1, keepdim=True) - found
    for _ in range(_ROUNDS):
        step = step * (1 / _PARTS)
        marks = found + step * torch.arange(1.0, _PARTS)
        counts = (values[:, None] >= marks[..., None]).float().sum(2)
        found = found + step * (counts >= rank).float().sum(1, keepdim=True)
    return found


def _mean_of_largest(values: Tensor, count: int) -> Tensor:
    least = _ranked(values, count)
    return least + (values - least).relu().sum(1, keepdim=True) * (1 / count)


def _negated(values: Tensor, rank: int) -> Tensor:
    return -_ranked(values, rank)[:, 0]


def without_topk(model: fx.GraphModule) -> None:
    """Rewrite `x.topk(k).values.mean(1, keepdim=True)` and `(-x.topk(k).values)[:, i]` in a captured model."""

    def replace(
        node: fx.Node, function: Callable[[Tensor, int], Tensor], *given: fx.Node | int
    ) -> None:
        node.target, node.args, node.kwargs = function, given, {}

    for topk in list(model.graph.nodes):
        if topk.target is not aten.topk.default or arguments(topk)[2:4] != [-1, True]:
            continue
        values, count = arguments(topk)[:2]
        for reader in [reader for part in topk.users if part.args[1] == 0 for reader in part.users]:
            if reader.target is aten.mean.dim and arguments(reader)[1:3] == [[1], True]:
                replace(reader, _mean_of_largest, values, count)
            elif reader.target is aten.neg.default:
                for cell in [
                    cell
                    for cell in reader.users
                    if cell.target is aten.select.int and cell.args[1] == 1
                ]:
                    replace(cell, _negated, values, arguments(cell)[2] % count + 1)
    model.graph.eliminate_dead_code()
    model.recompile()
