"""A copy of a model with every exact rewrite applied, in stock layers."""

from copy import deepcopy
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ..errors import HybridsError
from ..hub.resolve import is_ours
from ..inference.run import evaluating, relative_error
from ..models.folding import fold_cnn, is_fused, is_plain, mark_fused
from ..weights.provenance import bare

# What timm's `reparameterize_model` calls. The first returns a replacement; the others do not.
_METHODS = ("fuse", "reparameterize", "switch_to_deploy")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


def frozen_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses tensors that autograd made, such as pruned weights and LeViT's cached biases.
    held = [value for module in model.modules() for value in vars(module).values()]
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    computed = [value for value in held if isinstance(value, Tensor) and not value.is_leaf]
    copies = {id(tensor): tensor.detach().clone() for tensor in computed}
    return deepcopy(model, copies).eval().requires_grad_(False)


def _rewriting_method(module: nn.Module) -> str | None:
    return next((name for name in _METHODS if hasattr(type(module), name)), None)


def _written_here(module: nn.Module) -> bool:
    return type(module).__module__.startswith("timm_hybrids.")


def _is_stock(name: str, layer: nn.Module) -> bool:
    """Whether a layer is as timm's rewrites expect: not wrapped or hooked, nor another norm."""
    kind = type(layer)
    if not kind.__module__.startswith(("timm.", "torch.nn.modules.")) or not is_plain(layer, kind):
        return False
    if isinstance(layer, _BATCH_NORMS):
        return layer.affine and layer.track_running_stats
    is_leaf = next(layer.children(), None) is None
    another_norm = is_leaf and "Norm" in kind.__name__
    return not another_norm and name.rpartition(".")[2] != "bn"


def _timm_can_rewrite(module: nn.Module, classifier: nn.Module | None) -> bool:
    """timm's rewrites fail on another norm or on a second call, and drop LoRA in silence."""
    layers = dict(module.named_modules())
    # Some of timm's models lose `get_classifier` when their head is fused.
    if any(layer is classifier for layer in layers.values()):
        return False
    has_norms = any(isinstance(layer, _BATCH_NORMS) for layer in layers.values())
    return has_norms and all(_is_stock(name, layer) for name, layer in layers.items())


def _rewrite(module: nn.Module, classifier: nn.Module | None, timms_too: bool) -> None:
    for name, child in module.named_children():
        method = _rewriting_method(child)
        if method and (_written_here(child) or timms_too and _timm_can_rewrite(child, classifier)):
            replacement = getattr(child, method)()
            if method == "fuse":
                setattr(module, name, replacement)
        _rewrite(getattr(module, name), classifier, timms_too)


@torch.no_grad()
def _rewritten(model: Any, *, timms_too: bool) -> nn.Module:
    copy: Any = frozen_copy(model)
    classifier = copy.get_classifier() if hasattr(copy, "get_classifier") else None
    _rewrite(copy, classifier, timms_too)
    if not is_ours(model.pretrained_cfg.get("architecture", "")) and not is_fused(copy):
        fold_cnn(copy)
    return copy.eval().requires_grad_(False)


def _same_function(first: nn.Module, second: nn.Module) -> bool:
    shape = timm.models.get_model_input_config(first)["input_size"]
    image = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    image = image.to(next(first.parameters()))
    with evaluating(first), evaluating(second):
        expected = first(image)
        actual = second(image)
    if isinstance(expected, Tensor):
        return relative_error(actual, expected) < 1e-3
    return all(relative_error(*pair) < 1e-3 for pair in zip(actual, expected, strict=True))


def _with_timms_rewrites(model: nn.Module) -> nn.Module | None:
    """None if timm has no rewrite for this model, or if its rewrites change the output."""
    if not any(_rewriting_method(one) and not _written_here(one) for one in model.modules()):
        return None
    trial = _rewritten(model, timms_too=True)
    if not _same_function(frozen_copy(model), trial):
        return None
    return trial.train().eval()  # Changing mode empties the caches that the comparison filled.


def fused_copy(model: nn.Module) -> nn.Module:
    model = bare(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise HybridsError(
            "The model is on the meta device, so it has no weights; load them first."
        )
    fused = None if is_fused(model) else _with_timms_rewrites(model)
    if fused is None:
        fused = _rewritten(model, timms_too=False)
    mark_fused(fused)
    return fused
