"""Exact rewrites for inference, which the modules' `fuse()` methods share."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

_PROBE_SIZE = 96, 96


def mark_fused(module: nn.Module) -> bool:
    """Mark a module as rewritten. Returns False if it already was."""
    fresh = not getattr(module, "is_fused", False)
    module.__dict__["is_fused"] = True
    return fresh


def is_fused(model: nn.Module) -> bool:
    return any(getattr(module, "is_fused", False) for module in model.modules())


def is_plain(module: nn.Module | None, *kinds: type) -> bool:
    """Whether a layer does what its weights say. A subclass, a LoRA wrapper or a pruning hook may do anything."""
    return (
        module is not None
        and type(module) in kinds
        and not (module._forward_pre_hooks or module._forward_hooks)
    )


def fold_into_previous(conv: Any, norm: Any) -> nn.Module:
    """Fold a BatchNorm into the convolution before it. Returns what takes the norm's place."""
    if (
        not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d, BatchNormAct2d))
        or norm.running_mean is None
    ):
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
def absorb(layer: Any, scale: Tensor, shift: Tensor) -> None:
    """Make `layer(x)` give what `layer(x * scale + shift)` gave. Padding would not be shifted, so 1×1 only."""
    matrix = layer.weight.view(len(layer.weight), len(scale))
    layer.bias = nn.Parameter(matrix @ shift + (0 if layer.bias is None else layer.bias))
    matrix *= scale


def fold_into_next(norm: Any, conv: nn.Module | None) -> nn.Module:
    """Fold a BatchNorm into the 1×1 convolution after it. Returns what takes the norm's place."""
    if (
        not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d))
        or norm.running_mean is None
    ):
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


def _tensors(value: Any) -> list[Tensor]:
    parts = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return (
        [value]
        if isinstance(value, Tensor)
        else [tensor for part in parts for tensor in _tensors(part)]
    )


class _Reads(TorchFunctionMode):
    """Notes who reads each tensor in a forward pass. torch.fx could tell too, but it patches every thread's modules."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()
        self.kernels: dict[Tensor, Tensor] = {}
        self.normed: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if _tensors(result):  # Asking for a shape is no reading.
            self.counts.update(_tensors([args, kwargs]))
        if func is F.conv2d:
            self.kernels[result] = args[1]
        elif func is F.batch_norm:
            self.normed.append(args[:2])
        return result


@torch.no_grad()
def fold_cnn(cnn: nn.Module) -> None:
    """Fold each BatchNorm that is the only reader of a plain convolution, in a CNN that we did not write."""
    convs = {layer.weight: layer for layer in cnn.modules() if isinstance(layer, nn.Conv2d)}
    norms = {
        layer.running_mean: name
        for name, layer in cnn.named_modules()
        if isinstance(layer, nn.BatchNorm2d)
    }
    if not convs or not norms:
        return
    first = next(iter(convs.values()))
    size = getattr(cnn, "pretrained_cfg", {}).get("input_size", _PROBE_SIZE)[-2:]
    image = first.weight.new_zeros(1, first.in_channels, *size)
    try:
        with _Reads() as reads:
            outputs = cnn.eval()(image)
    except (RuntimeError, AssertionError, ValueError):  # It takes other input, and stays as it is.
        return
    reads.counts.update(_tensors(outputs))
    for grid, mean in reads.normed:
        kernel = reads.kernels.get(grid)
        if (
            kernel in convs
            and mean in norms
            and all(reads.counts[part] == 1 for part in (grid, kernel, mean))
        ):
            cnn.set_submodule(
                norms[mean], fold_into_previous(convs[kernel], cnn.get_submodule(norms[mean]))
            )
