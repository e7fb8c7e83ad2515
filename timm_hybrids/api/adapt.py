"""`adapt`: a pretrained backbone for small grey images, with its contract."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import timm
from timm.layers import to_2tuple
from torch import nn

from .. import _timm
from ..contracts import PHOTOS, Contract, derive
from ..errors import DomainShiftWarning, HybridsError
from ..features.candidates import is_for_small_images
from ..features.views import Pretrained
from ..hub.resolve import ModelLike, as_model
from ..models.adapter import RAW_GREY_24, Pool, grey_adapter, has_tokens
from ..models.guard import contract_mismatches
from ..models.seeding import seeded
from ..weights.configs import sync_cfg
from ..weights.provenance import origin_of, stamp


def usual_cut(backbone: Any, side: int) -> tuple[tuple[int, int], int]:
    """The size and depth that did well in linear probes: a small enlargement, and a level near the middle."""
    opened = Pretrained.of(backbone)
    if not (strides := [level["reduction"] for level in opened.levels]):
        raise HybridsError(
            f"A {type(backbone).__name__} lists no feature levels to cut at; pass a whole timm model."
        )
    if is_for_small_images(opened):
        return opened.contract.preprocessing.size, len(strides) - 1
    if has_tokens(backbone):
        return to_2tuple(6 * strides[-1]), len(strides) // 2
    return to_2tuple(2 * side), min(range(len(strides)), key=lambda depth: abs(strides[depth] - 8))


def _make_adapter(backbone: Any, num_classes: int, img_size: tuple[int, int], **args: Any) -> Any:
    """An `Adapter` in eval mode around a copy of the backbone, with its contract. `args` are the `Adapter`'s."""
    parent, like = origin_of(backbone).contract, next(backbone.parameters())
    backbone = Pretrained(backbone, parent).copy().to(like.device, like.dtype)
    backbone_args = timm.models.get_model_args(backbone)
    args = {
        "backbone_mean": parent.preprocessing.mean,
        "backbone_std": parent.preprocessing.std,
        **args,
    }
    with seeded():
        adapter = grey_adapter(
            backbone=backbone, num_classes=num_classes, img_size=img_size, **args
        )
    _timm.note_model_args(
        adapter, backbone=parent.architecture, backbone_args=backbone_args, **args
    )

    preprocessing = RAW_GREY_24.for_input(size=img_size)
    status = "new-head" if num_classes and parent.status != "untrained" else parent.status
    status = "trained" if status == "new-head" and not num_classes else status
    contract = derive(
        parent, preprocessing=preprocessing, num_classes=num_classes, labels=None, status=status
    )
    contract = replace(contract, architecture="grey_adapter")
    stamp(adapter, contract)
    sync_cfg(adapter.pretrained_cfg, contract)
    adapter.guard.watch(preprocessing)
    return adapter.eval()


def _warn_of_differences(parent: Contract, sides: tuple[int, int], size: tuple[int, int]) -> None:
    if parent.status == "untrained":
        warnings.warn(
            f"{parent.name} is untrained, so these features are random; use pretrained=True.",
            stacklevel=3,
        )
        return
    causes = contract_mismatches(parent, (1, *sides))
    if parent.domain == PHOTOS:
        causes.append(f"domain: {parent.name} knows {PHOTOS}, not small grey images.")
    for cause in causes:
        remedy = "The adapter resizes to {}×{} and repeats the channel;".format(*size)
        warnings.warn(
            f"{cause} {remedy} measure the result with `timm-hybrids probe`.",
            DomainShiftWarning,
            stacklevel=3,
        )


def adapt(
    model: ModelLike,
    num_classes: int = 0,
    *,
    img_size: int | Sequence[int] = 24,
    size: int | Sequence[int] | None = None,
    depth: int | None = None,
    pool: Pool = 3,
    invert: bool = False,
    frozen: bool = True,
) -> nn.Module:
    """A module in eval mode from N×1×`img_size`×`img_size` in 0..1 to embeddings, or to logits with `num_classes`.

    Args:
        model: The backbone. A name or folder loads its pretrained weights; a model is copied and left unchanged.
        num_classes: The outputs of a linear head, which is random until you train it; 0 gives embeddings.
        img_size: The side of your images, or their height and width.
        size: What they are resized to: by default twice `img_size`, six patches for a ViT, and its own size for a
            backbone that was made for 64 pixels or fewer.
        depth: The feature level that is read; later layers are removed. By default the level of stride 8, a ViT's
            middle block, and the last level of a backbone for small images.
        pool: The side of the grid that this level is averaged to, "token" for the class token, or "model" for the
            backbone's own pooling after its last level.
        invert: Give the backbone `1 - x`.
        frozen: Keep the backbone's weights and BatchNorm statistics as they are, even after `.train()`.

    Example:
        >>> import torch
        >>> adapt("edgevit_nano_24", num_classes=5)(torch.rand(8, 1, 24, 24)).shape
        torch.Size([8, 5])
    """
    backbone, sides = as_model(model), to_2tuple(img_size)
    default_size, default_depth = usual_cut(backbone, max(sides))
    if depth is None:
        depth = -1 if pool == "model" else default_depth
    size = to_2tuple(size or default_size)
    cut = dict(size=size, depth=depth, pool=pool, invert=invert, frozen=frozen)
    adapter = _make_adapter(backbone, num_classes, sides, **cut)
    _warn_of_differences(origin_of(backbone).contract, sides, adapter.size)
    return adapter
