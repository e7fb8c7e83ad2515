"""Puts tensors into a model. Only the head, the channel count and the position grid may differ."""

import warnings
from collections.abc import Mapping
from typing import Any

from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ..errors import HybridsError, option
from .alterations import head_keys, layer_names, mismatch, replaced_head
from .key_maps import Tensors


def _weight(tensors: Mapping[str, Tensor], layers: tuple[str, ...]) -> Tensor | None:
    return tensors.get(f"{layers[0]}.weight") if layers else None


def head_weight(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> Tensor | None:
    return _weight(tensors, layer_names(cfg, "classifier"))


def input_weight(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> Tensor | None:
    return _weight(tensors, layer_names(cfg, "first_conv"))


def _fit_channels(weight: Tensor, channels: int) -> Tensor:
    weight = weight.float()
    if weight.shape[1] == 3:
        return adapt_input_conv(channels, weight)
    return weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def square_side(positions: int) -> int:
    """The side of a position grid that is not the model's own, and whose shape the file does not state."""
    side, size = round(max(positions, 1) ** 0.5), option("img_size")
    if side * side != positions:
        raise HybridsError(
            f"pos_embed has {positions} positions, which is no square grid; give --img-size H W."
        )
    warnings.warn(
        f"pos_embed has {positions} positions, which is not this model's own grid, and is taken as a square of "
        f"{side}×{side}. If the training images were not square, convert the file with their size ({size}).",
        stacklevel=2,
    )
    return side


def _fit_positions(model: Any, table: Tensor, size: tuple[int, int]) -> Tensor:
    """Resample a position embedding that was learnt on images of `size`."""
    new = tuple(model.patch_embed.grid_size)
    prefix = model.pos_embed.shape[1] - new[0] * new[1]
    count, old = table.shape[1] - prefix, model.patch_embed.dynamic_feat_size(size)
    if old[0] * old[1] != count:  # A loose file does not state its size.
        old = new if count == new[0] * new[1] else (square_side(count),) * 2
    if tuple(old) == new:
        return table
    return resample_abs_pos_embed(table.float(), list(new), list(old), num_prefix_tokens=prefix)


def without_unread(model: nn.Module, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Leaves out the tensors of layers that were not built because nothing would read their output."""
    unread = tuple(
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules()
        if hasattr(type(module), "unread_tensors")
        for name in module.unread_tensors()
    )
    if not unread:
        return tensors
    own = model.state_dict()
    return {
        key: value for key, value in tensors.items() if key in own or not key.startswith(unread)
    }


def load_into(model: Any, tensors: Tensors, cfg: Mapping[str, Any], size: tuple[int, int]) -> bool:
    """Load strictly, adapting what may differ. Returns whether the head came from the tensors."""
    own, tensors = model.state_dict(), dict(without_unread(model, tensors))
    stored, wanted = head_weight(tensors, cfg), head_weight(own, cfg)
    has_head = stored is not None and wanted is not None and stored.shape == wanted.shape
    if not has_head:
        if cause := replaced_head(tensors, cfg):
            warnings.warn(f"{cause}, so it is left out.", stacklevel=2)
        for key in head_keys(tensors, cfg):
            del tensors[key]
        tensors |= {key: own[key] for key in head_keys(own, cfg)}
    stored, wanted = input_weight(tensors, cfg), input_weight(own, cfg)
    if (
        stored is not None
        and wanted is not None
        and stored.ndim == 4
        and stored.shape[1] != wanted.shape[1]
    ):
        tensors[f"{layer_names(cfg, 'first_conv')[0]}.weight"] = _fit_channels(
            stored, wanted.shape[1]
        )
    tables = [state.get("pos_embed") for state in (tensors, own)]
    has_grid = hasattr(getattr(model, "patch_embed", None), "dynamic_feat_size")
    if has_grid and all(table is not None and table.ndim == 3 for table in tables):
        tensors["pos_embed"] = _fit_positions(model, tensors["pos_embed"], size)
    if problem := mismatch(own, tensors):
        raise HybridsError(f"The weights do not fit this {type(model).__name__}. {problem}")
    model.load_state_dict(own | tensors)
    return has_head
