"""Attention in a captured model, in the few plain operators that every runtime is quick at."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .graph import (
    arguments,
    aten,
    calls_of,
    linear_layer,
    module_at,
    only_reader,
    readers,
    respell,
    tidy,
)

_RESHAPES = (aten.reshape.default, aten.unflatten.int, aten.flatten.using_ints)
_ATTENTION = aten.scaled_dot_product_attention.default
_SCALE = 6  # Its place among that operator's arguments.


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    _dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    flatten_heads: bool,
) -> Tensor:
    """Two products and a softmax. The exporters' own spelling adds copies and guards."""
    if causal or grouped or (mask is not None and mask.dtype == torch.bool):
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )
    if scale != 1:
        query = query * (scale or 1 / math.sqrt(query.shape[-1]))
    if mask is None and not flatten_heads:
        return (query @ key.transpose(-1, -2)).softmax(-1) @ value
    leading = query.shape[:-2]
    query, key, value = (part.reshape(-1, *part.shape[-2:]) for part in (query, key, value))
    scores = torch.bmm(query, key.transpose(1, 2))
    if mask is not None:
        masked = scores.reshape(*leading, *scores.shape[1:]) + mask
        scores = masked.reshape(scores.shape)
    mixed = torch.bmm(scores.softmax(-1), value)
    return mixed.reshape(*leading, -1, value.shape[-1])


def plain_attention(model: fx.GraphModule, *, flatten_heads: bool = True) -> None:
    """With `flatten_heads` the products have three axes, as every runtime can take them."""
    for node in calls_of(model, _ATTENTION):
        respell(node, _attend, *arguments(node), flatten_heads)
    model.recompile()


def _projection_before(model: fx.GraphModule, unbind: fx.Node) -> fx.Node | None:
    """The call of `qkv`, if this ends `qkv(x).reshape(…).permute(2, 0, 3, 1, 4).unbind(0)`."""
    permute, axis = arguments(unbind)
    if axis != 0 or permute.target is not aten.permute.default:
        return None
    reshape, order = permute.args
    if list(order) != [2, 0, 3, 1, 4] or reshape.target not in _RESHAPES:
        return None
    projection = reshape.args[0]
    if not isinstance(module_at(model, projection), nn.Linear):
        return None
    tokens, *channels = reshape.meta["sides"]
    if projection.meta["sides"] != (tokens, math.prod(channels)):
        return None
    unshared = all(only_reader(node) for node in (projection, reshape, permute))
    return projection if unshared else None


def _before_flattening(tokens: Any) -> fx.Node:
    """The map that was flattened into these tokens. A linear layer can read that as well."""
    if tokens.target not in _RESHAPES:
        return tokens
    grid = tokens.args[0]
    sides = grid.meta["sides"]
    flattened = (math.prod(sides[:-1]), *sides[-1:])
    return grid if flattened == tokens.meta["sides"] else tokens


def _take_scale(query: fx.Node, head_size: int) -> float:
    """Take the factor out of the attention that reads this query. 1 if no attention does."""
    attention = only_reader(query)
    if attention is None or attention.target is not _ATTENTION:
        return 1
    given = arguments(attention)
    if given[0] is not query or query in given[1:3]:
        return 1
    scale = given[_SCALE] or 1 / math.sqrt(head_size)
    attention.args = tuple(given[:_SCALE])
    attention.kwargs = {"scale": 1.0, "enable_gqa": given[_SCALE + 1]}
    return scale


def _by_head(x: Tensor, tokens: int, heads: int, head_size: int) -> Tensor:
    if heads == 1:
        return x.reshape(-1, 1, tokens, head_size)
    return x.reshape(-1, tokens, heads, head_size).transpose(1, 2)


def split_qkv(model: fx.GraphModule, *, fold_scale: bool) -> None:
    """Give queries, keys and values a linear layer each.

    In int8 each then has a range of its own, and no tensor of five axes is moved about. With
    `fold_scale`, the queries' layer takes the attention's factor.
    """
    graph = model.graph
    for unbind in calls_of(model, aten.unbind.int):
        projection = _projection_before(model, unbind)
        if projection is None:
            continue
        joint = module_at(model, projection)
        source = _before_flattening(projection.args[0])
        tokens, parts, heads, head_size = readers(projection)[0].meta["sides"]
        for part in list(unbind.users):
            index: Any = part.args[1]
            scale = _take_scale(part, head_size) if fold_scale else 1
            weight = joint.weight.chunk(parts)[index] * scale
            bias = joint.bias.chunk(parts)[index] * scale
            name = f"{projection.name}_{part.name}"
            model.add_module(name, linear_layer(weight, bias))
            with graph.inserting_before(projection):
                projected = graph.call_module(name, (source,))
                by_head = graph.call_function(_by_head, (projected, tokens, heads, head_size))
            part.replace_all_uses_with(by_head, propagate_meta=True)
    tidy(model)
