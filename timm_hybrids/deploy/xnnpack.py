"""Operators that ExecuTorch and LiteRT would not hand to XNNPACK, written in those that it does.

Each one left over cuts the graph in two and runs in a slow portable kernel. All shapes here are fixed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..models.folding import absorb
from .graph import arguments, aten, module_at, nodes_of, only_reader
from .relayout import linear_of, plain_operators


class _LayerNorm(nn.Module):
    def __init__(self, norm: nn.LayerNorm, centred: bool, affine: bool) -> None:
        super().__init__()
        self.norm, self.centred, self.affine = norm, centred, affine
        # A product with a column of 1/C is several times faster than XNNPACK's mean, on rows this short.
        self.centre, self.spread = (
            linear_of(torch.ones(1, norm.weight.numel()) / norm.weight.numel()) for _ in range(2)
        )
        self.spread.bias = nn.Parameter(torch.tensor([norm.eps]), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x if self.norm.weight.ndim == 1 else x.flatten(-self.norm.weight.ndim)
        rows = rows if self.centred else rows - self.centre(rows)
        rows = rows * self.spread(rows * rows).rsqrt()
        rows = rows if self.norm.weight.ndim == 1 else rows.reshape(x.shape)
        return rows * self.norm.weight + self.norm.bias if self.affine else rows


@torch.no_grad()
def _centre_ahead(model: fx.GraphModule, node: fx.Node) -> bool:
    """If this norm alone reads a convolution's channels, take their mean out of its weights. Returns whether."""
    source = node.all_input_nodes[0]
    if (
        source.target is not aten.permute.default
        or source.args[1] != [0, 2, 3, 1]
        or only_reader(source) is not node
    ):
        return False
    conv = module_at(model, maker := source.all_input_nodes[0])
    if done := isinstance(conv, nn.Conv2d) and conv.groups == 1 and only_reader(maker) is source:
        for parameter in conv.parameters():
            parameter.sub_(parameter.mean(0))
    return done


def _permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Going through three dimensions ends the delegate's own layout, which it would convert back and forth."""
    if list(order) == [0, 2, 3, 1]:
        return x.flatten(2).transpose(1, 2).reshape(len(x), *x.shape[2:], -1)
    return x.permute(*order)


def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    dim %= x.ndim
    first, last, _ = slice(start, end).indices(x.shape[dim])
    if last - first < x.shape[dim]:
        x = x.narrow(dim, first, last - first)
    if step == 1:
        return x
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    if missing := -x.shape[dim] % step:
        x = F.pad(x, (0, 0) * len(after) + (0, missing))
    return x.reshape(-1, step, after.numel())[:, :1].reshape(*before, -1, *after)


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    dim %= x.ndim
    return x.narrow(dim, index % x.shape[dim], 1).reshape(*x.shape[:dim], *x.shape[dim + 1 :])


def _unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.reshape(*x.shape[:dim], 1, *x.shape[dim:])


def _expand(x: Tensor, size: Sequence[int], _: bool) -> Tensor:
    wide = x.expand(*size)
    return x.reshape(wide.shape) if wide.numel() == x.numel() else wide


def _mean(x: Tensor, dims: Sequence[int] | None, keepdim: bool, dtype: Any) -> Tensor:
    axes = sorted(dim % x.ndim for dim in dims or range(x.ndim))
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [
        side if axis in kept else 1 for axis, side in enumerate(x.shape) if keepdim or axis in kept
    ]
    if x.ndim != 4 or axes != [2, 3]:  # Only the mean of a map's cells is delegated.
        x = x.permute(*kept, *axes).reshape(math.prod(shape), 1, 1, -1)
    return x.mean((2, 3), keepdim=True).reshape(shape)


def _normalized(x: Tensor, eps: float) -> Tensor:
    if x.shape[:-1] == (1,):  # In int8, a product adds its squares up before it rounds them.
        squares = torch.bmm(x.reshape(1, 1, -1), x.reshape(1, -1, 1)).reshape(1, 1)
    else:
        squares = _mean(x * x, [1], True, None) * x.shape[1]
    return x * (squares + eps * eps).rsqrt()


def _as_normalize(node: Any) -> tuple[Any, ...] | None:
    """The arguments of `_normalized`, if this division is the end of an `F.normalize`."""
    x, floor = node.args
    if getattr(floor, "target", None) is not aten.clamp_min.default:
        return None
    length, eps = floor.args
    whole = length.target is aten.linalg_vector_norm.default and arguments(length)[:4] == [
        x,
        2,
        [1],
        True,
    ]
    return (x, eps) if whole else None


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.unsqueeze.default: _unsqueeze,
    aten.expand.default: _expand,
    aten.mean.dim: _mean,
    aten.rsub.Scalar: lambda x, number, alpha: x * -alpha + number,
}


def delegable(model: fx.GraphModule, *, own_layout: bool = True) -> None:
    """Rewrite a captured model in place. ExecuTorch's delegate has a layout of its own, and LiteRT's has not."""
    spellings = _SPELLINGS | ({aten.permute.default: _permute} if own_layout else {})
    for node, norm in nodes_of(model, nn.LayerNorm):
        after = module_at(model, only_reader(node))
        if folds := isinstance(after, nn.Linear) and norm.weight.ndim == 1:
            absorb(after, norm.weight, norm.bias)
        centred = norm.weight.ndim == 1 and _centre_ahead(model, node)
        model.set_submodule(str(node.target), _LayerNorm(norm, centred, affine=not folds))
    plain_operators(model)
    for node in list(model.graph.nodes):
        if node.target in spellings:
            node.args, node.kwargs, node.target = tuple(arguments(node)), {}, spellings[node.target]
        elif node.target is aten.div.Tensor and (given := _as_normalize(node)):
            node.args, node.target = given, _normalized
    model.graph.eliminate_dead_code()
    model.recompile()
