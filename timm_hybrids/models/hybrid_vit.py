"""The hybrid ViT (Dosovitskiy et al., ICLR 2021, arXiv 2010.11929).

Each cell of a CNN's feature map is a token.
"""

import math
from collections.abc import Sequence
from typing import Any

import timm
import torch
from timm.models import register_model
from torch import Tensor, nn

from .. import _timm
from ..weights.timm_types import DeviceDtype, FeatureLevel
from .builder import build, make_cfgs, refuse_unused
from .plain_cnn import conv_layers
from .tokens import GridEmbed, TokenModel, with_default_levels


class HybridViT(TokenModel):
    """Tokens come from timm's CNN `backbone`, or else from 3×3 convolutions of `stem_widths`.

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        dd = DeviceDtype(device=device, dtype=dtype)
        if backbone:
            cnn = timm.create_model(
                backbone, features_only=True, out_indices=[backbone_stage], in_chans=in_chans, **dd
            )
            stride = cnn.feature_info.reduction()[-1]
        elif stem_widths:
            cnn = nn.Sequential(*conv_layers(in_chans, stem_widths, stem_strides, stem_norm, **dd))
            stride = math.prod(stem_strides)
        else:
            cnn = nn.Identity()
            stride = 1
        super().__init__(cnn, stride, patch_size=patch_size, in_chans=in_chans, **kwargs, **dd)


class StagedEmbed(GridEmbed):
    """A GridEmbed whose CNN is a row of layers, each of which can be read."""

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
    """A hybrid whose feature levels are its CNN's stages, one a resolution, and then its blocks.

    Args:
        **kwargs: Those of `HybridViT`, with `stem_widths` and without `backbone`.
    """

    embed_class = StagedEmbed

    def __init__(
        self, stem_widths: Sequence[int], stem_strides: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(None, stem_widths=stem_widths, stem_strides=stem_strides, **kwargs)
        # A stage ends before each layer that reduces the map, and with the last layer.
        self.stage_ends = [index for index, stride in enumerate(stem_strides[1:]) if stride > 1]
        self.stage_ends.append(len(stem_strides) - 1)
        stage_info = [
            FeatureLevel(
                module=f"patch_embed.backbone.{end}",
                num_chs=stem_widths[end],
                reduction=math.prod(stem_strides[: end + 1]),
            )
            for end in self.stage_ends
        ]
        self.feature_info: list[FeatureLevel] = stage_info + self.feature_info

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # Estimators that release 0.2 pickled hold its base class.
        self.patch_embed.__class__ = StagedEmbed

    def embed(self, x: Tensor, stages: list[Tensor]) -> Tensor:
        layers: list[Tensor] = []
        x = self.patch_embed(x, layers)
        stages.extend([layers[end] for end in self.stage_ends])
        return x

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        stage_count = len(self.stage_ends)
        take, last = _timm.feature_take_indices(stage_count + len(self.blocks), indices)
        kept_blocks = max(0, last + 1 - stage_count)
        del self.blocks[kept_blocks:]
        ends_in_cnn = last < stage_count
        if ends_in_cnn:
            self._cut_after_stage(last)
        if prune_norm or ends_in_cnn:
            self.norm = nn.Identity()
        if prune_head or ends_in_cnn:
            self.fc_norm = nn.Identity()
            self.reset_classifier(0, "")
        return take

    def _cut_after_stage(self, stage: int) -> None:
        """Makes the cells of that stage's map the model's tokens."""
        self.stage_ends = self.stage_ends[: stage + 1]
        embed = self.patch_embed
        embed.backbone = embed.backbone[: self.stage_ends[-1] + 1]
        embed.proj = nn.Identity()
        embed.patch_size = (1, 1)

        self.pos_embed = self.cls_token = self.reg_token = None
        self.num_prefix_tokens = 0
        self.norm_pre = nn.Identity()
        width = self.feature_info[stage]["num_chs"]
        self.num_features = self.embed_dim = self.head_hidden_size = width


_STEM = {"first_conv": "patch_embed.backbone.0.conv"}
_RESNET = {"first_conv": "patch_embed.backbone.conv1"}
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


def _refuse_unused(preset: dict[str, object], kwargs: dict[str, object]) -> None:
    args = preset | kwargs
    if args.get("backbone"):
        stem_arguments = ("stem_widths", "stem_strides", "stem_norm")
        refuse_unused(kwargs, preset, stem_arguments, "with a backbone")
        return
    refuse_unused(kwargs, preset, ("backbone_stage",), "without a backbone")
    if not args.get("stem_widths") and (kwargs.get("stem_strides") or kwargs.get("stem_norm")):
        refuse_unused(kwargs, preset, ("stem_strides", "stem_norm"), "without stem_widths")


def _create(
    variant: str, pretrained: bool, preset: dict[str, Any], kwargs: dict[str, Any]
) -> HybridViT:
    _refuse_unused(preset, kwargs)
    args = preset | kwargs
    return build(HybridViT, variant, pretrained, **with_default_levels(args, min(3, args["depth"])))


@register_model
def hybrid_vit_lab_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    preset = dict(**_LAB, stem_widths=(16, 32), stem_strides=(2, 2))
    return _create("hybrid_vit_lab_24", pretrained, preset, kwargs)


@register_model
def hybrid_vit_lab_patch8_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    preset = dict(**_LAB, patch_size=8)
    return _create("hybrid_vit_lab_patch8_24", pretrained, preset, kwargs)


@register_model
def hybrid_vit_r18_224(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    preset = dict(**_GRAFT, backbone="resnet18", embed_dim=512, num_heads=8)
    return _create("hybrid_vit_r18_224", pretrained, preset, kwargs)


@register_model
def hybrid_vit_r50_224(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    preset = dict(**_GRAFT, backbone="resnet50", embed_dim=1024, num_heads=16)
    return _create("hybrid_vit_r50_224", pretrained, preset, kwargs)


@register_model
def hybrid_vit_nano_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    preset = dict(
        stem_widths=(32, 32, 64, 64, 96, 64),
        stem_strides=(1, 1, 2, 1, 2, 1),
        stem_norm=True,
        patch_size=2,
        embed_dim=64,
        depth=3,
        num_heads=2,
        mlp_ratio=2.0,
    )
    return _create("hybrid_vit_nano_24", pretrained, preset, kwargs)


@register_model
def hybrid_vit_micro_24(pretrained: bool = False, **kwargs: Any) -> HybridViT:
    preset = dict(
        stem_widths=(32, 64, 64, 128, 128),
        stem_strides=(1, 2, 1, 2, 1),
        stem_norm=True,
        patch_size=2,
        embed_dim=192,
        depth=2,
        num_heads=4,
        mlp_ratio=2.0,
        class_token=False,
        global_pool="avg",
        fc_norm=True,
    )
    _refuse_unused(preset, kwargs)
    args = with_default_levels(preset | kwargs, 5)  # Its three stages and two blocks.
    return build(StagedHybridViT, "hybrid_vit_micro_24", pretrained, **args)
