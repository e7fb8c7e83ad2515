"""What the int8 kernels on boards need of a file, and how a file is brought to it.

Firmware runs CMSIS-NN's kernels on a Cortex-M, and ESP-NN's on an ESP32. They take less than the
reference kernels in Micro's Python package, and most of them say nothing when they get more.
The rules were read from tflite-micro 90b983c, esp-tflite-micro 1.4.0 and ESP-NN d45b843.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .tflite_graph import LiteGraph, Step

_MOST_AXES = 4
_MOST_JOINED = 10


@dataclass(frozen=True)
class Rule:
    """`mend` gives steps that do the same within the rule, or None if it knows of none."""

    operators: tuple[str, ...]
    fault: str
    is_broken: Callable[[LiteGraph, Step], bool]
    mend: Callable[[LiteGraph, Step], list[Step] | None] = lambda graph, step: None


def _as_matrix(shape: list[int]) -> list[int]:
    return [math.prod(shape[:-1]), shape[-1]]


def _has_too_many_axes(graph: LiteGraph, step: Step) -> bool:
    return len(graph.shape(step.outputs[0])) > _MOST_AXES


def _transpose_axis_by_axis(graph: LiteGraph, step: Step) -> list[Step]:
    """Bring one axis at a time to its place, which is a swap of the middle two of four."""
    source = step.inputs[0]
    sides = graph.shape(source)
    wanted = np.frombuffer(graph.content(step.inputs[1]) or b"", "<i4")
    order = list(range(len(sides)))
    steps = []
    for place, axis in enumerate(wanted):
        now_at = order.index(axis)
        groups = (order[:place], order[place:now_at], [axis], order[now_at + 1 :])
        placed, passed, moved, rest = (math.prod(sides[one] for one in group) for group in groups)
        order.insert(place, order.pop(now_at))
        if passed == 1 or moved == 1:
            continue
        before = graph.add_like(source, [placed, passed, moved, rest])
        after = graph.add_like(source, [placed, moved, passed, rest])
        steps.append(graph.reshape(source, before))
        steps.append(graph.new_step("TRANSPOSE", [before, graph.add_integers([0, 2, 1, 3])], after))
        source = after
    return [*steps, graph.reshape(source, step.outputs[0])]


def _weights_are_not_plain(graph: LiteGraph, step: Step) -> bool:
    weights = step.inputs[1]
    is_computed = graph.content(weights) is None
    return is_computed or bool(np.any(graph.tensors[weights].quantization.zeroPoint))


def _as_matrix_product(graph: LiteGraph, step: Step) -> list[Step] | None:
    """The converter makes a dense layer of any product of two matrices, such as one head's q·kᵀ."""
    source, weights, *bias = step.inputs
    if any(index >= 0 for index in bias) or step.options.fusedActivationFunction:
        return None
    columns, depth = graph.shape(weights)
    rows = math.prod(graph.shape(source)) // depth
    left = graph.add_like(source, [rows, depth])
    product = graph.add_like(step.outputs[0], [rows, columns])
    transposed = schema.BatchMatMulOptionsT(adjY=True)
    return [
        graph.reshape(source, left),
        graph.new_step("BATCH_MATMUL", [left, weights], product, transposed),
        graph.reshape(product, step.outputs[0]),
    ]


def _dense_output_is_unfit(graph: LiteGraph, step: Step) -> bool:
    axes = len(graph.shape(step.outputs[0]))
    has_one_scale = len(graph.tensors[step.inputs[1]].quantization.scale) == 1
    return not 2 <= axes <= (2 if has_one_scale else _MOST_AXES)


def _dense_into_a_matrix(graph: LiteGraph, step: Step) -> list[Step]:
    output = step.outputs[0]
    matrix = graph.add_like(output, _as_matrix(graph.shape(output)))
    options = copy(step.options)
    options.keepNumDims = False
    return [graph.new_step(step.name, step.inputs, matrix, options), graph.reshape(matrix, output)]


def _rows_are_too_long(graph: LiteGraph, step: Step) -> bool:
    return max(graph.shape(step.inputs[1])) >= 2**16


def _overruns_softmax_scratch(graph: LiteGraph, step: Step) -> bool:
    """ESP-NN's is sized by the second axis, and filled along the last."""
    shape = graph.shape(step.inputs[0])
    return len(shape) < 2 or shape[1] < shape[-1]


def _softmax_of_a_matrix(graph: LiteGraph, step: Step) -> list[Step]:
    (source,) = step.inputs
    (output,) = step.outputs
    shape = _as_matrix(graph.shape(source))
    scores = graph.add_like(source, shape)
    shares = graph.add_like(output, shape)
    return [
        graph.reshape(source, scores),
        graph.new_step(step.name, [scores], shares, step.options),
        graph.reshape(shares, output),
    ]


def _has_groups(graph: LiteGraph, step: Step) -> bool:
    return graph.shape(step.inputs[0])[3] != graph.shape(step.inputs[1])[3]


def total_padding(graph: LiteGraph, step: Step) -> list[int]:
    """The rows and the columns that a convolution adds, on both sides together."""
    given = graph.shape(step.inputs[0])[1:3]
    kernel = graph.shape(step.inputs[1])[1:3]
    made = graph.shape(step.outputs[0])[1:3]
    stride = (step.options.strideH, step.options.strideW)
    return [max(0, (made[axis] - 1) * stride[axis] + kernel[axis] - given[axis]) for axis in (0, 1)]


def _pads_unevenly(graph: LiteGraph, step: Step) -> bool:
    """The ESP32-S3's kernels pad both ends alike, or else only the bottom and the right."""
    if step.name == "DEPTHWISE_CONV_2D" and graph.shape(step.inputs[1])[1:3] != [3, 3]:
        return False
    if step.options.dilationHFactor > 1 or step.options.dilationWFactor > 1:
        return False  # Those go to the reference kernel.
    padding = total_padding(graph, step)
    return any(total > 1 for total in padding) and any(total % 2 for total in padding)


_DENSE = ("FULLY_CONNECTED",)
RULES = (
    Rule(
        operators=("TRANSPOSE",),
        fault="CMSIS-NN skips a transpose of over four axes",
        is_broken=_has_too_many_axes,
        mend=_transpose_axis_by_axis,
    ),
    Rule(
        operators=("PAD", "PADV2", "BATCH_MATMUL", "MAXIMUM", "MINIMUM"),
        fault="CMSIS-NN pads, multiplies and compares tensors of four axes at most",
        is_broken=_has_too_many_axes,
    ),
    Rule(
        operators=_DENSE,
        fault="a dense layer's weights must be constant, with no zero point",
        is_broken=_weights_are_not_plain,
        mend=_as_matrix_product,
    ),
    Rule(
        operators=_DENSE,
        fault="CMSIS-NN's dense layer gives two to four axes, and two if it has one scale",
        is_broken=_dense_output_is_unfit,
        mend=_dense_into_a_matrix,
    ),
    Rule(
        operators=_DENSE,
        fault="ESP-NN counts a dense layer's inputs and outputs in 16 bits",
        is_broken=_rows_are_too_long,
    ),
    Rule(
        operators=("SOFTMAX",),
        fault="ESP-NN's softmax overruns its memory when the last axis is longer than the second",
        is_broken=_overruns_softmax_scratch,
        mend=_softmax_of_a_matrix,
    ),
    Rule(
        operators=("CONV_2D",),
        fault="an ESP32 aborts on a grouped convolution",
        is_broken=_has_groups,
    ),
    Rule(
        operators=("CONV_2D", "DEPTHWISE_CONV_2D"),
        fault="the ESP32-S3 cannot pad a convolution unevenly",
        is_broken=_pads_unevenly,
    ),
    Rule(
        operators=("CONCATENATION",),
        fault=f"Micro joins {_MOST_JOINED} tensors at most",
        is_broken=lambda graph, step: len(step.inputs) > _MOST_JOINED,
    ),
)


def _breaks(graph: LiteGraph, step: Step, rule: Rule) -> bool:
    if step.name not in rule.operators or not graph.is_int8(step.inputs[0]):
        return False
    return rule.is_broken(graph, step)


def mend(graph: LiteGraph) -> None:
    """Rewrite the steps that break a rule, where that can be done. The values stay the same."""
    for rule in RULES:
        steps = []
        for step in graph.steps:
            replacement = rule.mend(graph, step) if _breaks(graph, step, rule) else None
            steps += replacement or [step]
        graph.steps = steps


def faults(graph: LiteGraph) -> list[str]:
    """What keeps a board from running this file rightly."""
    return [rule.fault for rule in RULES if any(_breaks(graph, one, rule) for one in graph.steps)]
