"""Gives each channel a scale of its own for free, by moving it into the weights on either side.

A byte tensor has one step for all channels, so a few wide channels would leave the narrow ones
only a few levels. Dividing a channel where it is written and multiplying it where it is read
changes nothing in float, as long as only ReLU, sums and pooling lie between (arXiv 1906.04721).
How the range is shared with the weights is from arXiv 2211.10438.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from .graph import (
    RELUS,
    WeightLayer,
    aten,
    by_channel,
    groups_of,
    module_at,
    nodes_of,
    readers,
    run_watched,
    weight_and_bias,
)

_SUMS = (aten.add.Tensor, aten.add_.Tensor)
_PASS_A_SCALE_ON = (*RELUS, *_SUMS, aten.max_pool2d.default, aten.avg_pool2d.default)
_ACTIVATIONS_SHARE = 0.5
_LEAST_PEAK = 0.02  # A channel that these images leave silent may not stay so.


@dataclass(frozen=True)
class _Stream:
    """The layers round tensors that must be scaled together, as the sums of a ResNet stage must."""

    writers: list[WeightLayer | nn.LayerNorm]
    readers: list[WeightLayer]


def _stream_at(model: fx.GraphModule, start: fx.Node, visited: set[fx.Node]) -> _Stream | None:
    """The stream that a layer writes to. None if it cannot be scaled, or was visited before."""
    stream = _Stream(writers=[], readers=[])
    adds_a_number = False
    pending = [start]
    while pending:
        node = pending.pop()
        if node in visited:
            continue
        visited.add(node)
        if node.target in _PASS_A_SCALE_ON:
            pending += node.all_input_nodes
        else:
            stream.writers.append(module_at(model, node))
        if node.target in _SUMS and not all(isinstance(term, fx.Node) for term in node.args):
            adds_a_number = True
        for reader in readers(node):
            if reader.target in _PASS_A_SCALE_ON:
                pending.append(reader)
            else:
                stream.readers.append(module_at(model, reader))
    return stream if not adds_a_number and _shares_channels(stream) else None


def _shares_channels(stream: _Stream) -> bool:
    """Whether only layers touch the stream, and all of them take the same axis for its channels."""
    if not stream.readers:
        return False
    on_maps = all(isinstance(layer, nn.Conv2d) for layer in stream.writers + stream.readers)
    writes_tokens = all(isinstance(layer, nn.LayerNorm | nn.Linear) for layer in stream.writers)
    reads_tokens = all(isinstance(layer, nn.Linear) for layer in stream.readers)
    if not on_maps and not (writes_tokens and reads_tokens):
        return False
    return len({len(layer.weight) for layer in stream.writers}) == 1


def _by_input(layer: WeightLayer) -> Tensor:
    """A view of the weights as groups × outputs × inputs × taps."""
    groups = groups_of(layer)
    return layer.weight.view(groups, len(layer.weight) // groups, layer.weight.shape[1], -1)


def _weight_peaks(layer: WeightLayer) -> Tensor:
    """How much of its rows' range each input channel uses."""
    weights = _by_input(layer).abs()
    row_peaks = weights.amax((2, 3), keepdim=True).clamp(min=1e-20)
    return (weights / row_peaks).amax((1, 3)).flatten()


def _rescale(stream: _Stream, input_peaks: dict[nn.Module, Tensor]) -> None:
    activations = torch.stack([input_peaks[layer] for layer in stream.readers]).amax(0)
    activations = activations / activations.max().clamp(min=1e-20)
    activations = activations.clamp(min=_LEAST_PEAK)
    weights = torch.stack([_weight_peaks(layer) for layer in stream.readers]).amax(0)
    weights = weights.clamp(min=_LEAST_PEAK)
    scale = activations**_ACTIVATIONS_SHARE / weights ** (1 - _ACTIVATIONS_SHARE)
    for writer in stream.writers:
        weight, bias = weight_and_bias(writer)
        weight.div_(scale.view(-1, *[1] * (weight.ndim - 1)))
        bias.div_(scale)
    for reader in stream.readers:
        _by_input(reader).mul_(scale.view(groups_of(reader), 1, -1, 1))


@torch.no_grad()
def equalize(model: fx.GraphModule, images: Tensor) -> None:
    visited: set[fx.Node] = set()
    streams = []
    for node, _ in nodes_of(model, WeightLayer | nn.LayerNorm):
        stream = _stream_at(model, node, visited)
        if stream is not None:
            streams.append(stream)
    input_peaks: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, x: Tensor, _: Tensor) -> None:
        peak = by_channel(layer, x).abs().amax(0)
        input_peaks[layer] = torch.maximum(peak, input_peaks.get(layer, peak))

    run_watched(model, images, [layer for stream in streams for layer in stream.readers], observe)
    for stream in streams:
        _rescale(stream, input_peaks)
