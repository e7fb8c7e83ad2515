"""Errors for input that a model cannot take, and warnings for input that it does not expect."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from timm.models import register_notrace_function
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..errors import DomainShiftWarning

# Bicubic resizing overshoots 0..1 by less than this.
_OVERSHOOT = 0.25


def contract_mismatches(contract: Contract, input_size: Sequence[int]) -> list[str]:
    """How images of this shape differ from those that the weights were trained on."""
    trained = contract.preprocessing
    channels, height, width = input_size
    messages = []
    if channels != trained.channels:
        messages.append(
            f"channels: {contract.name} was trained on {trained.channels} and gets {channels}."
        )
    scale = max(height, width) / max(trained.size)
    if not 0.5 < scale < 2:
        messages.append(
            f"scale: {contract.name} was trained at {trained.size[0]}×{trained.size[1]} pixels "
            f"and gets {height}×{width}."
        )
    return messages


def range_problem(low: float, high: float) -> str | None:
    """What is wrong with pixel values that should lie in 0..1."""
    span = f"range: the pixel values span {low:.3g}..{high:.3g} where 0..1 is expected"
    if low < -_OVERSHOOT:
        return f"{span}, so they look already normalised. Leave out your own normalisation."
    if high > 1 + _OVERSHOOT:
        return f"{span}, so they look like 0..255. Divide them by 255."
    return None


def _input_problem(low: float, high: float, expected: Preprocessing) -> str | None:
    """What is wrong with a batch of this range, which should have been normalised as expected."""
    cfg = expected.to_cfg()
    mean = cfg["mean"]
    std = cfg["std"]
    if set(mean) == {0} and set(std) == {1}:
        return range_problem(low, high)
    darkest = -max(mean) / min(std)
    if low >= darkest and high > 5 / min(std):
        return (
            f"range: the input spans {low:.3g}..{high:.3g}, so it looks like 0..255. "
            f"Scale it to 0..1, then normalise with mean {mean} and std {std}."
        )
    return None


@register_notrace_function
def require_images(x: Tensor, channels: int, min_size: int) -> Tensor:
    if x.dim() != 4:
        raise ValueError(f"Expected a batch of N×C×H×W images, got {x.dim()} dimensions.")
    if x.shape[1] != channels:
        raise ValueError(
            f"The model takes {channels} input channel(s), got {x.shape[1]}; "
            "convert the images or set in_chans."
        )
    if x.shape[2] < min_size or x.shape[3] < min_size:
        raise ValueError(
            f"An image of {x.shape[2]}×{x.shape[3]} is too small; "
            f"each side needs {min_size} pixels."
        )
    return x


torch.fx.wrap("require_images")


class InputGuard(nn.Module):
    """Checks the shape of every batch, and the values of the first one after `watch`.

    Args:
        channels: Those that the model takes.
        min_size: The shortest side that it takes.
        clips: Whether to clip the input to 0..1. timm's transform applies a model's black and
            white levels, but cannot clip what lies beyond them.
    """

    clips = False  # For the guards inside estimators that earlier releases pickled.

    def __init__(self, channels: int, min_size: int, clips: bool = False) -> None:
        super().__init__()
        self.channels = channels
        self.min_size = min_size
        self.clips = clips
        self.takes_rgb = False  # transformers' pipeline makes every image RGB.
        self.expected: Preprocessing | None = None

    def watch(self, expected: Preprocessing | None) -> None:
        self.expected = expected

    @torch.jit.unused
    def _inspect(self, x: Tensor) -> None:
        if torch.compiler.is_compiling() or self.expected is None:
            return
        if type(x) is not Tensor or torch.jit.is_tracing():
            return
        expected = self.expected
        self.expected = None
        with suppress(RuntimeError):  # Meta tensors, empty batches and vmap have no values to read.
            low, high = x.detach().aminmax()
            problem = _input_problem(float(low), float(high), expected)
            if problem:
                warnings.warn(problem, DomainShiftWarning, stacklevel=2)

    @torch.jit.unused
    def _clipped(self, x: Tensor) -> Tensor:
        """An export clips for itself where it must, with an operator that every runtime has."""
        return x.clamp(0, 1) if self.clips and not torch.compiler.is_exporting() else x

    def forward(self, x: Tensor) -> Tensor:
        if self.takes_rgb and self.channels == 1 and x.dim() == 4 and x.shape[1] == 3:
            # As Pillow makes an image grey.
            x = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
        x = require_images(x, self.channels, self.min_size)
        if not torch.jit.is_scripting():
            self._inspect(x)
            x = self._clipped(x)
        return x
