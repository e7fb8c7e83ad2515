"""The hybrid ViT (Dosovitskiy et al., ICLR 2021, arXiv 2010.11929): each cell of a CNN's feature map is a token."""

import math
from collections.abc import Sequence
from typing import Any

import timm
from timm.models import register_model
from torch import Tensor, nn

from .. import _timm
from .builder import build, make_cfgs
from .plain_cnn import conv_layers
from .tokens import GridEmbed, TokenModel, last_blocks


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
            cnn = timm.create_model(
                backbone, features_only=True, out_indices=[backbone_stage], in_chans=in_chans, **dd
            )
            stride = cnn.feature_info.reduction()[-1]
        elif stem_widths:
            cnn = nn.Sequential(*conv_layers(in_chans, stem_widths, stem_strides, stem_norm, **dd))
            stride = math.prod(stem_strides)
        else:
            cnn, stride = nn.Identity(), 1
        super().__init__(cnn, stride, patch_size=patch_size, in_chans=in_chans, **kwargs, **dd)


class StagedEmbed(GridEmbed):
    def forward(self, x: Tensor, layers: list[Tensor] | None = None) -> Tensor:
        """Adds the output of each of the CNN's layers to `layers`, if that is given."""
        x = self.checked(x)
        if layers is None:
            return self.project(self.backbone(x))
        for layer in self.backbone:
            x = layer(x)
            layers.append(x)
        return self.project(x)


class StagedHybridViT(HybridViT):
    """A hybrid whose feature levels are the stages of its CNN, one for each resolution, and then its blocks.

    Args:
        **kwargs: Those of `HybridViT`, with `stem_widths` and without `backbone`.
    """

    embed_class = StagedEmbed

    def __init__(
        self, stem_widths: Sequence[int], stem_strides: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(None, stem_widths=stem_widths, stem_strides=stem_strides, **kwargs)
        self.stage_ends = [
            index for index, stride in enumerate([*stem_strides[1:], 2]) if stride > 1
        ]
        self.feature_info[:0] = [
            {
                "module": f"patch_embed.backbone.{end}",
                "num_chs": stem_widths[end],
                "reduction": math.prod(stem_strides[: end + 1]),
            }
            for end in self.stage_ends
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.patch_embed.__class__ = (
            StagedEmbed  # Estimators that release 0.2 pickled hold its base class.
        )

    def embed(self, x: Tensor, stages: list[Tensor]) -> Tensor:
        layers: list[Tensor] = []
        x = self.patch_embed(x, layers)
        stages.extend([layers[end] for end in self.stage_ends])
        return x

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Cut after a stage, the model's tokens are the cells of that stage's map."""
        take, last = _timm.feature_take_indices(len(self.stage_ends) + len(self.blocks), indices)
        del self.blocks[max(0, last + 1 - len(self.stage_ends)) :]
        if last < len(self.stage_ends):
            self.stage_ends = self.stage_ends[: last + 1]
            embed, width = self.patch_embed, self.feature_info[last]["num_chs"]
            embed.backbone = embed.backbone[: self.stage_ends[-1] + 1]
            embed.proj, embed.patch_size = nn.Identity(), (1, 1)
            self.pos_embed = self.cls_token = self.reg_token = None
            self.num_prefix_tokens, self.num_features, self.embed_dim, self.head_hidden_size = (
                0,
                width,
                width,
                width,
            )
            self.norm_pre, prune_norm, prune_head = nn.Identity(), True, True
        if prune_norm:
            self.norm = nn.Identity()
        if prune_head:
            self.fc_norm = nn.Identity()
            self.reset_classifier(0, "")
        return take


_STEM, _RESNET = (
    {"first_conv": "patch_embed.backbone.0.conv"},
    {"first_conv": "patch_embed.backbone.conv1"},
)
default_cfgs = make_cfgs(
    {
        "hybrid_vit_lab_24": _STEM,
        "hybrid_vit_lab_patch8_24": {"first_conv": "patch_embed.proj"},
        "hybrid_vit_r18_224": _RESNET,
        "hybrid_vit_r50_224": _RESNET,
        "hybrid_vit_nano_24": _STEM,
        "hybrid_vit_micro_24": _STEM,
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
    return _create(
        "hybrid_vit_lab_24",
        pretrained,
        _LAB | dict(stem_widths=(16, 32), stem_strides=(2, 2)) | kwargs,
    )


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
    stem = dict(
        stem_widths=(32, 32, 64, 64, 96, 64), stem_strides=(1, 1, 2, 1, 2, 1), stem_norm=True
    )
    args = dict(patch_size=2, embed_dim=64, depth=3, num_heads=2, mlp_ratio=2.0)
    return _create("hybrid_vit_nano_24", pretrained, stem | args | kwargs)


@register_model
def hybrid_vit_micro_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    stem = dict(stem_widths=(32, 64, 64, 128, 128), stem_strides=(1, 2, 1, 2, 1), stem_norm=True)
    args = dict(patch_size=2, embed_dim=192, depth=2, num_heads=4, mlp_ratio=2.0, out_indices=5)
    head = dict(class_token=False, global_pool="avg", fc_norm=True)
    return build(
        StagedHybridViT, "hybrid_vit_micro_24", pretrained, **(stem | args | head | kwargs)
    )
