"""Exact rewrites that several back ends share."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..models.edgevit import PositionEncoded
from ..models.folding import absorb, fold_skip
from .attention import plain_attention
from .graph import arguments, aten, calls_of, module_at, nodes_of, readers


def folded_skips(model: nn.Module) -> list[PositionEncoded]:
    """EdgeViT's position encodings that hold their residual sum in their weights."""
    encodings = [module for module in model.modules() if isinstance(module, PositionEncoded)]
    return [encoding for encoding in encodings if encoding.skip_folded]


@torch.no_grad()
def unfold_skips(model: nn.Module) -> None:
    """Take those sums back out, so that the layer can be int8 while the residual stream is not."""
    for encoding in folded_skips(model):
        fold_skip(encoding.pos_embed, -1)
        encoding.skip_folded = False


def linear_readers(model: fx.GraphModule, node: fx.Node) -> list[nn.Linear]:
    """The layers that can take a norm's scale and shift. Empty unless nothing else reads it."""
    layers = [module_at(model, reader) for reader in readers(node)]
    over_channels = module_at(model, node).weight.ndim == 1
    return layers if over_channels and all(isinstance(one, nn.Linear) for one in layers) else []


@torch.no_grad()
def fold_norm_shifts(model: fx.GraphModule) -> None:
    """Move each LayerNorm's shift into the layers after it. Its scale is left for `equalize`."""
    for node, norm in nodes_of(model, nn.LayerNorm):
        layers = linear_readers(model, node)
        for layer in layers:
            absorb(layer, torch.ones_like(norm.weight), norm.bias)
        if layers:
            norm.bias.zero_()


def _inputs_to_average(
    model: fx.GraphModule, node: fx.Node, axes: list[int]
) -> tuple[list[fx.Node], list[int]]:
    """The inputs that can be averaged in place of a node's output, if any, and over which axes."""
    inputs = node.all_input_nodes
    if node.target is aten.permute.default:
        order = arguments(node)[1]
        return inputs, [order[axis] % 4 for axis in axes]
    if node.target is aten.add.Tensor:
        same_shape = all(one.meta.get("sides") == node.meta["sides"] for one in inputs)
        return (inputs if same_shape else []), axes
    if isinstance(module_at(model, node), nn.Linear) and 3 not in axes:
        return inputs[:1], axes
    if node.target is aten.batch_norm.default and 1 not in axes:
        uses_batch_statistics = arguments(node)[5]
        return ([] if uses_batch_statistics else inputs[:1]), axes
    return [], axes


def _averaged(model: fx.GraphModule, node: fx.Node, axes: list[int], reader: fx.Node) -> fx.Node:
    """A map's mean, for `reader`. It is taken as early as the operators before it allow."""
    inputs, input_axes = _inputs_to_average(model, node, axes)
    if not inputs or len(node.users) > 1:
        with model.graph.inserting_before(reader):
            return model.graph.call_function(aten.mean.dim, (node, axes, True))
    for source in inputs:
        node.replace_input_with(source, _averaged(model, source, input_axes, node))
    return node


def pool_early(model: fx.GraphModule) -> None:
    """Average a map before the linear layer that ends it, which then runs on one cell."""
    for pool in calls_of(model, aten.adaptive_avg_pool2d.default):
        if pool.args[1] == [1, 1]:
            mean = _averaged(model, pool.all_input_nodes[0], [2, 3], pool)
            mean.meta = pool.meta
            pool.replace_all_uses_with(mean)
            model.graph.erase_node(pool)
    model.recompile()


def linear_of(matrix: Tensor) -> nn.Linear:
    """A layer without a bias."""
    layer = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.contiguous(), requires_grad=False)
    return layer


class _Separable(nn.Module):
    """Resampling that treats rows and columns apart, as a matrix for each."""

    def __init__(
        self, resample: Callable[..., Tensor], old_size: Sequence[int], new_size: Sequence[int]
    ) -> None:
        super().__init__()
        self.passes = nn.ModuleList()
        for before, after in zip(old_size[::-1], new_size[::-1], strict=True):
            # The matrix is what resampling does to the identity.
            identity = torch.eye(before).view(before, 1, 1, before)
            matrix = resample(identity, (1, after)).flatten(1)
            self.passes.append(linear_of(matrix.T))

    def forward(self, x: Tensor) -> Tensor:
        maps = x.flatten(0, 1)
        for layer in self.passes:
            maps = layer(maps).transpose(1, 2)
        return maps.reshape(*x.shape[:2], *maps.shape[1:])


def _resampler(node: fx.Node) -> nn.Module | None:
    """Plain layers for adaptive pooling, or for bicubic resizing to a given size."""
    resamples = node.target in (aten.adaptive_avg_pool2d.default, aten.upsample_bicubic2d.vec)
    if not resamples or not node.args[1]:
        return None
    old_size = node.all_input_nodes[0].meta["sides"][-2:]
    new_size = tuple(arguments(node)[1])
    if new_size == old_size:
        return nn.Identity()
    if node.target is aten.upsample_bicubic2d.vec:
        bicubic = partial(F.interpolate, mode="bicubic", align_corners=arguments(node)[2])
        return _Separable(bicubic, old_size, new_size)
    if old_size[0] % new_size[0] or old_size[1] % new_size[1]:
        return _Separable(F.adaptive_avg_pool2d, old_size, new_size)
    return nn.AvgPool2d((old_size[0] // new_size[0], old_size[1] // new_size[1]))


def _only_divides(expand: fx.Node) -> bool:
    """Whether `x.expand_as(y)` is only used in `y / x`, as `F.normalize` writes it."""
    operands = (expand.args[1], expand)
    return all(user.target is aten.div.Tensor and user.args == operands for user in expand.users)


def plain_operators(model: fx.GraphModule) -> None:
    """Write attention, adaptive pooling, bicubic resizing and `F.normalize` for all runtimes."""
    plain_attention(model)
    for node in list(model.graph.nodes):
        resampler = _resampler(node)
        if resampler is not None:
            model.add_module(node.name, resampler)
            node.op = "call_module"
            node.target = node.name
            node.args = node.args[:1]
            node.kwargs = {}
        elif node.target is aten.expand_as.default and _only_divides(node):
            node.replace_all_uses_with(node.all_input_nodes[0])  # Division broadcasts by itself.
            model.graph.erase_node(node)
    model.recompile()
