"""Layers that keep their weights in oneDNN's own layout, and apply the activation inside the same kernel.

Stock layers repack their weights on every call, and linear layers go through a BLAS that is slow on some CPUs.
The ordinary weights stay, for other devices, for gradients, and for compilers and exporters.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GELU, ConvMlp, Mlp
from torch import Tensor, nn

from ..models.ceit import LeFF
from ..models.folding import is_plain
from ..models.plain_cnn import ConvLayer
from ..models.seeding import seeded

# A layer, what stands between it and its activation, and the activation.
_CHAINS: dict[type, list[tuple[str, str | None, str]]] = {
    Mlp: [("fc1", None, "act")],
    ConvMlp: [("fc1", "norm", "act")],
    ConvLayer: [("conv", "bn", "act")],
    LeFF: [(f"conv{number}", f"bn{number}", f"act{number}") for number in (1, 2, 3)],
}


class _Packed(nn.Module):
    weight: Tensor
    activation = "none"
    _cache: tuple[Any, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None}  # oneDNN's tensors cannot be copied.

    def _usable(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:
            return False
        plain = x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and x.numel() > 0
        return (
            plain
            and not x.requires_grad
            and not self.weight.requires_grad
            and not torch.is_autocast_enabled("cpu")
        )

    def _packed(self, x: Tensor) -> Tensor:
        weight = self.weight
        key = x.shape, weight.data_ptr(), weight.is_inference() or weight._version
        cache = self._cache
        if cache is None or cache[0] != key:
            cache = self._cache = key, self._pack(x)
        return cache[1]

    def _pack(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _activation(self) -> tuple[str, list[Any], str]:
        return self.activation, [], "none" if self.activation == "gelu" else ""

    def _finish(self, x: Tensor) -> Tensor:
        return x if self.activation == "none" else getattr(F, self.activation)(x)


class PackedLinear(_Packed, nn.Linear):
    def _pack(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, x.numel() // x.shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        if self._usable(x):
            return torch.ops.mkldnn._linear_pointwise(
                x, self._packed(x), self.bias, *self._activation()
            )
        return self._finish(F.linear(x, self.weight, self.bias))


class PackedConv(_Packed, nn.Conv2d):
    def _geometry(self) -> tuple[Any, ...]:
        return self.padding, self.stride, self.dilation, self.groups

    def _pack(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self._geometry(), x.shape)

    def forward(self, x: Tensor) -> Tensor:
        if self._usable(x):
            x = x.contiguous(memory_format=torch.channels_last)
            return torch.ops.mkldnn._convolution_pointwise(
                x, self._packed(x), self.bias, *self._geometry(), *self._activation()
            )
        return self._finish(self._conv_forward(x, self.weight, self.bias))


def _works() -> bool:
    """Whether this torch has oneDNN for x86, with operators that still do what they did: they are private."""
    if not (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    ):
        return False
    like: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}
    with seeded():
        x, layers = (
            torch.ones(1, 2, 2, 2, **like),
            (PackedLinear(2, 2, **like), PackedConv(2, 2, 1, **like)),
        )
    plains: tuple[Any, ...] = F.linear, F.conv2d
    for layer, plain in zip(layers, plains, strict=True):
        try:
            if not torch.allclose(
                layer.requires_grad_(False)(x), plain(x, layer.weight, layer.bias), atol=1e-5
            ):
                return False
        except (AttributeError, RuntimeError, TypeError):
            return False
    return True


def pack(model: nn.Module) -> None:
    """Switch a fused model's plain layers to their packed kinds, in place. Without oneDNN they stay as they are."""
    if not _works():
        return
    for module in model.modules():
        if is_plain(module, nn.Linear):
            module.__class__ = PackedLinear
        elif (
            is_plain(module, nn.Conv2d)
            and module.padding_mode == "zeros"
            and not isinstance(module.padding, str)
        ):
            module.__class__ = PackedConv
    for module in list(model.modules()):
        for layer_name, norm_name, act_name in _CHAINS.get(type(module), ()):
            layer, act = getattr(module, layer_name), getattr(module, act_name)
            between = getattr(module, norm_name) if norm_name else nn.Identity()
            if (
                isinstance(layer, _Packed)
                and (name := _kernel_name(act))
                and isinstance(between, nn.Identity)
            ):
                layer.activation = name
                setattr(module, act_name, nn.Identity())


def _kernel_name(act: nn.Module) -> str | None:
    if isinstance(act, GELU) or (isinstance(act, nn.GELU) and act.approximate == "none"):
        return "gelu"
    return "relu" if is_plain(act, nn.ReLU) else None
