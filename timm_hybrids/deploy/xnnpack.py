"""Operators that ExecuTorch and LiteRT would not hand to XNNPACK, written in those that they do.

Each one left over cuts the graph in two and runs in a slow kernel. All shapes here are fixed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..models.folding import absorb
from .graph import arguments, aten, calls_of, module_at, nodes_of, only_reader, respell, tidy
from .relayout import linear_of, linear_readers, plain_operators

_CHANNELS_LAST = [0, 2, 3, 1]


class _LayerNorm(nn.Module):
    def __init__(self, norm: nn.LayerNorm, *, centred: bool, affine: bool) -> None:
        super().__init__()
        self.norm = norm
        self.centred = centred
        self.affine = affine
        # On rows this short, a product with a column of 1/C is much faster than XNNPACK's mean.
        width = norm.weight.numel()
        self.mean = linear_of(torch.ones(1, width) / width)
        self.variance = linear_of(torch.ones(1, width) / width)
        self.variance.bias = nn.Parameter(torch.tensor([norm.eps]), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        axes = self.norm.weight.ndim
        rows = x if axes == 1 else x.flatten(-axes)
        if not self.centred:
            rows = rows - self.mean(rows)
        rows = rows * self.variance(rows * rows).rsqrt()
        x = rows if axes == 1 else rows.reshape(x.shape)
        return x * self.norm.weight + self.norm.bias if self.affine else x


def _conv_before(model: fx.GraphModule, norm_call: fx.Node) -> nn.Conv2d | None:
    """The ungrouped convolution whose channels this norm alone reads, if there is one."""
    permute = norm_call.all_input_nodes[0]
    if permute.target is not aten.permute.default or permute.args[1] != _CHANNELS_LAST:
        return None
    conv_call = permute.all_input_nodes[0]
    if only_reader(permute) is not norm_call or only_reader(conv_call) is not permute:
        return None
    conv = module_at(model, conv_call)
    return conv if isinstance(conv, nn.Conv2d) and conv.groups == 1 else None


@torch.no_grad()
def _spell_norms(model: fx.GraphModule) -> None:
    """Centring moves into the layer before a norm, and scale and shift into those after it."""
    for node, norm in nodes_of(model, nn.LayerNorm):
        after = linear_readers(model, node)
        for layer in after:
            absorb(layer, norm.weight, norm.bias)
        before = _conv_before(model, node) if norm.weight.ndim == 1 else None
        if before is not None:
            for parameter in before.parameters():
                parameter.sub_(parameter.mean(0))
        spelt = _LayerNorm(norm, centred=before is not None, affine=not after)
        model.set_submodule(str(node.target), spelt)


def _permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Going through three axes ends the delegate's own layout, which it would convert each time."""
    if list(order) == _CHANNELS_LAST:
        return x.flatten(2).transpose(1, 2).reshape(len(x), *x.shape[2:], -1)
    return x.permute(*order)


def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    dim %= x.ndim
    first, last, _ = slice(start, end).indices(x.shape[dim])
    if last - first < x.shape[dim]:
        x = x.narrow(dim, first, last - first)
    if step == 1:
        return x
    before = x.shape[:dim]
    after = x.shape[dim + 1 :]
    missing = -x.shape[dim] % step
    if missing:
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


def _expand(x: Tensor, size: Sequence[int], _implicit: bool) -> Tensor:
    wide = x.expand(*size)
    return x.reshape(wide.shape) if wide.numel() == x.numel() else wide


def _mean(x: Tensor, dims: Sequence[int] | None, keepdim: bool, _dtype: object = None) -> Tensor:
    averaged = sorted(dim % x.ndim for dim in dims or range(x.ndim))
    kept = [axis for axis in range(x.ndim) if axis not in averaged]
    if keepdim:
        shape = [side if axis in kept else 1 for axis, side in enumerate(x.shape)]
    else:
        shape = [x.shape[axis] for axis in kept]
    if x.ndim != 4 or averaged != [2, 3]:  # Only the mean of a map's cells is delegated.
        x = x.permute(*kept, *averaged).reshape(math.prod(shape), 1, 1, -1)
    return x.mean((2, 3), keepdim=True).reshape(shape)


def _subtract_from(x: Tensor, number: float, alpha: float) -> Tensor:
    return x * -alpha + number


def _normalize(x: Tensor, eps: float) -> Tensor:
    if x.shape[:-1] == (1,):  # In int8, a product adds its squares up before it rounds them.
        squares = torch.bmm(x.reshape(1, 1, -1), x.reshape(1, -1, 1)).reshape(1, 1)
    else:
        squares = _mean(x * x, [1], keepdim=True) * x.shape[1]
    return x * (squares + eps * eps).rsqrt()


def _spell_normalize(division: Any) -> None:
    """If this division is the end of an `F.normalize` over the second axis."""
    x, divisor = division.args
    if getattr(divisor, "target", None) is not aten.clamp_min.default:
        return
    length, eps = divisor.args
    if length.target is not aten.linalg_vector_norm.default:
        return
    if arguments(length)[:4] == [x, 2, [1], True]:
        respell(division, _normalize, x, eps)


_SPELLINGS: dict[object, Callable[..., object]] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.unsqueeze.default: _unsqueeze,
    aten.expand.default: _expand,
    aten.mean.dim: _mean,
    aten.rsub.Scalar: _subtract_from,
}


def delegable(model: fx.GraphModule, *, own_layout: bool = True) -> None:
    """Rewrite a captured model. ExecuTorch's delegate has a layout of its own; LiteRT's has not."""
    _spell_norms(model)
    plain_operators(model)
    spellings = dict(_SPELLINGS)
    if own_layout:
        spellings[aten.permute.default] = _permute
    for node in model.graph.nodes:
        if node.target in spellings:
            respell(node, spellings[node.target], *arguments(node))
    for division in calls_of(model, aten.div.Tensor):
        _spell_normalize(division)
    tidy(model)
