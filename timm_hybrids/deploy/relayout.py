"""Exact rewrites of a fused model that suit ONNX Runtime's int8 kernels, which work channels-last."""

from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn

from ..models.edgevit import LocalAggregation, SparseAttention


class _Residual(nn.Module):
    """A position encoding with its skip unfolded, so that it can be int8 while the residual stream stays exact."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        conv.weight[:, 0, 1, 1] -= 1
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return (x.permute(0, 2, 3, 1) + self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@torch.no_grad()
def relayout(model: nn.Module) -> None:
    """Rewrite in place."""
    for module in list(model.modules()):
        if isinstance(module, LocalAggregation | SparseAttention):
            module.add_module("pos_embed", _Residual(module.pos_embed))
        if isinstance(module, Attention):
            module.fused_attn = False  # The exporter spells fused attention with two more copies of the keys.
    model.eval()
