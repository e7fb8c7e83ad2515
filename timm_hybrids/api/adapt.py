"""`adapt`: a pretrained backbone for small grey images, with its contract."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import timm
from timm.layers import to_2tuple
from torch import nn

from .. import _timm
from ..contracts import PHOTOS, Contract
from ..errors import DomainShiftWarning
from ..features.views import Pretrained
from ..hub.resolve import ModelLike, as_model
from ..models.adapter import RAW_GREY_24, grey_adapter
from ..models.guard import contract_mismatches
from ..models.pooling import Pool
from ..models.seeding import seeded
from ..training.trials import usual_cut
from ..weights.configs import sync_cfg
from ..weights.lineage import derive
from ..weights.provenance import stamp


def _adapter_contract(parent: Contract, num_classes: int, img_size: Sequence[int]) -> Contract:
    status = parent.status
    if status != "untrained" and num_classes:
        status = "new-head"
    elif status == "new-head":  # That head is left out.
        status = "trained"
    contract = derive(
        parent,
        preprocessing=RAW_GREY_24.for_input(size=img_size),
        num_classes=num_classes,
        labels=None,
        status=status,
    )
    return replace(contract, architecture="grey_adapter")


def _warn_of_differences(parent: Contract, img_size: Sequence[int], size: Sequence[int]) -> None:
    if parent.status == "untrained":
        message = f"{parent.name} is untrained, so these features are random; use pretrained=True."
        warnings.warn(message, stacklevel=3)
        return
    causes = contract_mismatches(parent, (1, *img_size))
    if parent.domain == PHOTOS:
        causes.append(f"domain: {parent.name} knows {PHOTOS}, not small grey images.")
    remedy = (
        f"The adapter resizes to {size[0]}×{size[1]} and repeats the channel; "
        "measure the result with `timm-hybrids probe`."
    )
    for cause in causes:
        warnings.warn(f"{cause} {remedy}", DomainShiftWarning, stacklevel=3)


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
    """A module in eval mode from grey images in 0..1 to embeddings, or to logits.

    Args:
        model: The backbone. A name or folder loads its pretrained weights; a model is copied and
            left unchanged.
        num_classes: The outputs of a linear head, which is random until you train it; 0 gives
            embeddings.
        img_size: The side of your images, or their height and width.
        size: What they are resized to: by default twice `img_size`, six patches for a ViT, and its
            own size for a backbone that was made for 64 pixels or fewer.
        depth: The feature level that is read; later layers are removed. By default the level of
            stride 8, a ViT's middle block, and the last level of a backbone for small images.
        pool: The side of the grid that this level is averaged to, "token" for the class token, or
            "model" for the backbone's own pooling after its last level.
        invert: Give the backbone `1 - x`.
        frozen: Keep the backbone's weights and BatchNorm statistics as they are, even after
            `.train()`.

    Example:
        >>> import torch
        >>> adapt("edgevit_nano_24", num_classes=5)(torch.rand(8, 1, 24, 24)).shape
        torch.Size([8, 5])
    """
    pretrained = Pretrained.of(as_model(model))
    parent = pretrained.contract
    sides = to_2tuple(img_size)
    usual = usual_cut(pretrained, max(sides))
    if depth is None:
        depth = -1 if pool == "model" else usual.depth
    args = {
        "backbone_mean": parent.preprocessing.mean,
        "backbone_std": parent.preprocessing.std,
        "size": to_2tuple(size or usual.size),
        "depth": depth,
        "pool": pool,
        "invert": invert,
        "frozen": frozen,
    }
    like = next(pretrained.model.parameters())
    backbone = pretrained.copy().to(like.device, like.dtype)
    backbone_args = timm.models.get_model_args(backbone)
    with seeded():
        adapter = grey_adapter(backbone=backbone, num_classes=num_classes, img_size=sides, **args)
    _timm.note_model_args(
        adapter, backbone=parent.architecture, backbone_args=backbone_args, **args
    )
    contract = _adapter_contract(parent, num_classes, sides)
    stamp(adapter, contract)
    sync_cfg(adapter.pretrained_cfg, contract)
    adapter.guard.watch(contract.preprocessing)
    _warn_of_differences(parent, sides, adapter.size)
    return adapter.eval()
