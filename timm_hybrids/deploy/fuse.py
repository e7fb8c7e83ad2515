"""A copy of a model with every exact rewrite applied, in stock layers."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ..errors import HybridsError
from ..hub.resolve import is_ours
from ..inference.run import evaluating, relative_error
from ..models.folding import fold_cnn, is_fused, mark_fused
from ..weights.provenance import bare

# What timm's `reparameterize_model` calls. The first returns a replacement, and the others work in place.
_METHODS = ("fuse", "reparameterize", "switch_to_deploy")


def frozen_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses tensors that autograd made, such as pruned weights and the attention biases that LeViT caches.
    held = [value for module in model.modules() for value in vars(module).values()]
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    memo = {
        id(value): value.detach().clone()
        for value in held
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return deepcopy(model, memo).eval().requires_grad_(False)


def _method(module: nn.Module) -> str | None:
    return next((name for name in _METHODS if hasattr(type(module), name)), None)


def _written_here(module: nn.Module) -> bool:
    return type(module).__module__.startswith("timm_hybrids.")


def _rewrite(module: nn.Module, classifier: Any, foreign: bool) -> None:
    for name, child in module.named_children():
        # Some of timm's models lose `get_classifier` when their head is fused.
        spared = not _written_here(child) and (
            not foreign or any(part is classifier for part in child.modules())
        )
        if (method := _method(child)) and not spared:
            replacement = getattr(child, method)()
            if method == "fuse":
                setattr(module, name, replacement)
        _rewrite(getattr(module, name), classifier, foreign)


@torch.no_grad()
def _rewritten(model: Any, foreign: bool) -> nn.Module:
    copy: Any = frozen_copy(model)
    _rewrite(copy, copy.get_classifier() if hasattr(copy, "get_classifier") else None, foreign)
    if not is_ours(model.pretrained_cfg.get("architecture", "")) and not is_fused(copy):
        fold_cnn(copy)
    return copy.eval().requires_grad_(False)


def _same_function(first: nn.Module, second: nn.Module) -> bool:
    shape = timm.models.get_model_input_config(first)["input_size"]
    x = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0)).to(
        next(first.parameters())
    )
    with evaluating(first), evaluating(second):
        expected, actual = first(x), second(x)
    pairs = (
        [(actual, expected)] if isinstance(expected, Tensor) else zip(actual, expected, strict=True)
    )
    return all(relative_error(*pair) < 1e-3 for pair in pairs)


def fused_copy(model: nn.Module) -> nn.Module:
    model = bare(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise HybridsError(
            "The model is on the meta device, so it has no weights; load them first."
        )
    fused = None
    if any(_method(module) and not _written_here(module) for module in model.modules()):
        # timm's own rewrites assume the layers that timm built: they fail on another norm, and drop LoRA in silence.
        with suppress(
            AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError
        ):
            trial = _rewritten(model, foreign=True)
            if _same_function(frozen_copy(model), trial):
                fused = (
                    trial.train().eval()
                )  # Changing mode empties the caches that the trial filled.
    if fused is None:
        fused = _rewritten(model, foreign=False)
    mark_fused(fused)
    return fused
