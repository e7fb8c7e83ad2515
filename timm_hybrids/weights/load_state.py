"""Puts tensors into a model. Only the head, the channel count and the position grid may differ."""

import math
import warnings
from collections.abc import Mapping

from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ..errors import HybridsError, option
from .alterations import head_keys, layer_names, mismatch, replaced_head
from .key_maps import Tensors
from .timm_types import PretrainedCfg, TimmModel


def _weight(tensors: Mapping[str, Tensor], layers: tuple[str, ...]) -> Tensor | None:
    return tensors.get(f"{layers[0]}.weight") if layers else None


def head_weight(tensors: Mapping[str, Tensor], cfg: PretrainedCfg) -> Tensor | None:
    return _weight(tensors, layer_names(cfg, "classifier"))


def input_weight(tensors: Mapping[str, Tensor], cfg: PretrainedCfg) -> Tensor | None:
    return _weight(tensors, layer_names(cfg, "first_conv"))


def input_channels(tensors: Mapping[str, Tensor], cfg: PretrainedCfg) -> int | None:
    """The channels that the tensors take, if their first layer is a convolution."""
    weight = input_weight(tensors, cfg)
    return weight.shape[1] if weight is not None and weight.ndim == 4 else None


def _with_channels(kernel: Tensor, channels: int) -> Tensor:
    kernel = kernel.float()
    if kernel.shape[1] == 3:
        return adapt_input_conv(channels, kernel)
    return kernel.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def square_side(positions: int) -> int:
    """The side of a position grid that is not the model's, and whose shape no file states."""
    side = math.isqrt(max(positions, 1))
    if side * side != positions:
        raise HybridsError(
            f"pos_embed has {positions} positions, which is no square grid; give --img-size H W."
        )
    warnings.warn(
        f"pos_embed has {positions} positions, which is not this model's own grid, and is taken as "
        f"a square of {side}×{side}. If the training images were not square, convert the file with "
        f"their size ({option('img_size')}).",
        stacklevel=2,
    )
    return side


def _resampled_positions(
    model: TimmModel, pos_embed: Tensor, trained_size: tuple[int, int]
) -> Tensor:
    """A position embedding that was learnt on images of `trained_size`, on the model's grid."""
    grid = tuple(model.patch_embed.grid_size)
    prefix_tokens = model.pos_embed.shape[1] - math.prod(grid)
    positions = pos_embed.shape[1] - prefix_tokens

    trained_grid = tuple(model.patch_embed.dynamic_feat_size(trained_size))
    if math.prod(trained_grid) != positions:  # A loose file does not state its size.
        if positions == math.prod(grid):
            return pos_embed
        side = square_side(positions)
        trained_grid = (side, side)
    if trained_grid == grid:
        return pos_embed
    return resample_abs_pos_embed(
        pos_embed.float(), list(grid), list(trained_grid), num_prefix_tokens=prefix_tokens
    )


def without_unread(model: nn.Module, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Leaves out the tensors of layers that were not built, since nothing would read them."""
    prefixes = []
    for path, module in model.named_modules():
        if hasattr(type(module), "unread_tensors"):
            prefixes += [f"{path}.{name}".removeprefix(".") for name in module.unread_tensors()]
    if not prefixes:
        return tensors
    state = model.state_dict()
    return {
        key: tensor
        for key, tensor in tensors.items()
        if key in state or not key.startswith(tuple(prefixes))
    }


def _head_fits(tensors: Tensors, state: Tensors, cfg: PretrainedCfg) -> bool:
    stored = head_weight(tensors, cfg)
    expected = head_weight(state, cfg)
    return stored is not None and expected is not None and stored.shape == expected.shape


def _keep_models_head(tensors: Tensors, state: Tensors, cfg: PretrainedCfg) -> None:
    cause = replaced_head(tensors, cfg)
    if cause:
        warnings.warn(f"{cause}, so it is left out.", stacklevel=3)
    for key in head_keys(tensors, cfg):
        del tensors[key]
    for key in head_keys(state, cfg):
        tensors[key] = state[key]


def _adapt_channels(tensors: Tensors, state: Tensors, cfg: PretrainedCfg) -> None:
    stored = input_channels(tensors, cfg)
    expected = input_channels(state, cfg)
    if stored and expected and stored != expected:
        key = f"{layer_names(cfg, 'first_conv')[0]}.weight"
        tensors[key] = _with_channels(tensors[key], expected)


def has_position_table(tensors: Mapping[str, Tensor]) -> bool:
    """Whether there is a position embedding with one row for each token."""
    return "pos_embed" in tensors and tensors["pos_embed"].ndim == 3


def load_into(
    model: TimmModel, tensors: Tensors, cfg: PretrainedCfg, trained_size: tuple[int, int]
) -> bool:
    """Load strictly, adapting what may differ. Returns whether the head came from the tensors."""
    state = model.state_dict()
    tensors = dict(without_unread(model, tensors))

    head_fits = _head_fits(tensors, state, cfg)
    if not head_fits:
        _keep_models_head(tensors, state, cfg)
    _adapt_channels(tensors, state, cfg)
    has_grid = hasattr(getattr(model, "patch_embed", None), "dynamic_feat_size")
    if has_grid and has_position_table(tensors) and has_position_table(state):
        tensors["pos_embed"] = _resampled_positions(model, tensors["pos_embed"], trained_size)

    problem = mismatch(state, tensors)
    if problem:
        raise HybridsError(f"The weights do not fit this {type(model).__name__}. {problem}")
    model.load_state_dict(state | tensors)
    return head_fits
