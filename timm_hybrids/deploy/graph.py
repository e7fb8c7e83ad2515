"""Any model as a flat graph of ATen calls, in which the layers with weights are modules again.

Hooks can watch those layers, and the graph tells who reads each one's output.
"""

import io
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from types import UnionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..data.preprocess import batch_size

aten = torch.ops.aten
WeightLayer = nn.Conv2d | nn.Linear
RELUS = (aten.relu.default, aten.relu_.default)
# Memory layout is the runtime's business, and dropout is off.
_NO_OPS = (aten.contiguous.default, aten.dropout.default, aten.dropout_.default, aten.alias.default)


def _with_weights(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> Any:
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format), False)
    layer.bias = nn.Parameter(
        weight.new_zeros(len(weight)) if bias is None else bias.clone(), False
    )
    return layer


def linear_layer(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A layer with copies of these weights."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return _with_weights(layer, weight, bias)


def _conv_layer(
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> nn.Conv2d:
    layer = nn.Conv2d(
        in_channels=weight.shape[1] * groups,
        out_channels=len(weight),
        kernel_size=(weight.shape[2], weight.shape[3]),
        stride=(stride[0], stride[-1]),
        padding=(padding[0], padding[-1]),
        dilation=(dilation[0], dilation[-1]),
        groups=groups,
        device="meta",
    )
    return _with_weights(layer, weight, bias)


def _norm_layer(
    shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, _cudnn: bool
) -> nn.LayerNorm:
    return _with_weights(
        nn.LayerNorm(shape, eps, device="meta"),
        weight=torch.ones(shape) if weight is None else weight,
        bias=torch.zeros(shape) if bias is None else bias,
    )


# Each takes the call's arguments after the input.
_LAYER_MAKERS: dict[object, Callable[..., nn.Module]] = {
    aten.conv2d.default: _conv_layer,
    aten.linear.default: linear_layer,
    aten.layer_norm.default: _norm_layer,
}


def arguments(node: fx.Node) -> list[Any]:
    """Every argument of an ATen call in order, defaults included."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    rest = [node.kwargs.get(one.name, one.default_value) for one in declared[len(node.args) :]]
    return [*node.args, *rest]


def _checks_the_input(node: fx.Node) -> bool:
    return node.op == "call_module" or "assert" in str(node.target)


def _does_nothing(node: fx.Node) -> bool:
    if node.target is aten.slice.Tensor:
        return arguments(node)[2:] == [0, sys.maxsize, 1]
    return node.target in _NO_OPS


@torch.no_grad()
def capture(model: nn.Module, example: Tensor) -> fx.GraphModule:
    """The model as a graph that takes any batch size and gives a tuple.

    What depends on the weights alone is computed here, once. Each node's `meta["sides"]` is its
    shape after the first axis.
    """
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    source = torch.export.export(model, (example,), dynamic_shapes=any_batch).module()
    root = nn.Module()
    graph = fx.Graph()
    constants: dict[fx.Node, Any] = {}
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            value = constants[node].detach().clone(memory_format=torch.contiguous_format)
            name = f"{node.name}_value"  # A node may be named as a method is, such as `to`.
            root.register_buffer(name, value)
            copies[node] = graph.get_attr(name)
        return copies[node]

    for node in source.graph.nodes:
        inputs = node.all_input_nodes
        if _checks_the_input(node):
            continue
        if node.op == "get_attr":
            constants[node] = attrgetter(node.target)(source)
        elif node.op == "output":
            graph.output(tuple(copy_of(output) for output in node.args[0]))
        elif inputs and all(one in constants for one in inputs):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*args, **kwargs)
        elif _does_nothing(node):
            copies[node] = copies[inputs[0]]
        elif node.target in _LAYER_MAKERS and all(one in constants for one in inputs[1:]):
            settings = fx.node.map_arg(arguments(node)[1:], constants.get)
            root.add_module(node.name, _LAYER_MAKERS[node.target](*settings))
            copies[node] = graph.call_module(node.name, (copies[inputs[0]],))
        else:
            copies[node] = graph.node_copy(node, copy_of)
            if node.target is aten.view.default:
                copies[node].target = aten.reshape.default
    for node, copy in copies.items():
        shape = getattr(node.meta.get("val"), "shape", ())
        copy.meta = {"sides": tuple(shape[1:])}
    captured = fx.GraphModule(root, graph)
    tidy(captured)
    return captured.eval().requires_grad_(False)


def tidy(model: fx.GraphModule) -> None:
    """After a rewrite, drop what no output depends on, and bring `forward` up to date."""
    model.graph.eliminate_dead_code()
    model.delete_all_unused_submodules()
    model.recompile()


def respell(node: fx.Node, function: Callable[..., object], *args: Any) -> None:
    """Make a node call this function, with these arguments."""
    node.target = function
    node.args = args
    node.kwargs = {}


def serialized(model: nn.Module, example: Tensor) -> bytes:
    """The model for one image, as `torch.export.load` reads it."""
    image = example[:1].clone(memory_format=torch.contiguous_format)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (image,)), file)
    return file.getvalue()


def module_at(model: fx.GraphModule, node: fx.Node | None) -> Any:
    """The layer that a node calls, or None."""
    if node is None or node.op != "call_module":
        return None
    return model.get_submodule(str(node.target))


def nodes_of(model: fx.GraphModule, kind: type | UnionType) -> list[tuple[fx.Node, Any]]:
    """The calls of layers of this kind in the order that they run, each with its layer."""
    calls = [(node, module_at(model, node)) for node in model.graph.nodes]
    return [(node, layer) for node, layer in calls if isinstance(layer, kind)]


def calls_of(model: fx.GraphModule, operator: object) -> list[fx.Node]:
    return [node for node in model.graph.nodes if node.target is operator]


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read its values, and not only its shape."""
    return [user for user in node.users if user.target is not aten.sym_size.int]


def only_reader(node: fx.Node) -> fx.Node | None:
    users = readers(node)
    return users[0] if len(users) == 1 else None


def weight_and_bias(layer: WeightLayer | nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """Those of a captured layer, which always has both."""
    assert layer.bias is not None
    return layer.weight, layer.bias


def groups_of(layer: WeightLayer) -> int:
    return layer.groups if isinstance(layer, nn.Conv2d) else 1


def by_channel(layer: nn.Module, x: Tensor) -> Tensor:
    """A layer's input or output as a matrix, with a column for each channel."""
    channel_axis = 1 if isinstance(layer, nn.Conv2d) else -1
    return x.movedim(channel_axis, -1).reshape(-1, x.shape[channel_axis])


def batches(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(min(64, batch_size(images.shape[1:])))


@torch.no_grad()
def run_watched(
    model: nn.Module,
    images: Tensor,
    layers: Iterable[nn.Module],
    observe: Callable[[Any, Tensor, Tensor], None],
) -> Tensor:
    """A captured model's first output. `observe` gets each layer with its input and output."""

    def hook(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        observe(layer, inputs[0], output)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        return torch.cat([model(batch)[0] for batch in batches(images)])
