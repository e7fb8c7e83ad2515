"""Running a model over images, without leaving a trace on it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.preprocess import batch_size, normalize
from ..errors import HybridsError, first_line, option

Device = str | torch.device | None


def pick_device(device: Device) -> torch.device:
    """A device that works here. None is the CPU, and "auto" a GPU where there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device="cpu" if device is None else device)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = first_line(error).partition(". ")[0].rstrip(".")
        raise HybridsError(f"{option('device', str(device))} cannot be used: {cause}. Try cpu or auto.") from error
    return probe.device


def on_device(model: nn.Module, device: Device) -> nn.Module:
    """The model if it is there already or no device is named; otherwise a copy, so that the caller's stays put."""
    if device is None or (target := pick_device(device)) == next(model.parameters()).device:
        return model
    return copy.deepcopy(model).to(target)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(mode for _, mode in modes):  # Switching takes as long as a small batch.
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            if module.training != mode:
                module.training = mode


def logits(model: nn.Module, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """The model's outputs, as float32 on the CPU, for bytes or for floats in 0..1."""
    like = next(model.parameters())
    with evaluating(model):
        batches = images.split(batch_size(images.shape[1:]))
        return torch.cat([model(normalize(batch, preprocessing).to(like)).float().cpu() for batch in batches])


def require_input(name: str, model: nn.Module, input_size: Sequence[int]) -> None:
    """A one-line error if the model cannot take images of this shape."""
    try:
        with evaluating(model):
            model(torch.zeros(1, *input_size))
    except (ValueError, RuntimeError, AssertionError) as error:
        raise HybridsError(f"{name} cannot take {'×'.join(map(str, input_size))}: {first_line(error)}") from error


def accuracy(scores: Tensor, targets: Tensor) -> float:
    return int((scores.argmax(1) == targets).sum()) / len(targets)


def sample_images(preprocessing: Preprocessing, count: int = 2) -> Tensor:
    """Seeded noise in 0..1, for checking that two models are one function."""
    return torch.rand(count, *preprocessing.input_size, generator=torch.Generator().manual_seed(count))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the outputs' size where that is above 1. NaN counts as infinite."""
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
    return float(error.nan_to_num(torch.inf))
