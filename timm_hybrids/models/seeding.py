"""Random numbers of our own for building and training, so that the caller's stay as they are."""

import operator
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TAKE_GENERATOR = {
    torch.rand,
    torch.randn,
    torch.randint,
    torch.randperm,
    torch.bernoulli,
    torch.normal,
    torch.multinomial,
    Tensor.uniform_,
    Tensor.normal_,
    Tensor.random_,
    Tensor.exponential_,
    Tensor.bernoulli_,
    Tensor.bernoulli,
    Tensor.multinomial,
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.kaiming_uniform_,
}
# These take no generator in every supported torch, so an empty tensor is filled in their place.
_FILL_FOR = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_}
_CHANNEL_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d)


class _ThreadState(threading.local):
    depth = 0  # How many `seeded` contexts this thread is in.


_thread = _ThreadState()


def written_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` in plain operations."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = (query * scale) @ key.mT

    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return F.dropout(scores.softmax(-1), dropout_p) @ value


def _device_of_call(args: tuple[object, ...], kwargs: dict[str, Any]) -> torch.device:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            return argument.device
    # The default device, if none is named.
    return torch.empty(0, device=kwargs.get("device")).device


def _attention_dropout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """The `dropout_p` in a call of `F.scaled_dot_product_attention`."""
    return args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)


class _Seeded(TorchFunctionMode):
    """Gives each of torch's random functions a generator, one for each device."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __enter__(self) -> Self:
        _thread.depth += 1
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        _thread.depth -= 1
        super().__exit__(*error)

    def generator(self, device: torch.device) -> torch.Generator:
        if device.type == "meta":
            device = torch.device("cpu")
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self.generators[device]

    def dropout(
        self, x: Tensor, mask_shape: tuple[int, ...], p: float, training: bool, inplace: bool
    ) -> Tensor:
        if not training or not p:
            return x
        kept_share = 1 - p
        mask = x.new_empty(mask_shape).bernoulli_(kept_share, generator=self.generator(x.device))
        if kept_share:
            mask.div_(kept_share)
        return x.mul_(mask) if inplace else x * mask

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _TAKE_GENERATOR and kwargs.get("generator") is None:
            generator = self.generator(_device_of_call(args, kwargs))
            return func(*args, **(kwargs | {"generator": generator}))
        if func in _FILL_FOR and "generator" not in kwargs:
            result = torch.empty_like(*args, **kwargs)
            _FILL_FOR[func](result.detach(), generator=self.generator(result.device))
            return result
        if func is F.dropout:
            x = args[0]
            return self.dropout(x, x.shape, **kwargs)
        if func in _CHANNEL_DROPOUTS:
            x = args[0]
            one_draw_a_channel = (*x.shape[:2], *[1] * (x.ndim - 2))
            return self.dropout(x, one_draw_a_channel, **kwargs)
        if func is F.scaled_dot_product_attention and _attention_dropout(args, kwargs):
            with self:  # The fused kernels take no generator.
                return written_out_attention(*args, **kwargs)
        return func(*args, **kwargs)


def seeded(seed: SupportsIndex | None = None) -> AbstractContextManager[object]:
    """Inside, this thread's initialisation, dropout and drop path draw from their own generators.

    Entering the same object again goes on with its numbers. Without a seed, an enclosing `seeded`
    stays in charge, and where there is none the seed is 0.
    """
    if seed is not None:
        return _Seeded(operator.index(seed))
    return nullcontext() if _thread.depth else _Seeded(0)
