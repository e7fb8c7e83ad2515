"""The RAM that a board's kernels need beyond Micro's reference kernels, calculated from the file.

The sizes follow what CMSIS-NN 7 and ESP-NN d45b843 ask for, rounded up where that is simpler.
One kernel runs at a time, so only the largest scratch buffer counts.
"""

import math
from dataclasses import dataclass

from .kernel_rules import total_padding
from .tflite_graph import LiteGraph, Step

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_HELIUM_CHANNEL_BLOCK = 124


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class _Convolution:
    height: int
    width: int
    channels: int
    outputs: int
    kernel_height: int
    kernel_width: int
    pointwise: bool
    padded_cells: int  # Of the input with its padding on all sides; 0 if there is none.
    extended_cells: int  # Of the input as ESP-NN extends it to the bottom and right; 0 likewise.

    @property
    def taps(self) -> int:
        return self.kernel_height * self.kernel_width

    @property
    def cells(self) -> int:
        return self.height * self.width


def _convolution(graph: LiteGraph, step: Step) -> _Convolution:
    _, height, width, channels = graph.shape(step.inputs[0])
    _, kernel_height, kernel_width, _ = graph.shape(step.inputs[1])
    _, rows, columns, outputs = graph.shape(step.outputs[0])
    pad_rows, pad_columns = (total // 2 * 2 for total in total_padding(graph, step))
    padded_cells = (height + pad_rows) * (width + pad_columns)
    rows_reached = max(height, rows * step.options.strideH + kernel_height - 1)
    columns_reached = max(width, columns * step.options.strideW + kernel_width - 1)
    extended_cells = rows_reached * columns_reached
    return _Convolution(
        height=height,
        width=width,
        channels=channels,
        outputs=outputs,
        kernel_height=kernel_height,
        kernel_width=kernel_width,
        pointwise=kernel_height
        == kernel_width
        == step.options.strideH
        == step.options.strideW
        == 1,
        padded_cells=padded_cells if padded_cells > height * width else 0,
        extended_cells=extended_cells if extended_cells > height * width else 0,
    )


def _cortex_m_scratch(graph: LiteGraph, step: Step) -> int:
    """The larger of what the DSP kernels and the Helium kernels take."""
    if step.name in ("AVERAGE_POOL_2D", "BATCH_MATMUL"):
        return 4 * graph.shape(step.outputs[0])[-1]
    if step.name == "FULLY_CONNECTED":
        return 4 * max(graph.shape(step.inputs[1]))
    if step.name not in _CONVOLUTIONS:
        return 0
    conv = _convolution(graph, step)
    windows = 4 * _rounded_up(conv.taps * conv.channels, 16)
    if step.name == "CONV_2D":
        return windows
    if conv.channels == 1:  # It is run as an ordinary convolution, on a copy of the weights.
        return max(windows + conv.taps * conv.outputs, 4 * conv.taps * _HELIUM_CHANNEL_BLOCK)
    return conv.taps * max(2 * conv.channels, 4 * _HELIUM_CHANNEL_BLOCK)


def _esp32s3_dense_scratch(conv: _Convolution) -> int:
    if conv.pointwise:
        channels = _rounded_up(conv.channels, 8)
        widened_input = conv.cells * channels if channels > conv.channels else 0
        return widened_input + channels * (conv.outputs + 16)
    row = conv.kernel_width * conv.channels
    window = conv.taps * conv.channels
    if row < 16 <= window:
        return (conv.outputs + 1) * _rounded_up(window, 16) + 4 * conv.outputs + 32
    inputs = (conv.padded_cells + conv.extended_cells) * conv.channels
    weights = conv.taps * _rounded_up(conv.channels, 16) * conv.outputs
    aligned_weights = conv.kernel_height * _rounded_up(row, 16) * conv.outputs
    return inputs + weights + aligned_weights + 4 * conv.outputs


def _esp32s3_depthwise_scratch(conv: _Convolution) -> int:
    """At most a copy of the weights and input in 16 bits, and one of the output."""
    if conv.outputs > conv.channels:
        return 2 * (conv.taps * conv.outputs + conv.cells * conv.channels)
    if conv.channels % 16 == 0 and (conv.kernel_height, conv.kernel_width) == (3, 3):
        return (conv.taps + max(conv.padded_cells, conv.extended_cells)) * conv.channels
    channels = _rounded_up(conv.channels, 16)
    padded_twice = (conv.height + 5) * (conv.width + 5)
    return (2 * conv.taps + max(2 * conv.cells, padded_twice) + conv.cells + 12) * channels


def _esp32s3_scratch(graph: LiteGraph, step: Step) -> int:
    if step.name == "SOFTMAX":
        return 4 * max(graph.shape(step.inputs[0]))
    if step.name == "CONV_2D":
        return _esp32s3_dense_scratch(_convolution(graph, step)) + 64
    if step.name == "DEPTHWISE_CONV_2D":
        return _esp32s3_depthwise_scratch(_convolution(graph, step)) + 64
    return 0


def _int8_steps(graph: LiteGraph) -> list[Step]:
    return [step for step in graph.steps if graph.is_int8(step.inputs[0])]


def _bookkeeping(graph: LiteGraph) -> int:
    """Optimised kernels keep a little more for each step, and for each scratch buffer."""
    return 48 * len(graph.steps)


def extra_on_cortex_m(graph: LiteGraph) -> int:
    steps = _int8_steps(graph)
    scratch = max((_cortex_m_scratch(graph, step) for step in steps), default=0)
    # Helium keeps the sum of each row of a dense layer's weights.
    rows = sum(graph.shape(step.inputs[1])[0] for step in steps if step.name == "FULLY_CONNECTED")
    return _rounded_up(scratch + 4 * rows + _bookkeeping(graph), 1024)


def extra_on_esp32s3(graph: LiteGraph) -> int:
    scratch = max((_esp32s3_scratch(graph, step) for step in _int8_steps(graph)), default=0)
    return _rounded_up(scratch + _bookkeeping(graph), 1024)


def _most_alive(graph: LiteGraph) -> int:
    """The most bytes of computed tensors that are needed at one time."""
    last_read = {tensor: step for step in graph.steps for tensor in step.inputs}
    alive = set(graph.subgraph.inputs)
    most = 0
    for step in graph.steps:
        alive.update(step.outputs)
        most = max(most, sum(graph.size_in_bytes(tensor) for tensor in alive))
        alive -= {tensor for tensor in step.inputs if last_read[tensor] is step}
    return most


def estimate(graph: LiteGraph) -> int:
    """A generous arena for the reference kernels, where Micro is not there to measure it."""
    kept = 256 * len(graph.steps) + 64 * len(graph.tensors)
    for step in graph.steps:
        if step.name in (*_CONVOLUTIONS, "FULLY_CONNECTED"):  # A multiplier and a shift a channel.
            kept += 8 * graph.shape(step.outputs[0])[-1]
        elif step.name == "BATCH_MATMUL":  # Transposed copies.
            kept += sum(graph.size_in_bytes(tensor) for tensor in step.inputs)
    # Tensors cannot be packed without gaps.
    return _rounded_up(kept + math.ceil(1.5 * _most_alive(graph)), 1024)
