"""What the back ends have in common.

Each is a module with `NAME`, `require_packages`, `write` and a class `Runtime`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from torch import Tensor, nn

from ..errors import HybridsError
from .resize import Resize

OutputTensors = tuple[Tensor, ...]
Runtime = Callable[[Tensor], OutputTensors]


@dataclass(frozen=True)
class InputScaling:
    """A file's input is (pixel / divisor - mean) / std, with a mean and a std for each channel."""

    divisor: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Conversion:
    """What a back end is to write.

    Args:
        model: It is fused, may be changed, and gives one tensor for each of `output_names`.
        example: Two inputs or more, which hold the lowest and highest value that a pixel can have.
        output_names: The names of the file's outputs.
        metadata: Texts to store in the file.
        calibration: With these inputs, the file is int8.
        budget: The share of predictions that int8 may change. None if nothing is decided.
        cutoffs: The logit from which each output counts as true. Without them, the highest wins.
        float_head: Whether the last layer must stay in float, even in LiteRT.
        scaling: With it, a LiteRT file describes its input and `labels` as Android reads them.
        labels: The names of the first output's values.
        resize: What makes the model's input of images of any size.
        for_micro: Whether the file must run on a microcontroller.
    """

    model: nn.Module
    example: Tensor
    output_names: tuple[str, ...] = ("output",)
    metadata: Mapping[str, str] = field(default_factory=dict)
    calibration: Tensor | None = None
    budget: float | None = None
    cutoffs: tuple[float, ...] = ()
    float_head: bool = False
    scaling: InputScaling | None = None
    labels: tuple[str, ...] = ()
    resize: Resize | None = None
    for_micro: bool = False


@dataclass(frozen=True)
class Written:
    """What a back end wrote. `layers` counts those that could have been int8."""

    int8_layers: int
    layers: int
    undelegated: tuple[str, ...] = ()


def require_extra(extra: str, *packages: str) -> None:
    if not all(find_spec(package) for package in packages):
        raise HybridsError(
            f"This file needs the `{extra}` extra. In a clone of timm-hybrids, run "
            f'`pip install ".[{extra}]"`; with a wheel, run `pip install "FILE.whl[{extra}]"`.'
        )
