"""Exact rewrites for inference, which the modules' `fuse()` methods share."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

_PROBE_SIZE = (96, 96)  # For a CNN that states no input size.
Layer = TypeVar("Layer", bound=nn.Module)


def mark_fused(module: nn.Module) -> bool:
    """Mark a module as rewritten. Returns False if it already was."""
    was_fused = getattr(module, "is_fused", False)
    module.__dict__["is_fused"] = True
    return not was_fused


def is_fused(model: nn.Module) -> bool:
    return any(getattr(module, "is_fused", False) for module in model.modules())


def is_plain(module: nn.Module | None, *kinds: type[Layer]) -> TypeGuard[Layer]:
    """Whether a layer does what its weights say. A subclass, a wrapper or a hook need not."""
    if module is None or type(module) not in kinds:
        return False
    return not (module._forward_pre_hooks or module._forward_hooks)


def fold_into_previous(conv: nn.Conv2d, norm: nn.Module) -> nn.Module:
    """Fold a BatchNorm into the convolution before it. Returns what takes the norm's place."""
    if not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d, BatchNormAct2d)):
        return norm
    if norm.running_mean is None or norm.running_var is None:
        return norm
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    return getattr(norm, "act", nn.Identity())  # timm's BatchNormAct2d holds the activation too.


@torch.no_grad()
def absorb(layer: nn.Linear | nn.Conv2d, scale: Tensor, shift: Tensor) -> None:
    """Make `layer(x)` give what `layer(x * scale + shift)` gave.

    It is for linear layers and 1×1 convolutions only, since padding would not be shifted.
    """
    matrix = layer.weight.view(len(layer.weight), len(scale))
    bias = 0 if layer.bias is None else layer.bias
    layer.bias = nn.Parameter(matrix @ shift + bias)
    matrix *= scale


def fold_into_next(norm: nn.Module, conv: nn.Module | None) -> nn.Module:
    """Fold a BatchNorm into the 1×1 convolution after it. Returns what takes the norm's place."""
    if not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d)):
        return norm
    if norm.running_mean is None or norm.running_var is None:
        return norm
    weight = 1 if norm.weight is None else norm.weight
    bias = 0 if norm.bias is None else norm.bias
    scale = (norm.running_var + norm.eps).rsqrt() * weight
    absorb(conv, scale, shift=bias - norm.running_mean * scale)
    return nn.Identity()


@torch.no_grad()
def fold_skip(conv: nn.Conv2d, times: int = 1) -> bool:
    """Make a depthwise `conv(x)` give `times * x + conv(x)`. Returns whether that could be done."""
    if not is_plain(conv, nn.Conv2d):
        return False
    height, width = conv.kernel_size
    conv.weight[:, 0, height // 2, width // 2] += times
    return True


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


class _NormCall(NamedTuple):
    feature_map: Tensor
    running_mean: Tensor


class _ReadTracker(TorchFunctionMode):
    """Notes what reads each tensor in a forward pass.

    torch.fx could tell too, but it patches the modules of every thread.
    """

    def __init__(self) -> None:
        super().__init__()
        self.read_counts: Counter[Tensor] = Counter()
        self.kernel_of_output: dict[Tensor, Tensor] = {}
        self.norm_calls: list[_NormCall] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if _tensors_in(result):  # Asking for a shape is no reading.
            self.read_counts.update(_tensors_in([args, kwargs]))
        if func is F.conv2d:
            self.kernel_of_output[result] = args[1]
        elif func is F.batch_norm:
            self.norm_calls.append(_NormCall(feature_map=args[0], running_mean=args[1]))
        return result


def _track_reads(cnn: nn.Module, first_conv: nn.Conv2d) -> _ReadTracker | None:
    """One pass over a blank image; None if the CNN takes other input."""
    size = getattr(cnn, "pretrained_cfg", {}).get("input_size", _PROBE_SIZE)[-2:]
    image = first_conv.weight.new_zeros(1, first_conv.in_channels, *size)
    try:
        with _ReadTracker() as tracker:
            outputs = cnn.eval()(image)
    except (RuntimeError, AssertionError, ValueError):
        return None
    tracker.read_counts.update(_tensors_in(outputs))  # The caller reads these.
    return tracker


@torch.no_grad()
def fold_cnn(cnn: nn.Module) -> None:
    """In a CNN that is not ours, fold each BatchNorm that alone reads a plain convolution."""
    conv_of_kernel = {}
    norm_name_of_mean = {}
    for name, layer in cnn.named_modules():
        if isinstance(layer, nn.Conv2d):
            conv_of_kernel[layer.weight] = layer
        elif isinstance(layer, nn.BatchNorm2d):
            norm_name_of_mean[layer.running_mean] = name
    if not conv_of_kernel or not norm_name_of_mean:
        return
    tracker = _track_reads(cnn, first_conv=next(iter(conv_of_kernel.values())))
    if tracker is None:
        return

    for feature_map, mean in tracker.norm_calls:
        kernel = tracker.kernel_of_output.get(feature_map)
        if kernel not in conv_of_kernel or mean not in norm_name_of_mean:
            continue
        if all(tracker.read_counts[tensor] == 1 for tensor in (feature_map, kernel, mean)):
            name = norm_name_of_mean[mean]
            replacement = fold_into_previous(conv_of_kernel[kernel], cnn.get_submodule(name))
            cnn.set_submodule(name, replacement)
