"""Puts tensors into a model. Only the head, the channel count and the position grid may differ."""

from collections.abc import Mapping
from typing import Any

from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ..errors import HybridsError, some
from .key_maps import Tensors


def head_weight(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> Tensor | None:
    return tensors.get(f"{_names(cfg.get('classifier'), 'head')[0]}.weight")


def input_weight(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> Tensor | None:
    return tensors.get(f"{_names(cfg.get('first_conv'), '')[0]}.weight")


def _names(names: Any, default: str) -> tuple[str, ...]:
    return (names or default,) if not names or isinstance(names, str) else tuple(names)


def _fit_channels(weight: Tensor, channels: int) -> Tensor:
    weight = weight.float()
    if weight.shape[1] == 3:
        return adapt_input_conv(channels, weight)
    return weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def _fit_positions(model: Any, table: Tensor, size: tuple[int, int]) -> Tensor:
    """Resample a position embedding that was learnt on images of `size`."""
    prefix = model.num_prefix_tokens
    count, old = table.shape[1] - prefix, model.patch_embed.dynamic_feat_size(size)
    new = model.patch_embed.grid_size
    if old[0] * old[1] != count:  # A loose file does not state its size.
        side = round(count**0.5)
        old = new if count == new[0] * new[1] else (side, side)
    if old[0] * old[1] != count:
        raise HybridsError(f"pos_embed has {count} positions, which is no square grid; give the size with --img-size.")
    return resample_abs_pos_embed(table.float(), list(new), list(old), num_prefix_tokens=prefix)


def require_same_keys(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    own = model.state_dict()
    problems = {
        "missing": [key for key in own if key not in tensors and not key.endswith("num_batches_tracked")],
        "left over": [key for key in tensors if key not in own],
        "of another shape": [key for key in own if key in tensors and tensors[key].shape != own[key].shape],
    }
    if any(problems.values()):
        found = "; ".join(f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys)
        raise HybridsError(f"The weights do not fit this {type(model).__name__}. Tensors {found}.")


def load_into(model: Any, tensors: Tensors, cfg: Mapping[str, Any], size: tuple[int, int]) -> bool:
    """Load strictly, adapting what may differ. Returns whether the head came from the tensors."""
    own, tensors = model.state_dict(), dict(tensors)
    stored, wanted = head_weight(tensors, cfg), head_weight(own, cfg)
    has_head = stored is not None and wanted is not None and stored.shape == wanted.shape
    if not has_head:
        head = tuple(f"{name}." for name in _names(cfg.get("classifier"), "head"))
        tensors = {key: value for key, value in tensors.items() if not key.startswith(head)}
        tensors |= {key: value for key, value in own.items() if key.startswith(head)}
    stored, wanted = input_weight(tensors, cfg), input_weight(own, cfg)
    if stored is not None and wanted is not None and stored.ndim == 4 and stored.shape[1] != wanted.shape[1]:
        tensors[f"{_names(cfg['first_conv'], '')[0]}.weight"] = _fit_channels(stored, wanted.shape[1])
    positions = tensors.get("pos_embed")
    resizable = hasattr(getattr(model, "patch_embed", None), "grid") and "pos_embed" in own
    if resizable and positions is not None and positions.ndim == 3:
        tensors["pos_embed"] = _fit_positions(model, positions, size)
    require_same_keys(model, tensors)
    model.load_state_dict(own | tensors)
    return has_head
