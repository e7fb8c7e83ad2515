"""A faster copy of a model, for inference."""

from typing import Literal

import torch
from torch import Tensor, nn

from ..errors import HybridsError
from ..inference.process import torch_defaults
from ..models.packed import pack
from ..weights.provenance import origin_of, stamp
from .fuse import fused_copy


def _to_bfloat16(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].bfloat16(), *inputs[1:])


def _to_float32(
    _: nn.Module, _inputs: object, output: Tensor | list[Tensor]
) -> Tensor | list[Tensor]:
    return output.float() if isinstance(output, Tensor) else [part.float() for part in output]


def optimize(
    model: nn.Module, *, precision: Literal["fp32", "bf16"] = "fp32", compile: bool = False
) -> nn.Module:
    """A copy for inference, with norms folded and weights packed for the CPU.

    The outputs stay the same. The copy cannot be trained or saved. Layers that were altered, such
    as by LoRA, stay as they are.

    Args:
        model: Any timm model, which is left as it is.
        precision: "bf16" trades exactness for speed, and still takes and gives float32.
        compile: Apply `torch.compile` in place of the packing. It needs a C++ compiler.

    Example:
        >>> fast = optimize(timm.create_model("edgevit_nano_24", pretrained=True))
    """
    if precision not in ("fp32", "bf16"):
        raise HybridsError(
            f"precision must be 'fp32' or 'bf16', got {precision!r}; for int8, use export."
        )
    origin = origin_of(model)
    with torch_defaults():
        fast = fused_copy(model)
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
