"""Running a model over images, without leaving a trace on it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.preprocess import batch_size, normalize
from ..errors import HybridsError, first_line, option

Device = str | torch.device | None


def pick_device(device: Device) -> torch.device:
    """A device that works here. None is the CPU, and "auto" a GPU if there is one that can run."""
    if device == "auto":
        with suppress(
            HybridsError
        ):  # A GPU counts as available even where this torch has no kernels for it.
            if torch.cuda.is_available() or torch.backends.mps.is_available():
                return pick_device("cuda" if torch.cuda.is_available() else "mps")
        return torch.device("cpu")
    try:
        probe = torch.ones(1, device="cpu" if device is None else device).exp()
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = first_line(error).partition(". ")[0].rstrip(".")
        raise HybridsError(
            f"{option('device', str(device))} cannot be used: {cause}. Try cpu or auto."
        ) from error
    return probe.device


def _twin(value: Any, twins: dict[int, nn.Module]) -> Any:
    if isinstance(value, nn.Module):
        if id(value) in twins:
            return twins[id(value)]
        if isinstance(value, torch.jit.ScriptModule) or "forward" in vars(
            value
        ):  # Its code holds on to the original.
            return twins.setdefault(id(value), copy.deepcopy(value))
        twin = twins[id(value)] = object.__new__(type(value))
        vars(twin).update(
            {name: _twin(part, twins) for name, part in nn.Module.__getstate__(value).items()}
        )
        return twin
    if type(value) in (dict, OrderedDict):
        return type(value)(
            [(key, _twin(part, twins)) for key, part in value.items()] if value else ()
        )
    if type(value) in (list, tuple, set):
        return type(value)([_twin(part, twins) for part in value])
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _twin(value.__self__, twins))
    return value


def eval_view(model: nn.Module) -> nn.Module:
    """New modules in eval mode around the same weights. Hooks and modes set on them never reach the model."""
    return _twin(model, {}).eval()


def on_device(model: nn.Module, device: Device) -> nn.Module:
    """The model in eval mode on the device, or where it is if none is named. The caller's own stays as it is."""
    if device is None or (target := pick_device(device)) == next(model.parameters()).device:
        return eval_view(model)
    return copy.deepcopy(model).to(target).eval()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """No gradients. Run what this yields: the model if it is in eval mode, and otherwise its `eval_view`."""
    with torch.no_grad():
        yield eval_view(model) if any(module.training for module in model.modules()) else model


def logits(model: nn.Module, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """The model's outputs, as float32 on the CPU, for bytes or for floats in 0..1."""
    like = next(model.parameters())
    with evaluating(model) as ready:
        batches = images.split(batch_size(images.shape[1:]))
        return torch.cat(
            [ready(normalize(batch, preprocessing).to(like)).float().cpu() for batch in batches]
        )


def require_input(name: str, model: nn.Module, input_size: Sequence[int]) -> None:
    """A one-line error if the model cannot take images of this shape."""
    try:
        with evaluating(model) as ready:
            ready(next(model.parameters()).new_zeros(1, *input_size))
    except (ValueError, RuntimeError, AssertionError) as error:
        raise HybridsError(
            f"{name} cannot take {'×'.join(map(str, input_size))}: {first_line(error)}"
        ) from error


def accuracy(scores: Tensor, targets: Tensor) -> float:
    return int((scores.argmax(1) == targets).sum()) / len(targets)


def sample_images(preprocessing: Preprocessing, count: int = 2) -> Tensor:
    """Seeded noise in 0..1, for checking that two models are one function."""
    return torch.rand(
        count, *preprocessing.input_size, generator=torch.Generator().manual_seed(count)
    )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the outputs' size where that is above 1. NaN counts as infinite."""
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
    return float(error.nan_to_num(torch.inf))
