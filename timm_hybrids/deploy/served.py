"""The function that a file computes: what it does to its input, the model, and its outputs."""

from dataclasses import asdict, replace
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..inference.features import forward_embedding
from ..inference.predictor import Predictor
from .backend import InputScaling, OutputTensors

# How much of the preprocessing a file does itself.
BuiltIn = Literal["nothing", "normalization", "everything"]
_DIVISORS = {"8-bit": 255, "integer": 65535, "float": 1, None: 1}


def _divisor(how: Preprocessing) -> int:
    return _DIVISORS[how.pixel_type] if how.levels else 255


def _black_and_span(how: Preprocessing) -> tuple[float, float]:
    """Black, and the way from there to white, in pixel values over the divisor."""
    black, white = how.levels or (0, 255)
    return black / _divisor(how), (white - black) / _divisor(how)


def input_of(how: Preprocessing, built_in: BuiltIn) -> Preprocessing:
    """The preprocessing that makes `Served`'s input of decoded pixels."""
    if built_in == "nothing":
        low, high = how.value_range
        mean = tuple((one - low) / (high - low) for one in how.mean)
        std = tuple(one / (high - low) for one in how.std)
    else:
        black, span = _black_and_span(how) if built_in == "normalization" else (0.0, 1.0)
        mean = (-black / span,) * how.channels
        std = (1 / span,) * how.channels
    return replace(how, mean=mean, std=std, value_range=(0.0, 1.0))


def input_scaling(how: Preprocessing, built_in: BuiltIn) -> InputScaling:
    """For a file that does not resize. `mean` and `std` take up the black and white levels."""
    of_decoded = input_of(how, built_in)
    black, span = _black_and_span(how)
    return InputScaling(
        divisor=_divisor(how),
        # Adding zero turns -0.0 into 0.0.
        mean=tuple(round(black + span * one, 12) + 0.0 for one in of_decoded.mean),
        std=tuple(round(span * one, 12) for one in of_decoded.std),
    )


def left_to_the_caller(how: Preprocessing, built_in: BuiltIn) -> dict[str, object] | None:
    """The preprocessing that a file does not do, as timm's fields and a divisor."""
    if built_in == "everything":
        return None
    return how.to_cfg() | asdict(input_scaling(how, built_in))


def _affine(x: Tensor, scale: list[float], shift: list[float]) -> Tensor:
    if len(set(scale)) == len(set(shift)) == 1:
        return x * scale[0] + shift[0]
    return x * x.new_tensor(scale).view(-1, 1, 1) + x.new_tensor(shift).view(-1, 1, 1)


class Served(nn.Module):
    """Takes what `input_of` makes. Without a classifier, the output is what `embed` gives."""

    def __init__(self, model: nn.Module, contract: Contract, built_in: BuiltIn = "nothing") -> None:
        super().__init__()
        self.model = model
        self.built_in = built_in
        self.preprocessing = contract.preprocessing
        self.taps = () if contract.num_classes else contract.embedding
        self.output_names = model.output_names if isinstance(model, Predictor) else ("output",)
        self.eval()

    def _normalized(self, x: Tensor) -> Tensor:
        how = self.preprocessing
        given = input_of(how, self.built_in)
        wanted = input_of(how, "nothing")
        clips = how.levels and (how.clips or not how.levels_last) and self.built_in != "everything"
        if self.built_in == "nothing" and not clips:
            return x
        # First to black at 0 and white at `top`. ReLU6 is the clip that every runtime has.
        top = 6 if clips else 1
        if clips or set(given.mean) != {0} or set(given.std) != {1}:
            x = _affine(x, [top * std for std in given.std], [top * mean for mean in given.mean])
        if clips:
            x = F.relu6(x)
        shift = [-mean / std for mean, std in zip(wanted.mean, wanted.std, strict=True)]
        return _affine(x, [1 / top / std for std in wanted.std], shift)

    def forward(self, images: Tensor) -> OutputTensors:
        x = self._normalized(images)
        if not isinstance(self.model, Predictor):
            return (forward_embedding(self.model, x, self.taps) if self.taps else self.model(x),)
        output, *others = self.model(x)
        if self.taps:
            output = forward_embedding(self.model.model, x, self.taps)
        return output, *others
