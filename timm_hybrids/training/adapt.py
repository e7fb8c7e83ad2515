"""`adapt`: a pretrained backbone for small grey images, with its contract."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import timm
from timm.layers import to_2tuple
from torch import nn

from .. import _timm
from ..contracts import PHOTOS, derive
from ..errors import DomainShiftWarning, HybridsError
from ..hub.resolve import Spec, open_model
from ..models.adapter import RAW_GREY_24, Adapter, Pool, grey_adapter, has_tokens
from ..models.guard import InputGuard, contract_mismatches
from ..weights.provenance import bare, origin_of, stamp, sync_cfg

# Up to this side, a backbone was made for small images and is used at its own size.
SMALL = 64


def levels(backbone: Any) -> list[dict[str, Any]]:
    if isinstance(backbone, Adapter) or not isinstance(getattr(backbone, "feature_info", None), list):
        raise HybridsError(f"A {type(backbone).__name__} lists no feature levels to cut at; pass a whole timm model.")
    return list(backbone.feature_info)


def patch_stride(backbone: Any) -> int:
    return int(levels(backbone)[-1]["reduction"])


def _defaults(backbone: Any, native: tuple[int, int], side: int) -> tuple[Any, int]:
    """The size and depth that did well in linear probes: a small enlargement, and a level near the middle."""
    count = len(levels(backbone))
    if max(native) <= SMALL:
        return native, count - 1
    if has_tokens(backbone):
        return 6 * patch_stride(backbone), count // 2
    return 2 * side, min(range(count), key=lambda depth: abs(levels(backbone)[depth]["reduction"] - 8))


def adapt(
    model: Spec | nn.Module,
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

    The images are resized to `size` and run through the backbone's feature levels up to `depth`. `pool` is the side
    of the grid that this level is averaged to, "token" for the class token, or "model" for the backbone's own
    pooling after its last level. A name loads pretrained weights; a model is copied and left unchanged.
    """
    backbone = deepcopy(bare(model)) if isinstance(model, nn.Module) else open_model(model)
    parent, sides = origin_of(backbone).contract, to_2tuple(img_size)
    known = parent.preprocessing
    default_size, default_depth = _defaults(backbone, known.size, max(sides))
    for module in backbone.modules():
        if isinstance(module, InputGuard):
            module.watch(None)
    backbone_args = timm.models.get_model_args(backbone)
    args: dict[str, Any] = {
        "backbone_mean": known.mean,
        "backbone_std": known.std,
        "size": to_2tuple(size or default_size),
        "depth": depth if depth is not None else -1 if pool == "model" else default_depth,
        "pool": pool,
        "invert": invert,
        "frozen": frozen,
    }
    adapter = grey_adapter(backbone=backbone, num_classes=num_classes, img_size=sides, **args)
    _timm.note_model_args(adapter, backbone=parent.architecture, backbone_args=backbone_args, **args)

    preprocessing = RAW_GREY_24.for_input(size=sides)
    status = "new-head" if num_classes and parent.status != "untrained" else parent.status
    status = "trained" if status == "new-head" and not num_classes else status
    contract = derive(parent, preprocessing=preprocessing, num_classes=num_classes, labels=None, status=status)
    contract = replace(contract, architecture="grey_adapter")
    stamp(adapter, contract)
    sync_cfg(adapter.pretrained_cfg, contract)
    adapter.guard.watch(preprocessing)

    if parent.status == "untrained":
        warnings.warn(f"{parent.name} is untrained, so these features are random; use pretrained=True.", stacklevel=2)
    else:
        causes = contract_mismatches(parent, (1, *sides))
        causes += [f"domain: {parent.name} knows {PHOTOS}, not small grey images."] * (parent.domain == PHOTOS)
        for cause in causes:
            mend = "The adapter resizes to {}×{} and repeats the channel;".format(*args["size"])
            warnings.warn(
                f"{cause} {mend} measure the result with `timm-hybrids probe`.", DomainShiftWarning, stacklevel=2
            )
    return adapter.eval()
