"""What one forward pass gives, by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor

# The layer that the classifier reads.
HEAD_INPUT = "head input"
MOST_SUMMARIES = 4
WIDEST_HEAD_INPUT = 4096


@dataclass(frozen=True)
class ModelOutputs:
    """For a batch of N images.

    Args:
        output: What calling the model gives.
        layers: An N×D summary of each layer that was asked for.
        novelty: N scores, from a model that judges novelty itself.
        unfamiliar: N booleans, where there is a threshold for the novelty.
        map: N×H×W on a coarse grid, from a model that says where.
    """

    output: Tensor
    layers: Mapping[str, Tensor] = field(default_factory=dict)
    novelty: Tensor | None = None
    unfamiliar: Tensor | None = None
    map: Tensor | None = None


@runtime_checkable
class NamesItsOutputs(Protocol):
    """A model that gives all that `predict` needs in one forward pass."""

    # Those of "novelty" and "map" that it fills in.
    extra_outputs: tuple[str, ...]

    def novelty_layers(self) -> list[str]:
        """The layers in which unfamiliar images are best told."""

    def forward_outputs(self, x: Tensor, layers: Sequence[str] = ()) -> ModelOutputs: ...


def spread_layers(feature_maps: Sequence[str], head_width: int | None) -> list[str]:
    """A few feature maps at even steps from the first to the last, and the classifier's input."""
    count = min(len(feature_maps), MOST_SUMMARIES)
    step = (len(feature_maps) - 1) / max(1, count - 1)
    layers = [feature_maps[round(index * step)] for index in range(count)]
    # A very wide input is only those maps joined.
    if head_width is not None and (head_width <= WIDEST_HEAD_INPUT or not layers):
        layers.append(HEAD_INPUT)
    return layers
