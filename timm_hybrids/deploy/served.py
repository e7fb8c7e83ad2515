"""The function that a file computes: what it does to its input, the model, and its outputs as a tuple."""

from dataclasses import replace
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..inference.features import forward_embedding
from ..inference.predictor import Predictor
from .backend import Outputs

BuiltIn = Literal["nothing", "normalization", "everything"]
_DIVISORS = {"8-bit": 255, "integer": 65535, "float": 1, None: 1}


def _divisor(how: Preprocessing) -> int:
    return _DIVISORS[how.pixel_type] if how.levels else 255


def _levels(how: Preprocessing) -> tuple[float, float]:
    """Black and the span up to white, in pixel values over the divisor."""
    black, white = how.levels or (0, 255)
    return black / _divisor(how), (white - black) / _divisor(how)


def input_of(how: Preprocessing, built_in: BuiltIn) -> Preprocessing:
    """The preprocessing that makes `Served`'s input of decoded pixels."""
    if built_in == "nothing":
        low, high = how.value_range
        mean = tuple((one - low) / (high - low) for one in how.mean)
        std = tuple(one / (high - low) for one in how.std)
    else:
        black, span = _levels(how) if built_in == "normalization" else (0.0, 1.0)
        mean, std = (-black / span,) * how.channels, (1 / span,) * how.channels
    return replace(how, mean=mean, std=std, value_range=(0.0, 1.0))


def left_to_the_caller(how: Preprocessing, built_in: BuiltIn) -> dict[str, object] | None:
    """As timm's fields. The input is (pixel / divisor - mean) / std, so `mean` and `std` take up the levels."""
    if built_in == "everything":
        return None
    takes, (black, span) = input_of(how, built_in), _levels(how)
    mean = [round(black + span * one, 12) + 0.0 for one in takes.mean]
    std = [round(span * one, 12) for one in takes.std]
    return how.to_cfg() | {"mean": mean, "std": std, "divisor": _divisor(how)}


def _affine(x: Tensor, scale: list[float], shift: list[float]) -> Tensor:
    if len(set(scale)) == len(set(shift)) == 1:
        return x * scale[0] + shift[0]
    return x * x.new_tensor(scale).view(-1, 1, 1) + x.new_tensor(shift).view(-1, 1, 1)


class Served(nn.Module):
    """Takes what `input_of` makes. Without a classifier, the output is what `embed` gives."""

    def __init__(self, model: nn.Module, contract: Contract, built_in: BuiltIn = "nothing") -> None:
        super().__init__()
        self.model, self.built_in, self.how = model, built_in, contract.preprocessing
        self.taps = () if contract.num_classes else contract.embedding
        self.outputs: tuple[str, ...] = (
            model.output_names if isinstance(model, Predictor) else ("output",)
        )
        self.eval()

    def _normalized(self, x: Tensor) -> Tensor:
        given, wanted = input_of(self.how, self.built_in), input_of(self.how, "nothing")
        shift = [-mean / std for mean, std in zip(wanted.mean, wanted.std, strict=True)]
        if self.how.levels and self.built_in != "everything":
            # Values beyond the levels are clipped, as in `predict`. ReLU6 is the clip that every runtime has.
            x = F.relu6(
                _affine(x, [6 * std for std in given.std], [6 * mean for mean in given.mean])
            )
            return _affine(x, [1 / 6 / std for std in wanted.std], shift)
        return (
            x if self.built_in == "nothing" else _affine(x, [1 / std for std in wanted.std], shift)
        )

    def forward(self, images: Tensor) -> Outputs:
        x = self._normalized(images)
        if not isinstance(self.model, Predictor):
            return (forward_embedding(self.model, x, self.taps) if self.taps else self.model(x),)
        output, *rest = self.model(x)
        return forward_embedding(self.model.model, x, self.taps) if self.taps else output, *rest
