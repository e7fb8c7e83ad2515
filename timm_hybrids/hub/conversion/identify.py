"""What the shapes of a checkpoint's tensors say about the model that they came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import HybridsError, option
from ...models import ARCHITECTURES
from ...models.skeleton import shapes_only
from ...weights.alterations import mismatch
from ...weights.key_maps import Tensors
from ...weights.load_state import (
    has_position_table,
    head_weight,
    input_channels,
    input_weight,
    square_side,
)
from ...weights.timm_types import PretrainedCfg, TimmModel
from ..resolve import create, pretrained_cfg_of

# With this share of tensors in common, a checkpoint is taken for an altered architecture.
_NEARLY_THE_SAME = 0.6


def _skeleton(name: str, args: Mapping[str, object]) -> TimmModel:
    with shapes_only():
        return create(name, **args)


def arguments_in_shapes(tensors: Mapping[str, Tensor], cfg: PretrainedCfg) -> dict[str, int]:
    """The classes and the channels, as constructor arguments."""
    head = head_weight(tensors, cfg)
    args = {"num_classes": 0 if head is None else len(head)}
    channels = input_channels(tensors, cfg)
    if channels:
        args["in_chans"] = channels
    return args


def size_in_shapes(
    name: str, args: Mapping[str, object], tensors: Mapping[str, Tensor]
) -> tuple[int, int] | None:
    """The image size that the position embedding was made for, unless it is the architecture's."""
    if not has_position_table(tensors):
        return None
    model = _skeleton(name, args)
    if getattr(model, "pos_embed", None) is None:
        return None
    extra_positions = tensors["pos_embed"].shape[1] - model.pos_embed.shape[1]
    if extra_positions == 0:
        return None
    grid_side = square_side(model.patch_embed.num_patches + extra_positions)
    side = grid_side * model.patch_embed.feat_ratio()
    return side, side


@dataclass(frozen=True)
class _Candidate:
    """One of our architectures, beside a checkpoint.

    Args:
        name: The architecture.
        state: Its tensors, which hold no values.
        overlap: The share of all tensors that both have, by name and shape.
        same_grid: Whether their position embeddings have one shape.
    """

    name: str
    state: Tensors
    overlap: float
    same_grid: bool


def _shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    """Less those that may be absent, or may differ with the image size."""
    return {
        (key, tensor.shape)
        for key, tensor in tensors.items()
        if not key.endswith(("_tracked", "pos_embed"))
    }


def _candidate(name: str, tensors: Mapping[str, Tensor]) -> _Candidate | None:
    cfg = pretrained_cfg_of(name)
    if input_weight(tensors, cfg) is None:
        return None
    state = _skeleton(name, arguments_in_shapes(tensors, cfg)).state_dict()
    stored_shapes = _shapes(tensors)
    model_shapes = _shapes(state)
    both_have_grid = "pos_embed" in state and "pos_embed" in tensors
    return _Candidate(
        name=name,
        state=state,
        overlap=len(stored_shapes & model_shapes) / len(stored_shapes | model_shapes),
        same_grid=both_have_grid and state["pos_embed"].shape == tensors["pos_embed"].shape,
    )


def architecture_of(tensors: Mapping[str, Tensor], file: str) -> str:
    """The one of ours that has exactly these tensors."""
    candidates = filter(None, (_candidate(name, tensors) for name in ARCHITECTURES))
    best = max(candidates, key=lambda each: (each.overlap, each.same_grid), default=None)
    if best is None or best.overlap < _NEARLY_THE_SAME:
        raise HybridsError(
            f"The tensors of {file} match no architecture of timm_hybrids; name one with "
            f"{option('model')} (timm's own count too) to load them or to see which keys differ."
        )
    if best.overlap < 1:
        raise HybridsError(
            f"{file} is nearly a {best.name}. {mismatch(best.state, tensors)} "
            f"If it was built with other arguments, give {option('model')} and those."
        )
    return best.name
