"""Exact rewrites for inference, which the modules' `fuse()` methods share."""

import math
from contextlib import suppress
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from . import pooling

# What code raises when fx gives it a proxy in a tensor's place.
_UNTRACEABLE = (ValueError, TypeError, RuntimeError, AssertionError, AttributeError, LookupError, NameError)


def mark_fused(module: nn.Module) -> bool:
    """Mark a module as rewritten. Returns False if it already was."""
    fresh = not getattr(module, "is_fused", False)
    module.__dict__["is_fused"] = True
    return fresh


def is_fused(model: nn.Module) -> bool:
    return any(getattr(module, "is_fused", False) for module in model.modules())


def is_plain(module: nn.Module | None, *kinds: type) -> bool:
    """Whether a layer does what its weights say. A subclass, a LoRA wrapper or a pruning hook may do anything."""
    return module is not None and type(module) in kinds and not (module._forward_pre_hooks or module._forward_hooks)


def fold_into_previous(conv: Any, norm: Any) -> nn.Module:
    """Fold a BatchNorm into the convolution before it. Returns what takes the norm's place."""
    if not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d, BatchNormAct2d)) or norm.running_mean is None:
        return norm
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return getattr(norm, "act", nn.Identity())  # timm's BatchNormAct2d holds the activation too.


@torch.no_grad()
def absorb(layer: Any, scale: Tensor, shift: Tensor) -> None:
    """Make `layer(x)` give what `layer(x * scale + shift)` gave. Padding would not be shifted, so 1×1 only."""
    matrix = layer.weight.view(len(layer.weight), len(scale))
    layer.bias = nn.Parameter(matrix @ shift + (0 if layer.bias is None else layer.bias))
    matrix *= scale


def fold_into_next(norm: Any, conv: nn.Module | None) -> nn.Module:
    """Fold a BatchNorm into the 1×1 convolution after it. Returns what takes the norm's place."""
    if not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d)) or norm.running_mean is None:
        return norm
    scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    absorb(conv, scale, (0 if norm.bias is None else norm.bias) - norm.running_mean * scale)
    return nn.Identity()


@torch.no_grad()
def fold_skip(conv: nn.Conv2d, times: int = 1) -> bool:
    """Make a depthwise `conv(x)` give `times * x + conv(x)`. Returns whether that could be done."""
    if plain := is_plain(conv, nn.Conv2d):
        conv.weight[:, 0, conv.kernel_size[0] // 2, conv.kernel_size[1] // 2] += times
    return plain


class _Tracer(torch.fx.Tracer):
    def __init__(self) -> None:
        super().__init__(autowrap_modules=(math, pooling))  # type: ignore[arg-type]  # Pooling branches on the device.

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)


def fold_cnn(cnn: nn.Module) -> None:
    """Fold each BatchNorm that is the only reader of a plain convolution, in a CNN that we did not write."""
    calls: list[torch.fx.Node] = []
    with suppress(*_UNTRACEABLE):  # Such a backbone stays as it is.
        calls = [node for node in _Tracer().trace(cnn).nodes if node.op == "call_module"]
    targets = [node.target for node in calls]
    for node in calls:
        conv = cnn.get_submodule(str(node.target))
        if type(conv) is not nn.Conv2d or len(node.users) != 1:
            continue
        (reader,) = node.users
        if reader.op == "call_module" and targets.count(node.target) == targets.count(reader.target) == 1:
            cnn.set_submodule(str(reader.target), fold_into_previous(conv, cnn.get_submodule(str(reader.target))))
