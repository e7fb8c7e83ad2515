"""Running a model over images, without leaving a trace on it."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.preprocess import batch_size, normalize
from ..errors import HybridsError, first_line, option

Device = str | torch.device | None
_DEVICE_ERRORS = (RuntimeError, AssertionError, ImportError, TypeError)


def _tried(device: str | torch.device) -> torch.device:
    """A GPU counts as available even where this torch has no kernels for it, so one is run."""
    result = torch.ones(1, device=device).exp()
    result.cpu()
    return result.device


def _cause(error: BaseException) -> str:
    return first_line(error).partition(". ")[0].rstrip(".")


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        gpu = "cuda"
    elif torch.backends.mps.is_available():
        gpu = "mps"
    else:
        return torch.device("cpu")
    try:
        return _tried(gpu)
    except _DEVICE_ERRORS as error:
        message = f"The GPU ({gpu}) cannot be used, so this runs on the CPU: {_cause(error)}."
        warnings.warn(message, stacklevel=4)
        return torch.device("cpu")


def pick_device(device: Device) -> torch.device:
    """A device that works here. None is the CPU, and "auto" a GPU if there is one that can run."""
    if device == "auto":
        return _best_device()
    try:
        return _tried("cpu" if device is None else device)
    except _DEVICE_ERRORS as error:
        raise HybridsError(
            f"{option('device', str(device))} cannot be used: {_cause(error)}. Try cpu or auto."
        ) from error


def _module_twin(module: nn.Module, twins: dict[int, nn.Module]) -> nn.Module:
    if id(module) in twins:
        return twins[id(module)]
    if isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module):
        twins[id(module)] = copy.deepcopy(module)  # Its code holds on to the original.
        return twins[id(module)]
    twin = object.__new__(type(module))
    twins[id(module)] = twin
    for name, part in nn.Module.__getstate__(module).items():
        vars(twin)[name] = _twin(part, twins)
    return twin


def _twin(value: Any, twins: dict[int, nn.Module]) -> Any:
    """A copy of modules and their containers, which shares tensors and all else."""
    if isinstance(value, nn.Module):
        return _module_twin(value, twins)
    if type(value) in (dict, OrderedDict):
        items = [(key, _twin(part, twins)) for key, part in value.items()] if value else ()
        return type(value)(items)
    if type(value) in (list, tuple, set):
        return type(value)([_twin(part, twins) for part in value])
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _module_twin(value.__self__, twins))
    return value


def eval_view(model: nn.Module) -> nn.Module:
    """New modules in eval mode around the same weights. Hooks on them never reach the model."""
    return _module_twin(model, {}).eval()


def on_device(model: nn.Module, device: Device) -> nn.Module:
    """The model in eval mode on the device, or where it is if none is named.

    The caller's own stays as it is.
    """
    present = next(model.parameters()).device
    target = present if device is None else pick_device(device)
    return eval_view(model) if target == present else copy.deepcopy(model).to(target).eval()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """No gradients. Run what this yields: the model if it is in eval mode, or its `eval_view`."""
    with torch.no_grad():
        yield eval_view(model) if any(module.training for module in model.modules()) else model


def logits(model: nn.Module, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """The model's outputs, as float32 on the CPU, for bytes or for floats in 0..1."""
    like = next(model.parameters())
    parts = []
    with evaluating(model) as ready:
        for batch in images.split(batch_size(images.shape[1:])):
            parts.append(ready(normalize(batch, preprocessing).to(like)).float().cpu())
    return torch.cat(parts)


def require_input(name: str, model: nn.Module, input_size: Sequence[int]) -> None:
    """A one-line error if the model cannot take images of this shape."""
    try:
        with evaluating(model) as ready:
            ready(next(model.parameters()).new_zeros(1, *input_size))
    except (ValueError, RuntimeError, AssertionError) as error:
        shape = "×".join(map(str, input_size))
        raise HybridsError(f"{name} cannot take {shape}: {first_line(error)}") from error


def accuracy(scores: Tensor, targets: Tensor) -> float:
    return int((scores.argmax(1) == targets).sum()) / len(targets)


def sample_images(preprocessing: Preprocessing, count: int = 2) -> Tensor:
    """Seeded noise in 0..1, for checking that two models are one function."""
    generator = torch.Generator().manual_seed(count)
    return torch.rand(count, *preprocessing.input_size, generator=generator)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the outputs' size where that is above 1.

    NaN counts as infinite.
    """
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
    return float(error.nan_to_num(torch.inf))
