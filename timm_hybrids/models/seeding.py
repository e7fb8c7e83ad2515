"""Random numbers of our own for building and training models, so that the caller's stay as they are."""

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
    *(
        torch.rand,
        torch.randn,
        torch.randint,
        torch.randperm,
        torch.bernoulli,
        torch.normal,
        torch.multinomial,
    ),
    *(
        Tensor.uniform_,
        Tensor.normal_,
        Tensor.random_,
        Tensor.exponential_,
        Tensor.bernoulli_,
        Tensor.bernoulli,
    ),
    *(Tensor.multinomial, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_),
}
_LIKE = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_}
_thread = threading.local()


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
        key, value = (
            part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value)
        )
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = (
            scores.masked_fill(~attn_mask, -torch.inf)
            if attn_mask.dtype == torch.bool
            else scores + attn_mask
        )
    return F.dropout(scores.softmax(-1), dropout_p) @ value


class _Seeded(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __enter__(self) -> Self:
        _thread.depth = getattr(_thread, "depth", 0) + 1
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _thread.depth -= 1
        super().__exit__(*error)

    def generator(self, device: torch.device) -> torch.Generator:
        device = torch.device("cpu") if device.type == "meta" else device
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self.generators[device]

    def dropout(
        self, x: Tensor, shape: tuple[int, ...], p: float, training: bool, inplace: bool
    ) -> Tensor:
        if not training or not p:
            return x
        mask = (
            x.new_empty(shape)
            .bernoulli_(1 - p, generator=self.generator(x.device))
            .div_(1 - p or 1)
        )
        return x.mul_(mask) if inplace else x * mask

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TAKE_GENERATOR and kwargs.get("generator") is None:
            given = next(
                (one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)), None
            )
            place = torch.empty(0, device=kwargs.get("device")) if given is None else given
            kwargs = kwargs | {"generator": self.generator(place.device)}
        elif func in _LIKE and "generator" not in kwargs:
            blank = torch.empty_like(*args, **kwargs)
            _LIKE[func](blank.detach(), generator=self.generator(blank.device))
            return blank
        elif func is F.dropout:
            return self.dropout(args[0], args[0].shape, **kwargs)
        elif func in (F.dropout1d, F.dropout2d, F.dropout3d):
            return self.dropout(args[0], (*args[0].shape[:2], *[1] * (args[0].ndim - 2)), **kwargs)
        elif func is F.scaled_dot_product_attention and kwargs.get(
            "dropout_p", args[4:] and args[4]
        ):
            with self:  # The fused kernels take no generator.
                return written_out_attention(*args, **kwargs)
        return func(*args, **kwargs)


def seeded(seed: SupportsIndex | None = None) -> AbstractContextManager[object]:
    """Inside, this thread's weight initialisation, dropout and drop path draw from generators of their own.

    Entering the same object again goes on with its numbers. Without a seed, an enclosing `seeded` stays in charge,
    and where there is none the seed is 0.
    """
    if seed is None:
        return nullcontext() if getattr(_thread, "depth", 0) else _Seeded(0)
    return _Seeded(operator.index(seed))
