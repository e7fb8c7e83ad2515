"""Exact rewrites that several back ends share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..models.edgevit import PositionEncoded
from ..models.folding import fold_skip
from .graph import arguments, aten, module_at


@torch.no_grad()
def unfold_skips(model: nn.Module) -> None:
    """Take the skip back out of each position encoding, so that it can be int8 while the residual stream is not."""
    for module in model.modules():
        if isinstance(module, PositionEncoded) and module.skip_folded:
            fold_skip(module.pos_embed, -1)
            module.skip_folded = False


def _averaged(model: fx.GraphModule, node: fx.Node, dims: list[int], reader: fx.Node) -> fx.Node:
    """A map's mean over `dims`, for `reader`. It is taken as early as the operators before it allow."""
    sources, inner = node.all_input_nodes, dims
    if node.target is aten.permute.default:
        inner = [arguments(node)[1][dim] % 4 for dim in dims]
    elif node.target is aten.add.Tensor:
        sources = (
            sources if all(one.meta.get("sides") == node.meta["sides"] for one in sources) else []
        )
    else:
        is_linear = isinstance(module_at(model, node), nn.Linear) and 3 not in dims
        is_norm = (
            node.target is aten.batch_norm.default and 1 not in dims and not arguments(node)[5]
        )
        sources = sources[:1] if is_linear or is_norm else []
    if not sources or len(node.users) > 1:
        with model.graph.inserting_before(reader):
            return model.graph.call_function(aten.mean.dim, (node, dims, True))
    for source in sources:
        node.replace_input_with(source, _averaged(model, source, inner, node))
    return node


def pool_early(model: fx.GraphModule) -> None:
    """Average a map before the linear layer that ends it, which then runs on one cell in place of all."""
    for node in list(model.graph.nodes):
        if node.target is aten.adaptive_avg_pool2d.default and node.args[1] == [1, 1]:
            node.replace_all_uses_with(
                mean := _averaged(model, node.all_input_nodes[0], [2, 3], node)
            )
            mean.meta = node.meta
            model.graph.erase_node(node)
    model.recompile()


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, _: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    """Two products and a softmax. The exporters' own spelling adds copies and guards against masked rows."""
    if causal or grouped or (mask is not None and mask.dtype == torch.bool):
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped
        )
    leading = q.shape[:-2]
    q, k, v = (part.reshape(-1, *part.shape[-2:]) for part in (q, k, v))
    scores = torch.bmm(q * (scale or 1 / math.sqrt(q.shape[-1])), k.transpose(1, 2))
    if mask is not None:
        scores = (scores.reshape(*leading, *scores.shape[1:]) + mask).reshape(scores.shape)
    return torch.bmm(scores.softmax(-1), v).reshape(*leading, -1, v.shape[-1])


def linear_of(matrix: Tensor) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.contiguous(), requires_grad=False)
    return layer


class _Separable(nn.Module):
    """Resampling that treats rows and columns apart is a matrix for each: what it does to the identity."""

    def __init__(
        self, resample: Callable[[Tensor, Any], Tensor], given: Sequence[int], size: Sequence[int]
    ):
        super().__init__()
        self.passes = nn.ModuleList()
        for before, after in zip(given[::-1], size[::-1], strict=True):
            matrix = resample(torch.eye(before).view(before, 1, 1, before), (1, after)).flatten(1)
            self.passes.append(linear_of(matrix.T))

    def forward(self, x: Tensor) -> Tensor:
        maps = x.flatten(0, 1)
        for layer in self.passes:
            maps = layer(maps).transpose(1, 2)
        return maps.reshape(*x.shape[:2], *maps.shape[1:])


def _resampler(node: fx.Node) -> nn.Module | None:
    if (
        node.target not in (aten.adaptive_avg_pool2d.default, aten.upsample_bicubic2d.vec)
        or not node.args[1]
    ):
        return None
    given, (_, size, *rest) = node.all_input_nodes[0].meta["sides"][-2:], arguments(node)
    if tuple(size) == given:
        return nn.Identity()
    if node.target is aten.upsample_bicubic2d.vec:
        return _Separable(
            partial(F.interpolate, mode="bicubic", align_corners=rest[0]), given, size
        )
    if given[0] % size[0] or given[1] % size[1]:
        return _Separable(F.adaptive_avg_pool2d, given, size)
    return nn.AvgPool2d((given[0] // size[0], given[1] // size[1]))


def _only_divides(node: fx.Node) -> bool:
    """Whether `x.expand_as(y)` is only used in `y / x`, which broadcasts by itself. `F.normalize` writes that."""
    return all(
        user.target is aten.div.Tensor and user.args == (node.args[1], node) for user in node.users
    )


def plain_operators(model: fx.GraphModule) -> None:
    """Write a captured model's attention, adaptive pooling, bicubic resizing and `F.normalize` for all runtimes."""
    for node in list(model.graph.nodes):
        if resampler := _resampler(node):
            model.add_module(node.name, resampler)
            node.op, node.target, node.args, node.kwargs = (
                "call_module",
                node.name,
                node.args[:1],
                {},
            )
        elif node.target is aten.scaled_dot_product_attention.default:
            node.args, node.kwargs, node.target = tuple(arguments(node)), {}, _attention
        elif node.target is aten.expand_as.default and _only_divides(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            model.graph.erase_node(node)
    model.recompile()
