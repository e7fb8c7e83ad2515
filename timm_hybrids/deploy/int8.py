"""Calibrated int8, decided and simulated in PyTorch. Each back end then spells it in its way."""

from collections.abc import Callable
from copy import deepcopy

from torch import Tensor, fx, nn

from .attention import split_qkv
from .backend import Conversion, Written
from .equalize import equalize
from .graph import (
    RELUS,
    WeightLayer,
    aten,
    capture,
    module_at,
    nodes_of,
    only_reader,
    run_watched,
)
from .int8_layer import Activation, Int8Layer, LayerStatistics
from .relayout import fold_norm_shifts, folded_skips, pool_early, unfold_skips
from .sensitivity import Budget, keep_within_budget
from .skips import add_skips, sums_in_bytes

_SHARE_FOR_SHORTCUTS = 0.05  # Of the budget.


def graph_of(conversion: Conversion, *, for_onnx: bool = False) -> fx.GraphModule:
    """The model, still exact. For int8 it is laid out so that bytes lose little."""
    graph = capture(conversion.model, conversion.example)
    pool_early(graph)
    if conversion.calibration is not None:
        # With the factor in its way, ONNX Runtime multiplies queries and keys in float, which is
        # faster than in bytes at these sizes.
        split_qkv(graph, fold_scale=not for_onnx)
        fold_norm_shifts(graph)
        equalize(graph, conversion.calibration)
    return graph


def candidates(model: fx.GraphModule) -> list[tuple[fx.Node, WeightLayer]]:
    """Every convolution and linear layer that lies between two others."""
    layers = dict(nodes_of(model, WeightLayer))
    nodes = [node for node in model.graph.nodes if node.target is not aten.sym_size.int]
    after_a_layer: set[fx.Node] = set()
    for node in nodes:
        if node in layers or node in after_a_layer:
            after_a_layer.update(node.users)
    before_a_layer: set[fx.Node] = set()
    for node in reversed(nodes):
        if node in layers or node in before_a_layer:
            before_a_layer.update(node.all_input_nodes)
    between = after_a_layer & before_a_layer
    return [(node, layer) for node, layer in layers.items() if node in between]


def _take_activation(node: fx.Node) -> Activation | None:
    """Remove the activation that follows a layer, and return its name."""
    reader = only_reader(node)
    if reader is None:
        return None
    if reader.target in RELUS:
        activation: Activation = "relu"
    elif reader.target is aten.gelu.default:
        activation = "gelu"
    else:
        return None
    reader.replace_all_uses_with(node)
    node.graph.erase_node(reader)
    return activation


def _round_layers(
    model: fx.GraphModule,
    layers: list[tuple[fx.Node, WeightLayer]],
    images: Tensor,
    *,
    narrow_sums: bool,
    gated: bool,
) -> Tensor:
    """Replace these layers by `Int8Layer`s. Returns the model's first output from before."""
    statistics = {layer: LayerStatistics(layer) for _, layer in layers}
    output = run_watched(model, images, statistics, lambda layer, x, y: statistics[layer].add(x, y))
    for node, layer in layers:
        measured = statistics.pop(layer)
        rounded = Int8Layer(
            measured,
            activation=_take_activation(node),
            peak=measured.safe_peak() if narrow_sums else 127,
            gated=gated,
        )
        model.set_submodule(str(node.target), rounded)
    model.recompile()
    return output


def _with_ramps(model: fx.GraphModule, _: Tensor) -> fx.GraphModule:
    """A copy with the faster and rougher gate in each GELU."""
    model = deepcopy(model)
    for _node, layer in nodes_of(model, Int8Layer):
        if layer.gated:
            layer.use_ramp()
    return model


def _embeds_patches(node: fx.Node, conv: nn.Conv2d) -> bool:
    """Whether it cuts its input into whole patches, whose width suits the integer kernel."""
    _, height, width = node.all_input_nodes[0].meta["sides"]
    patch_height, patch_width = conv.kernel_size
    plain = conv.groups == 1 and conv.padding == (0, 0) and conv.dilation == (1, 1)
    whole = height % patch_height == 0 and width % patch_width == 0
    return plain and whole and conv.stride == conv.kernel_size and patch_width % 4 == 0


def _with_int8_patches(model: fx.GraphModule, images: Tensor) -> fx.GraphModule:
    """A copy whose first layer is int8 too, if that is a patch embedding."""
    node, layer = nodes_of(model, WeightLayer)[0]
    if not isinstance(layer, nn.Conv2d) or not _embeds_patches(node, layer):
        return model
    model = deepcopy(model)
    node, layer = nodes_of(model, WeightLayer)[0]
    _round_layers(model, [(node, layer)], images, narrow_sums=True, gated=True)
    module_at(model, node).embeds_patches = True
    return model


def _with_shortcuts(model: fx.GraphModule, budget: Budget) -> fx.GraphModule:
    """The model with those of the faster and rougher operators that cost next to nothing."""
    so_far = budget.disagreement(budget.noise(model))
    most = min(so_far + _SHARE_FOR_SHORTCUTS * budget.max_disagreement, budget.max_disagreement)
    for shortcut in (_with_ramps, _with_int8_patches):
        trial = shortcut(model, budget.images)
        if trial is not model and budget.disagreement(budget.noise(trial)) <= most:
            model = trial
    return model


def _mark_byte_inputs(model: fx.GraphModule) -> None:
    for node, layer in nodes_of(model, Int8Layer):
        reader = module_at(model, only_reader(node))
        gives_bytes = layer.active and layer.activation != "gelu"
        if gives_bytes and isinstance(reader, Int8Layer) and reader.active:
            reader.fed_bytes = reader.grid_in == layer.grid_out


def quantize(
    model: fx.GraphModule,
    images: Tensor,
    max_disagreement: float | None,
    cutoffs: tuple[float, ...] = (),
    *,
    for_onnx: bool,
) -> fx.GraphModule:
    """A captured model in int8, calibrated on normalised images. `model` is used up.

    With `max_disagreement` None, every candidate becomes int8. In ONNX Runtime, GELU and residual
    sums are faster on bytes; that is less exact, so it is done only under a budget.
    """
    all_on_bytes = for_onnx and max_disagreement is not None
    logits = _round_layers(
        model, candidates(model), images, narrow_sums=for_onnx, gated=all_on_bytes
    )
    if all_on_bytes:
        add_skips(model, images[:256])
    if max_disagreement is not None:
        budget = Budget(images, logits, max_disagreement, cutoffs)
        keep_within_budget(model, budget)
        if sums_in_bytes(model):
            model = _with_shortcuts(model, budget)
    _mark_byte_inputs(model)
    return model


def _in_int8(conversion: Conversion, images: Tensor, for_onnx: bool) -> fx.GraphModule:
    """A folded skip puts the residual stream in bytes, so it stays only if all sums can be."""

    def attempt() -> fx.GraphModule:
        graph = graph_of(conversion, for_onnx=for_onnx)
        return quantize(graph, images, conversion.budget, conversion.cutoffs, for_onnx=for_onnx)

    if for_onnx and conversion.budget is not None and folded_skips(conversion.model):
        graph = attempt()
        if sums_in_bytes(graph):
            return graph
    unfold_skips(conversion.model)
    return attempt()


def lowered(
    conversion: Conversion, spell: Callable[[Int8Layer], nn.Module], *, for_onnx: bool
) -> tuple[fx.GraphModule, Written]:
    """The graph to write, with any int8 layers in a back end's operators."""
    if conversion.calibration is None:
        graph = graph_of(conversion)
        return graph, Written(int8_layers=0, layers=len(candidates(graph)))
    graph = _in_int8(conversion, conversion.calibration, for_onnx)
    layers = nodes_of(graph, Int8Layer)
    for node, layer in layers:
        graph.set_submodule(str(node.target), spell(layer) if layer.active else layer.in_float())
    in_int8 = sum(layer.active for _, layer in layers)
    return graph.eval(), Written(int8_layers=in_int8, layers=len(layers))
