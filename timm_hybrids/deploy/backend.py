"""What the back ends have in common. Each is a module with NAME, EXTRA, PACKAGES, `write` and `Runtime`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from .resize import Resize

Outputs = tuple[Tensor, ...]
Runtime = Callable[[Tensor], Outputs]


@dataclass(frozen=True)
class Job:
    """What to write. `model` is fused, may be changed, and gives one tensor for each name in `outputs`."""

    model: nn.Module
    example: Tensor  # Two inputs or more, which hold the lowest and the highest value that a pixel can have.
    outputs: tuple[str, ...] = ("output",)
    metadata: Mapping[str, str] = field(default_factory=dict)
    calibration: Tensor | None = None  # With these inputs, the file is int8.
    budget: float | None = None  # The share of predictions that int8 may change.
    resize: Resize | None = None  # What makes the model's inputs of images of any size.
    for_micro: bool = False


@dataclass(frozen=True)
class Written:
    int8_layers: int
    layers: int  # Those that could have been int8.
    undelegated: tuple[str, ...] = ()
