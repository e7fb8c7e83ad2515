"""The hybrid ViT (Dosovitskiy et al., ICLR 2021, arXiv 2010.11929): each cell of a CNN's feature map is a token."""

import math
from collections.abc import Sequence
from typing import Any

import timm
from timm.models import register_model
from torch import nn

from .builder import build, make_cfgs
from .plain_cnn import conv_layers
from .tokens import TokenModel, last_blocks


class HybridViT(TokenModel):
    """Tokens come from the timm CNN named by `backbone`, or else from 3×3 convolutions of `stem_widths`.

    Other arguments are those of timm's VisionTransformer.
    """

    def __init__(
        self,
        backbone: str | None = None,
        backbone_stage: int = -1,
        stem_widths: Sequence[int] = (),
        stem_strides: Sequence[int] = (),
        stem_norm: bool = False,
        patch_size: int | tuple[int, int] = 1,
        in_chans: int = 3,
        device: Any = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        dd = {"device": device, "dtype": dtype}
        if backbone:
            cnn = timm.create_model(backbone, features_only=True, out_indices=[backbone_stage], in_chans=in_chans, **dd)
            stride = cnn.feature_info.reduction()[-1]
        elif stem_widths:
            cnn = nn.Sequential(*conv_layers(in_chans, stem_widths, stem_strides, stem_norm, **dd))
            stride = math.prod(stem_strides)
        else:
            cnn, stride = nn.Identity(), 1
        super().__init__(cnn, stride, patch_size=patch_size, in_chans=in_chans, **kwargs, **dd)


_STEM, _RESNET = {"first_conv": "patch_embed.backbone.0.conv"}, {"first_conv": "patch_embed.backbone.conv1"}
default_cfgs = make_cfgs(
    {
        "hybrid_vit_lab_24": _STEM,
        "hybrid_vit_lab_patch8_24": {"first_conv": "patch_embed.proj"},
        "hybrid_vit_r18_224": _RESNET,
        "hybrid_vit_r50_224": _RESNET,
        "hybrid_vit_nano_24": _STEM,
    },
    fixed_input_size=True,
    classifier="head",
    paper_ids="arXiv:2010.11929",
)
_LAB = dict(embed_dim=32, depth=1, num_heads=1, mlp_ratio=2.0, qkv_bias=False)
_GRAFT = dict(depth=2, class_token=False, global_pool="avg", final_norm=False)


def _create(variant: str, pretrained: bool, args: dict[str, Any]) -> HybridViT:
    return build(HybridViT, variant, pretrained, **last_blocks(args))


@register_model
def hybrid_vit_lab_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    return _create("hybrid_vit_lab_24", pretrained, _LAB | dict(stem_widths=(16, 32), stem_strides=(2, 2)) | kwargs)


@register_model
def hybrid_vit_lab_patch8_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    return _create("hybrid_vit_lab_patch8_24", pretrained, _LAB | dict(patch_size=8) | kwargs)


@register_model
def hybrid_vit_r18_224(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    args = dict(backbone="resnet18", embed_dim=512, num_heads=8)
    return _create("hybrid_vit_r18_224", pretrained, _GRAFT | args | kwargs)


@register_model
def hybrid_vit_r50_224(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    args = dict(backbone="resnet50", embed_dim=1024, num_heads=16)
    return _create("hybrid_vit_r50_224", pretrained, _GRAFT | args | kwargs)


@register_model
def hybrid_vit_nano_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    stem = dict(stem_widths=(32, 32, 64, 64, 96, 64), stem_strides=(1, 1, 2, 1, 2, 1), stem_norm=True)
    args = dict(patch_size=2, embed_dim=64, depth=3, num_heads=2, mlp_ratio=2.0)
    return _create("hybrid_vit_nano_24", pretrained, stem | args | kwargs)
