"""Layers that keep their weights in oneDNN's own layout, and apply the activation in one kernel.

Stock layers repack their weights on every call, and linear layers go through a BLAS that is slow
on some CPUs. The ordinary weights stay, for other devices, for gradients, and for compilers and
exporters.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import GELU, ConvMlp, Mlp
from torch import Tensor, nn

from .ceit import LeFF
from .folding import is_plain
from .plain_cnn import ConvLayer
from .seeding import seeded


class _Chain(NamedTuple):
    """The names of a layer, of what stands between it and its activation, and of that."""

    layer: str
    norm: str | None
    activation: str


_CHAINS: dict[type, list[_Chain]] = {
    Mlp: [_Chain("fc1", None, "act")],
    ConvMlp: [_Chain("fc1", "norm", "act")],
    ConvLayer: [_Chain("conv", "bn", "act")],
    LeFF: [_Chain(f"conv{number}", f"bn{number}", f"act{number}") for number in (1, 2, 3)],
}


class _Packed(nn.Module):
    weight: Tensor
    activation = "none"
    _cache: tuple[object, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None}  # oneDNN's tensors cannot be copied.

    def _usable(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:
            return False
        is_plain_float = x.is_cpu and x.dtype == self.weight.dtype == torch.float32
        needs_gradient = x.requires_grad or self.weight.requires_grad
        in_autocast = torch.is_autocast_enabled("cpu")
        return is_plain_float and x.numel() > 0 and not needs_gradient and not in_autocast

    def _packed(self, x: Tensor) -> Tensor:
        weight = self.weight
        key = (x.shape, weight.data_ptr(), weight.is_inference() or weight._version)
        cache = self._cache  # Another thread may replace it meanwhile.
        if cache is None or cache[0] != key:
            cache = (key, self._pack(x))
            self._cache = cache
        return cache[1]

    def _pack(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _activation_arguments(self) -> tuple[str, list[float], str]:
        return self.activation, [], "none" if self.activation == "gelu" else ""

    def _activated(self, x: Tensor) -> Tensor:
        return x if self.activation == "none" else getattr(F, self.activation)(x)


class PackedLinear(_Packed, nn.Linear):
    def _pack(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, x.numel() // x.shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        if not self._usable(x):
            return self._activated(F.linear(x, self.weight, self.bias))
        return torch.ops.mkldnn._linear_pointwise(
            x, self._packed(x), self.bias, *self._activation_arguments()
        )


class PackedConv(_Packed, nn.Conv2d):
    def _geometry(self) -> tuple[object, ...]:
        return self.padding, self.stride, self.dilation, self.groups

    def _pack(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self._geometry(), x.shape)

    def forward(self, x: Tensor) -> Tensor:
        if not self._usable(x):
            return self._activated(self._conv_forward(x, self.weight, self.bias))
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(
            x, self._packed(x), self.bias, *self._geometry(), *self._activation_arguments()
        )


def _works() -> bool:
    """Whether this torch has oneDNN for x86, with private operators that still do what they did."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (torch.backends.mkldnn.is_available() and is_x86):
        return False
    x = torch.ones(1, 2, 2, 2, device="cpu", dtype=torch.float32)
    with seeded():
        linear = PackedLinear(2, 2, device="cpu", dtype=torch.float32).requires_grad_(False)
        conv = PackedConv(2, 2, 1, device="cpu", dtype=torch.float32).requires_grad_(False)
    try:
        actual = torch.cat([linear(x), conv(x)])
    except (AttributeError, RuntimeError, TypeError):
        return False
    expected = [F.linear(x, linear.weight, linear.bias), F.conv2d(x, conv.weight, conv.bias)]
    return torch.allclose(actual, torch.cat(expected), atol=1e-5)


def _kernel_name(activation: nn.Module) -> str | None:
    is_exact_gelu = isinstance(activation, nn.GELU) and activation.approximate == "none"
    if is_exact_gelu or isinstance(activation, GELU):
        return "gelu"
    return "relu" if is_plain(activation, nn.ReLU) else None


def _join_activation(module: nn.Module, chain: _Chain) -> None:
    layer = getattr(module, chain.layer)
    kernel = _kernel_name(getattr(module, chain.activation))
    are_adjacent = chain.norm is None or isinstance(getattr(module, chain.norm), nn.Identity)
    if isinstance(layer, _Packed) and kernel and are_adjacent:
        layer.activation = kernel
        setattr(module, chain.activation, nn.Identity())


def _is_plain_convolution(module: Any) -> bool:
    if not is_plain(module, nn.Conv2d):
        return False
    return module.padding_mode == "zeros" and not isinstance(module.padding, str)


def pack(model: nn.Module) -> None:
    """Switches a fused model's plain layers to their packed kinds, in place, if oneDNN is there."""
    if not _works():
        return
    for module in model.modules():
        if is_plain(module, nn.Linear):
            module.__class__ = PackedLinear
        elif _is_plain_convolution(module):
            module.__class__ = PackedConv
    for module in list(model.modules()):
        for chain in _CHAINS.get(type(module), ()):
            _join_activation(module, chain)
