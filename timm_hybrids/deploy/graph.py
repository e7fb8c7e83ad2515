"""Any model as a flat graph of ATen calls, in which the layers that have weights are plain modules again.

Hooks can watch those layers, and the graph tells who reads each one's output.
"""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..data.preprocess import batch_size

aten = torch.ops.aten
# Memory layout is the runtime's business, and dropout is off.
_NO_OPS = (aten.contiguous.default, aten.dropout.default, aten.dropout_.default, aten.alias.default)
_LAYERS = (aten.conv2d.default, aten.linear.default, aten.layer_norm.default)
RELUS = (aten.relu.default, aten.relu_.default)


def _layer(target: Any, *args: Any) -> nn.Module:
    layer: Any
    if target is aten.layer_norm.default:
        shape, weight, bias, eps = args[:4]
        layer = nn.LayerNorm(shape, eps, device="meta")
        weight, bias = (
            torch.ones(shape) if weight is None else weight,
            torch.zeros(shape) if bias is None else bias,
        )
    elif target is aten.linear.default:
        weight, bias = args
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    else:
        weight, bias, stride, padding, dilation, groups = args
        sizes = weight.shape[1] * groups, len(weight), tuple(weight.shape[2:])
        layer = nn.Conv2d(
            *sizes, tuple(stride), tuple(padding), tuple(dilation), groups, device="meta"
        )
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias.clone())
    return layer


def arguments(node: fx.Node) -> list[Any]:
    """Every argument of an ATen call in order, defaults included."""
    rest = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [
        *node.args,
        *(node.kwargs.get(argument.name, argument.default_value) for argument in rest),
    ]


@torch.no_grad()
def capture(model: nn.Module, example: Tensor) -> fx.GraphModule:
    """The graph takes any batch size, and gives a tuple. What depends on the weights alone is computed here, once."""
    source = torch.export.export(
        model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    ).module()
    root, graph = nn.Module(), fx.Graph()
    constants: dict[fx.Node, Any] = {}
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            root.register_buffer(
                node.name, constants[node].detach().clone(memory_format=torch.contiguous_format)
            )
            copies[node] = graph.get_attr(node.name)
        return copies[node]

    for node in source.graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "call_module" or "assert" in str(
            node.target
        ):  # The exporter's checks of the input.
            continue
        if node.op == "get_attr":
            constants[node] = attrgetter(node.target)(source)
        elif node.op == "output":
            graph.output(tuple(map(copy_of, node.args[0])))
        elif inputs and all(one in constants for one in inputs):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*args, **kwargs)
        elif node.target in _NO_OPS or (
            node.target is aten.slice.Tensor and arguments(node)[2:] == [0, sys.maxsize, 1]
        ):
            copies[node] = copies[inputs[0]]
        elif node.target in _LAYERS and all(one in constants for one in inputs[1:]):
            root.add_module(
                node.name, _layer(node.target, *fx.node.map_arg(arguments(node)[1:], constants.get))
            )
            copies[node] = graph.call_module(node.name, (copies[inputs[0]],))
        else:
            copies[node] = graph.node_copy(node, copy_of)
            if node.target is aten.view.default:
                copies[node].target = aten.reshape.default
    for node, copy in copies.items():
        copy.meta = {"sides": tuple(getattr(node.meta.get("val"), "shape", ())[1:])}
    captured = fx.GraphModule(root, graph)
    graph.eliminate_dead_code()
    captured.delete_all_unused_submodules()
    captured.recompile()
    return captured.eval().requires_grad_(False)


def serialized(model: nn.Module, example: Tensor) -> bytes:
    """The model for one image, as `torch.export.load` reads it."""
    image, file = example[:1].clone(memory_format=torch.contiguous_format), io.BytesIO()
    torch.export.save(torch.export.export(model, (image,)), file)
    return file.getvalue()


def module_at(model: fx.GraphModule, node: fx.Node | None) -> Any:
    return (
        model.get_submodule(str(node.target))
        if node is not None and node.op == "call_module"
        else None
    )


def nodes_of(model: fx.GraphModule, kind: Any) -> Iterator[tuple[fx.Node, Any]]:
    """The calls of layers of this kind in the order that they run, each with its layer."""
    return (
        (node, layer)
        for node in list(model.graph.nodes)
        if isinstance(layer := module_at(model, node), kind)
    )


def only_reader(node: fx.Node) -> fx.Node | None:
    readers = [reader for reader in node.users if reader.target is not aten.sym_size.int]
    return readers[0] if len(readers) == 1 else None


def batches(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(min(64, batch_size(images.shape[1:])))


@torch.no_grad()
def run_watched(
    model: nn.Module,
    images: Tensor,
    layers: Iterable[nn.Module],
    observe: Callable[[nn.Module, Tensor, Tensor], None],
) -> Tensor:
    """A captured model's first output. `observe` gets each of the layers with its input and output, batch by batch."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(
                    lambda one, inputs, output: observe(one, inputs[0], output)
                )
            )
        return torch.cat([model(batch)[0] for batch in batches(images)])
