"""Exact rewrites of a fused model for int8 and for runtimes without a fast attention operator."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..models.edgevit import PositionEncoded
from ..models.folding import fold_skip


@torch.no_grad()
def unfold_skips(model: nn.Module) -> None:
    """Take the skip back out of each position encoding, so that it can be int8 while the residual stream is not."""
    for module in model.modules():
        if isinstance(module, PositionEncoded) and module.skip_folded:
            fold_skip(module.pos_embed, -1)
            module.skip_folded = False


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **rest: Any
) -> Tensor:
    """Two products and a softmax. The exporters' own spelling adds copies and guards against masked rows."""
    if attn_mask is not None or is_causal or rest.get("enable_gqa"):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **rest)
    return (q * (rest.get("scale") or 1 / math.sqrt(q.shape[-1])) @ k.mT).softmax(-1) @ v
