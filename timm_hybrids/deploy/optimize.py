"""A faster copy of a model, for inference."""

from copy import deepcopy
from typing import Any, Literal

import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from ..errors import HybridsError
from ..hub.resolve import is_ours
from ..models.folding import fold_cnn, is_fused, mark_fused
from ..weights.provenance import bare, origin_of, stamp
from .packed import pack


def fused_copy(model: nn.Module) -> nn.Module:
    """Every exact rewrite, in stock layers."""
    model = deepcopy(bare(model)).eval()
    reparameterize_model(model, inplace=True)
    if not is_fused(model) and not is_ours(origin_of(model).contract.architecture):
        fold_cnn(model)
    mark_fused(model)
    return model.eval().requires_grad_(False)


def _to_bfloat16(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].bfloat16(), *inputs[1:])


def _to_float32(_: nn.Module, __: Any, output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) else [part.float() for part in output]


def optimize(model: nn.Module, *, precision: Literal["fp32", "bf16"] = "fp32", compile: bool = False) -> nn.Module:
    """A copy for inference, with norms folded and weights packed for the CPU. The outputs stay the same.

    `precision="bf16"` trades exactness for speed, and still takes and gives float32. `compile` applies
    `torch.compile`, which needs a C++ compiler. The copy cannot be trained or saved.
    """
    if precision not in ("fp32", "bf16"):
        raise HybridsError(
            f"precision must be 'fp32' or 'bf16', got {precision!r}; for int8, use `timm-hybrids export`."
        )
    origin = origin_of(model)
    fast: Any = fused_copy(model)
    fast.to(memory_format=torch.channels_last)
    if precision == "bf16":
        fast.bfloat16()
        fast.register_forward_pre_hook(_to_bfloat16)
        fast.register_forward_hook(_to_float32)
    elif not compile:
        pack(fast)
    stamp(fast, origin.contract, origin.reference)
    if compile:
        fast.compile()
    return fast
