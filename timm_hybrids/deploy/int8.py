"""Calibrated int8, decided and simulated in PyTorch. Each back end then spells these layers in its own operators."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from .backend import Job, Written
from .equalize import equalize
from .graph import aten, capture, module_at, nodes_of, only_reader, run_watched
from .ranges import Grid, Ranges
from .relayout import pool_early, unfold_skips
from .rounding import Inputs, round_weights
from .sensitivity import keep_within_budget
from .skips import add_skips

GELU_SLOPE = 1.702  # x·sigmoid(1.702x) is within 0.02 of GELU (arXiv 1606.08415).
GATE = Grid(1 / 256, 0)  # The sigmoid's bytes.


def geometry(conv: Any) -> tuple[Any, ...]:
    """What `F.conv2d` takes after the bias."""
    return conv.stride, conv.padding, conv.dilation, conv.groups


class Int8Layer(nn.Module):
    """A convolution or linear layer from bytes to bytes, with the ReLU after it, or with `gated` the GELU."""

    def __init__(
        self, exact: Any, ranges: Ranges, inputs: Inputs, narrow_sums: bool, gated: bool
    ) -> None:
        super().__init__()
        self.exact, self.relu = exact, ranges.relu is not None
        self.gelu = gated and ranges.gelu is not None
        self.grid_in, self.grid_out = ranges.grid_in(), ranges.grid_out()
        peak = ranges.safe_peak() if narrow_sums and getattr(exact, "groups", 1) == 1 else 127
        self.levels, self.steps, self.bias = round_weights(exact, peak, inputs, self.grid_in.step)
        self.active = True
        self.fed_bytes = (
            False  # Whether the input comes straight from another int8 layer, on this grid already.
        )

    def in_float(self) -> nn.Module:
        return nn.Sequential(
            self.exact, nn.ReLU() if self.relu else nn.GELU() if self.gelu else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return self.in_float()(x)
        x = self.grid_in.snap(x)
        if isinstance(self.exact, nn.Conv2d):
            x = F.conv2d(
                x, self.levels * self.steps.view(-1, 1, 1, 1), self.bias, *geometry(self.exact)
            )
        else:
            x = F.linear(x, self.levels * self.steps.view(-1, 1), self.bias)
        x = self.grid_out.snap(x)  # After a ReLU the grid starts at zero, which does its work.
        return x * GATE.snap((GELU_SLOPE * x).sigmoid()) if self.gelu else x


def candidates(model: fx.GraphModule) -> list[tuple[fx.Node, Any]]:
    """Every convolution and linear layer that lies between two others."""
    layers = dict(nodes_of(model, nn.Conv2d | nn.Linear))
    after: set[fx.Node] = set()
    before: set[fx.Node] = set()
    for node in model.graph.nodes:
        if node.target is not aten.sym_size.int and (node in layers or node in after):
            after.update(node.users)
    for node in reversed(model.graph.nodes):
        if node.target is not aten.sym_size.int and (node in layers or node in before):
            before.update(node.all_input_nodes)
    return [(node, layer) for node, layer in layers.items() if node in after and node in before]


def quantize(
    model: fx.GraphModule, images: Tensor, max_disagreement: float | None, *, for_onnx: bool
) -> int:
    """Make a captured model int8, in place, from normalised images. Returns the number of int8 layers.

    With `max_disagreement` None every candidate becomes int8. In ONNX Runtime, GELU and residual sums are faster
    on bytes; that is less exact, so it is used only under a budget.
    """
    gated = for_onnx and max_disagreement is not None
    chosen = candidates(model)
    ranges = {layer: Ranges(node, layer) for node, layer in chosen}
    inputs = {layer: Inputs(layer) for layer in ranges}

    def observe(layer: nn.Module, x: Tensor, output: Tensor) -> None:
        ranges[layer].add(x, output)
        inputs[layer].add(x)

    scores = run_watched(model, images, ranges, observe)
    work = {}
    for node, layer in chosen:
        rounded = Int8Layer(
            layer, ranges[layer], inputs.pop(layer), narrow_sums=for_onnx, gated=gated
        )
        model.set_submodule(str(node.target), rounded)
        work[rounded] = ranges[layer].work
        if activation := ranges[layer].gelu if rounded.gelu else ranges[layer].relu:
            activation.replace_all_uses_with(node)
            model.graph.erase_node(activation)
    model.recompile()
    if max_disagreement is not None:
        skips = add_skips(model, dict(nodes_of(model, Int8Layer)), images[:256]) if gated else []
        keep_within_budget(model, work, skips, images, scores, max_disagreement)
        for skip in skips:
            if skip.active and skip.reader:
                skip.reader.fed_bytes = True
    for node, layer in nodes_of(model, Int8Layer):
        after = module_at(model, only_reader(node))
        if layer.active and not layer.gelu and isinstance(after, Int8Layer) and after.active:
            after.fed_bytes = after.grid_in == layer.grid_out
    return sum(layer.active for layer in work)


def graph_of(job: Job) -> fx.GraphModule:
    """The job's model, still exact. For int8 it is laid out so that bytes lose little."""
    if job.calibration is not None:
        unfold_skips(job.model)
    pool_early(graph := capture(job.model, job.example))
    if job.calibration is not None:
        equalize(graph, job.calibration)
    return graph


def lowered(
    job: Job, operators: Callable[[Int8Layer], nn.Module], *, for_onnx: bool
) -> tuple[fx.GraphModule, Written]:
    """The job's graph, with any int8 layers in a back end's operators."""
    eligible = len(candidates(graph := graph_of(job)))
    count = (
        0
        if job.calibration is None
        else quantize(graph, job.calibration, job.budget, for_onnx=for_onnx)
    )
    for node, layer in nodes_of(graph, Int8Layer):
        graph.set_submodule(
            str(node.target), operators(layer) if layer.active else layer.in_float()
        )
    return graph.eval(), Written(count, eligible)
