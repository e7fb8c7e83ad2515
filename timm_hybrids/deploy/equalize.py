"""Gives each channel a scale of its own at no cost in time, by moving it into the weights on either side.

A byte tensor has one step for all channels, so a few wide channels would leave the narrow ones only a few levels.
Dividing a channel where it is written and multiplying it where it is read changes nothing in float, as long as only
ReLU, sums and pooling lie between (arXiv 1906.04721; how the range is shared with the weights: arXiv 2211.10438).
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from .graph import RELUS, aten, module_at, nodes_of, run_watched

_SUMS = (aten.add.Tensor, aten.add_.Tensor)
_HOMOGENEOUS = (*RELUS, *_SUMS, aten.max_pool2d.default, aten.avg_pool2d.default)
_SHARE = 0.5


@dataclass
class _Stream:
    """Tensors whose channels must be scaled together, such as all the sums of one ResNet stage."""

    writers: list[Any] = field(default_factory=list)
    readers: list[Any] = field(default_factory=list)


def _stream_at(model: fx.GraphModule, start: fx.Node, seen: set[fx.Node]) -> _Stream | None:
    stream, pending, scalable = _Stream(), [start], True
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.target in _HOMOGENEOUS:
            pending += node.all_input_nodes
            scalable &= node.target not in _SUMS or all(
                isinstance(term, fx.Node) for term in node.args
            )
        else:
            stream.writers.append(module_at(model, node))
        for reader in node.users:
            if reader.target in _HOMOGENEOUS:
                pending.append(reader)
            else:
                stream.readers.append(module_at(model, reader))
    on_maps = all(isinstance(layer, nn.Conv2d) for layer in stream.writers + stream.readers)
    on_tokens = all(
        isinstance(layer, nn.LayerNorm | nn.Linear) for layer in stream.writers
    ) and all(isinstance(layer, nn.Linear) for layer in stream.readers)
    if scalable and stream.readers and (on_maps or on_tokens):
        return stream if len({len(layer.weight) for layer in stream.writers}) == 1 else None
    return None


def _by_input(layer: Any) -> Tensor:
    """A view of the weights as groups × outputs × inputs × taps."""
    groups = getattr(layer, "groups", 1)
    return layer.weight.view(groups, len(layer.weight) // groups, layer.weight.shape[1], -1)


def _weight_peaks(layer: Any) -> Tensor:
    """How much of its rows' range each input channel uses."""
    weights = _by_input(layer).abs()
    return (weights / weights.amax((2, 3), keepdim=True).clamp(min=1e-20)).amax((1, 3)).flatten()


@torch.no_grad()
def equalize(model: fx.GraphModule, images: Tensor) -> None:
    seen: set[fx.Node] = set()
    layers = nodes_of(model, nn.Conv2d | nn.Linear | nn.LayerNorm)
    streams = [stream for node, _ in layers if (stream := _stream_at(model, node, seen))]
    peaks: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, x: Tensor, _: Tensor) -> None:
        peak = x.movedim(1 if isinstance(layer, nn.Conv2d) else -1, -1).abs().flatten(0, -2).amax(0)
        peaks[layer] = torch.maximum(peak, peaks.get(layer, peak))

    run_watched(model, images, [layer for stream in streams for layer in stream.readers], observe)
    for stream in streams:
        activations = torch.stack([peaks[layer] for layer in stream.readers]).amax(0)
        weights = torch.stack([_weight_peaks(layer) for layer in stream.readers]).amax(0)
        # A channel that these images leave silent may not stay so.
        activations = (activations / activations.max().clamp(min=1e-20)).clamp(min=0.02)
        scale = activations**_SHARE / weights.clamp(min=0.02) ** (1 - _SHARE)
        for layer in stream.writers:
            layer.weight /= scale.view(-1, *[1] * (layer.weight.ndim - 1))
            layer.bias /= scale
        for layer in stream.readers:
            view = _by_input(layer)
            view *= scale.view(len(view), 1, -1, 1)
