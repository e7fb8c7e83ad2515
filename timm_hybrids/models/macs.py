"""Counting multiply-accumulates and parameters."""

from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count


def _fused_attention(
    query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object
) -> int:
    return sdpa_flop_count(query, key, value)


def macs_of(work: Callable[[], object]) -> int:
    """The multiply-accumulates in its convolutions, linear layers and attention products."""
    # torch's counter has no rule for the CPU's fused attention.
    rules = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _fused_attention}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=rules) as counter:
        work()
    return counter.get_total_flops() // 2


def count_parameters(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
