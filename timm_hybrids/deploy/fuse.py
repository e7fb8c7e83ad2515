"""A copy of a model with every exact rewrite applied, in stock layers."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import HybridsError
from ..hub.resolve import is_ours
from ..models.folding import fold_cnn, is_fused, mark_fused
from ..weights.provenance import bare


def frozen_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses tensors that autograd made, such as pruned weights and the attention biases that LeViT caches.
    held = [value for module in model.modules() for value in vars(module).values()]
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    memo = {id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    return deepcopy(model, memo).eval().requires_grad_(False)


def _fuse_ours(module: nn.Module) -> None:
    """timm's own rewrites are left out: they assume the layers that timm built, and drop LoRA in silence."""
    for name, child in module.named_children():
        if type(child).__module__.startswith("timm_hybrids.") and hasattr(type(child), "fuse"):
            setattr(module, name, child.fuse())  # type: ignore[operator]
        _fuse_ours(getattr(module, name))


@torch.no_grad()
def fused_copy(model: nn.Module) -> nn.Module:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise HybridsError("The model is on the meta device, so it has no weights; load them first.")
    copy: Any = frozen_copy(bare(model))
    _fuse_ours(copy)
    if not is_ours(copy.pretrained_cfg.get("architecture", "")) and not is_fused(copy):
        fold_cnn(copy)
    mark_fused(copy)
    return copy.eval().requires_grad_(False)
