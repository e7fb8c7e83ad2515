"""Building a model for its shapes alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FILLS = {
    *(Tensor.uniform_, Tensor.normal_, Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_),
    *(nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_),
}


class _WithoutFills(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs or {})


@contextmanager
def shapes_only() -> Iterator[None]:
    """The meta device, where initialising weights does nothing and would still take most of the time."""
    with torch.device("meta"), _WithoutFills():
        yield
