"""CeiT (Yuan et al., ICCV 2021, arXiv 2103.11816), by default as its checkpoints are published."""

from collections.abc import Mapping
from typing import Any, Self, Unpack

import torch
import torch.nn.functional as F
from timm.layers import Attention, Mlp, to_2tuple
from timm.models import checkpoint, named_apply, register_model
from timm.models.vision_transformer import Block, get_init_weights_vit
from torch import Tensor, nn

from .. import _timm
from ..errors import HybridsError
from ..weights.timm_types import DeviceDtype
from .builder import build, make_cfgs, refuse_unused
from .folding import fold_into_previous, mark_fused
from .tokens import TokenModel, refuse, with_default_levels


class ImageToTokens(nn.Module):
    """The convolutional stem ahead of the patch projection."""

    def __init__(
        self,
        in_chs: int,
        chs: int,
        kernel: int,
        stride: int,
        norm: bool,
        pool: bool,
        **dd: Unpack[DeviceDtype],
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_chs, chs, kernel, stride, (kernel - 1) // 2, bias=False, **dd)
        self.bn: nn.Module = nn.BatchNorm2d(chs, **dd) if norm else nn.Identity()
        self.pool = nn.MaxPool2d(3, 2, 1) if pool else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x).contiguous(memory_format=torch.channels_last)
        return self.pool(self.bn(x))

    def fuse(self) -> Self:
        if mark_fused(self):
            self.bn = fold_into_previous(self.conv, self.bn)
        return self


class LeFF(nn.Module):
    """Locally-enhanced feed-forward: convolutions over the token grid, but not the class token."""

    def __init__(
        self,
        kernel: int,
        norm: bool,
        last_act: bool,
        *,
        in_features: int,
        hidden_features: int,
        act_layer: type[nn.Module],
        norm_layer: None,
        bias: bool,
        drop: float,
        **dd: Unpack[DeviceDtype],
    ) -> None:
        """The keywords are those that timm's block gives its MLP."""
        super().__init__()
        dim = in_features
        hidden = hidden_features
        batch_norm = nn.BatchNorm2d if norm else nn.Identity
        self.conv1 = nn.Conv2d(dim, hidden, 1, bias=bias, **dd)
        self.bn1: nn.Module = batch_norm(hidden, **dd)
        self.act1 = act_layer()
        self.conv2 = nn.Conv2d(
            hidden, hidden, kernel, padding=kernel // 2, groups=hidden, bias=bias, **dd
        )
        self.bn2: nn.Module = batch_norm(hidden, **dd)
        self.act2 = act_layer()
        self.conv3 = nn.Conv2d(hidden, dim, 1, bias=bias, **dd)
        self.bn3: nn.Module = batch_norm(dim, **dd)
        self.act3 = act_layer() if last_act else nn.Identity()
        self.drop = nn.Dropout(drop)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        grid = x[:, 1:].reshape(x.shape[0], height, width, x.shape[2]).permute(0, 3, 1, 2)
        grid = self.act1(self.bn1(self.conv1(grid)))
        grid = self.act2(self.bn2(self.conv2(grid)))
        grid = self.drop(self.act3(self.bn3(self.conv3(grid))))
        if self.training:
            # Makes cat's sliced gradient dense: BatchNorm's backward pass is far slower on a slice.
            grid = grid * 1.0
        tokens = grid.permute(0, 2, 3, 1).flatten(1, 2)
        return torch.cat([x[:, :1], tokens], dim=1)

    def fuse(self) -> Self:
        if mark_fused(self):
            self.bn1 = fold_into_previous(self.conv1, self.bn1)
            self.bn2 = fold_into_previous(self.conv2, self.bn2)
            self.bn3 = fold_into_previous(self.conv3, self.bn3)
        return self


class CeiTBlock(Block):
    """timm's block, which tells LeFF the grid: the one that it is given, or else the model's."""

    local: torch.jit.Final[bool]
    grid_size: tuple[int, int]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.local = isinstance(self.mlp, LeFF)

    def forward(
        self,
        x: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        grid: tuple[int, int] | None = None,
    ) -> Tensor:
        y = self.attn(self.norm1(x), attn_mask=attn_mask, is_causal=is_causal)
        x = x + self.drop_path1(self.ls1(y))
        if self.local:
            height, width = self.grid_size if grid is None else grid
            y = self.mlp(self.norm2(x), height, width)
        else:
            y = self.mlp(self.norm2(x))
        return x + self.drop_path2(self.ls2(y))


class LastTokenAttention(Attention):
    """Attention in which only the last token asks."""

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        q = self.q_norm(q[:, :, -1:])
        k = self.k_norm(k)
        if self.fused_attn:
            dropout_p = self.attn_drop.p if self.training else 0.0
            x = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p)
        else:
            scores = q @ k.transpose(2, 3) * self.scale
            x = self.attn_drop(scores.softmax(-1)) @ v
        x = self.norm(x.transpose(1, 2).flatten(2))
        return self.proj_drop(self.proj(x))


class LayerAttention(Block):
    """Layer-wise class-token attention: the last block's class token reads those of all blocks."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**(kwargs | {"attn_layer": LastTokenAttention, "drop_path": 0.0}))

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "ls1"):  # In estimators that release 0.2 pickled.
            self.ls1 = nn.Identity()
            self.ls2 = nn.Identity()

    def forward(self, layers: Tensor) -> Tensor:
        x = layers[:, -1:] + self.ls1(self.attn(self.norm1(layers)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class CeiT(TokenModel):
    """A ViT with a convolutional stem and feed-forward layers, and attention across its layers.

    Args:
        in_chans: Channels of the input.
        patch_size: The side of a token in pixels, the stem's stride included.
        embed_dim: Channels of a token.
        num_heads: Attention heads.
        mlp_ratio: Hidden channels of each feed-forward layer, as a multiple of `embed_dim`.
        i2t: Whether there is a stem ("image to tokens"); False cuts plain patches on the same grid.
        stem_chs: Channels of the stem. Descriptions of the paper say 32.
        stem_kernel: The side of the stem's convolution.
        stem_stride: Its stride.
        stem_norm: Whether BatchNorm follows it.
        stem_pool: Whether max-pooling with stride 2 follows that.
        leff: Whether the feed-forward layers are locally enhanced (LeFF); False gives an ordinary
            MLP.
        leff_kernel: The side of LeFF's depthwise convolution, which must be odd.
        leff_norm: Whether BatchNorm follows each of LeFF's convolutions.
        leff_last_act: Whether LeFF ends in a GELU, as the paper's equations do.
        lca: Whether the last class token attends to those of all blocks; False keeps it as it is.
            Pooling that does not read the class token has no LCA.
        device: Where the parameters are made.
        dtype: Their type.
        published_layers: Whether LeFF and LCA stay as published, whatever `act_layer`, `qkv_bias`
            and the like say. Folders of formats 1 and 2 are opened so.
        **kwargs: Those of timm's VisionTransformer, such as `img_size`, `num_classes` and `depth`.
            One that LeFF or LCA cannot follow, such as `patch_drop_rate`, is refused.

    Example:
        >>> model = timm.create_model("ceit_tiny_patch16_224", img_size=(96, 160), lca=False)
    """

    def __init__(
        self,
        in_chans: int = 3,
        patch_size: int = 16,
        embed_dim: int = 192,
        num_heads: int = 3,
        mlp_ratio: float = 4.0,
        i2t: bool = True,
        stem_chs: int = 64,
        stem_kernel: int = 7,
        stem_stride: int = 2,
        stem_norm: bool = True,
        stem_pool: bool = True,
        leff: bool = True,
        leff_kernel: int = 3,
        leff_norm: bool = True,
        leff_last_act: bool = False,
        lca: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        published_layers: bool = False,
        **kwargs: Any,
    ) -> None:
        dd = DeviceDtype(device=device, dtype=dtype)
        _refuse_vit_arguments(
            kwargs, leff=leff and not published_layers, lca=lca and not published_layers
        )
        if leff_kernel % 2 == 0:
            raise HybridsError(f"leff_kernel must be odd to keep the grid, got {leff_kernel}.")

        stem: nn.Module = nn.Identity()
        stride = 1
        if i2t:
            stem = ImageToTokens(
                in_chans, stem_chs, stem_kernel, stem_stride, stem_norm, stem_pool, **dd
            )
            stride = stem_stride * (2 if stem_pool else 1)

        block_args: dict[str, object] = {}  # What timm gives its blocks; LCA gets the same.

        def make_leff(**args: Any) -> LeFF:
            if published_layers:
                args.update(act_layer=nn.GELU, bias=True)
            return LeFF(leff_kernel, leff_norm, leff_last_act, **args)

        def make_block(**args: Any) -> CeiTBlock:
            block_args.update(args)
            if leff:
                args["mlp_layer"] = make_leff
            return CeiTBlock(**args)

        kwargs["block_fn"] = make_block
        super().__init__(
            stem,
            stride,
            in_chans=in_chans,
            patch_size=_patch_in_cells(patch_size, stride),
            embed_dim=embed_dim,
            num_heads=num_heads,
            mlp_ratio=mlp_ratio,
            **kwargs,
            **dd,
        )
        self._share_grid()
        self.lca: LayerAttention | None = None
        self.pos_layer_embed: nn.Parameter | None = None
        if lca and self._reads_class_token():
            self._add_lca(_as_published(block_args) if published_layers else block_args, **dd)

    def _add_lca(self, block_args: dict[str, object], **dd: Unpack[DeviceDtype]) -> None:
        self.pos_layer_embed = nn.Parameter(torch.zeros(1, len(self.blocks), self.embed_dim, **dd))
        self.lca = LayerAttention(**block_args)
        named_apply(get_init_weights_vit(self.weight_init_mode, needs_reset=False), self.lca)
        # The head moves to the end: timm's adaptive clipping takes the last two parameters for it.
        head = self.head
        del self.head
        self.head: nn.Module = head

    def _share_grid(self) -> None:
        for block in self.blocks:
            block.grid_size = self.patch_embed.grid_size

    def _reads_class_token(self) -> bool:
        return self.global_pool in ("", "token") or self.pool_include_prefix

    @torch.jit.ignore
    def unread_tensors(self) -> tuple[str, ...]:
        return () if self._reads_class_token() else ("lca.", "pos_layer_embed")

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if not self._reads_class_token():
            self.lca = self.pos_layer_embed = None
        if self.lca is None:
            _timm.note_model_args(self, lca=False)

    def init_weights(self, mode: str = "", needs_reset: bool = True) -> None:
        super().init_weights(mode, needs_reset)
        # timm's constructor calls this method before the parameter exists.
        if getattr(self, "pos_layer_embed", None) is not None:
            nn.init.zeros_(self.get_parameter("pos_layer_embed"))

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return {"pos_embed", "cls_token", "pos_layer_embed"}

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        blocks = [(r"^blocks\.(\d+)", None), (r"^lca|^pos_layer_embed|^norm\.", (99999,))]
        return {"stem": r"^cls_token|^pos_embed|^patch_embed|^norm_pre", "blocks": blocks}

    def set_input_size(
        self,
        img_size: int | tuple[int, int] | None = None,
        patch_size: int | tuple[int, int] | None = None,
    ) -> None:
        cells = _patch_in_cells(patch_size, self.patch_embed.stride) if patch_size else None
        super().set_input_size(img_size, cells)
        self._share_grid()
        if patch_size:
            _timm.note_model_args(self, patch_size=patch_size)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        depth = len(self.blocks)
        take = super().prune_intermediate_layers(indices, prune_norm, prune_head)
        if prune_head or len(self.blocks) < depth:
            self.lca = self.pos_layer_embed = None
        return take

    def run_blocks(
        self,
        x: Tensor,
        grid: tuple[int, int],
        count: int,
        attn_mask: Tensor | None,
        is_causal: bool,
    ) -> list[Tensor]:
        outputs = []
        for index, block in enumerate(self.blocks):
            if index < count:
                if self.grad_checkpointing and not torch.jit.is_scripting():
                    x = checkpoint(block, x, attn_mask, is_causal, grid)
                else:
                    x = block(x, attn_mask=attn_mask, is_causal=is_causal, grid=grid)
                outputs.append(x)
        return outputs

    def finish(self, x: Tensor, outputs: list[Tensor]) -> Tensor:
        x = outputs[-1]
        if self.lca is not None and self.pos_layer_embed is not None:  # noqa: SIM102
            if len(outputs) == len(self.blocks):  # An early stop skips LCA.
                class_tokens = torch.cat([tokens[:, :1] for tokens in outputs], dim=1)
                class_token = self.lca(class_tokens + self.pos_layer_embed)
                x = torch.cat([class_token, x[:, 1:]], dim=1)
        return self.norm(x)

    def forward_features(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        x, grid = self.enter(self.patch_embed(x))
        outputs = self.run_blocks(x, grid, len(self.blocks), attn_mask, is_causal)
        return self.finish(x, outputs)


def _refuse_vit_arguments(kwargs: Mapping[str, object], *, leff: bool, lca: bool) -> None:
    """Those of timm's arguments that CeiT, its LeFF or its LCA cannot follow."""
    reason = "CeiT needs its whole grid, one class token and its own blocks; leave it out"
    refuse(kwargs, reason, patch_drop_rate=0, reg_tokens=0, class_token=True, block_fn=None)
    if leff:
        reason = "LeFF is no MLP; pass leff=False too"
        refuse(kwargs, reason, mlp_layer=Mlp, scale_mlp_norm=False, fix_init=False)
    if lca:
        refuse(kwargs, "LCA has its own attention; pass lca=False too", attn_layer=Attention)


def _as_published(block_args: dict[str, object]) -> dict[str, object]:
    """A block's sizes and dropout, with the published choice of layers."""
    kept = ("dim", "num_heads", "mlp_ratio", "proj_drop", "attn_drop", "device", "dtype")
    return {name: block_args[name] for name in kept} | {"qkv_bias": True}


def _patch_in_cells(patch_size: int | tuple[int, int], stride: int) -> tuple[int, int]:
    """From pixels to cells of the stem's map."""
    height, width = to_2tuple(patch_size)
    if height % stride or width % stride:
        raise HybridsError(
            f"patch_size {patch_size} must be a multiple of the stem's stride, {stride}."
        )
    return height // stride, width // stride


default_cfgs = make_cfgs(
    {
        "ceit_tiny_patch16_224": {},
        "ceit_small_patch16_224": {},
        "ceit_base_patch16_224": {},
        "ceit_tiny_patch16_384": {},
        "ceit_small_patch16_384": {},
        "ceit_nano_24": {},
    },
    fixed_input_size=True,
    first_conv="patch_embed.backbone.conv",
    classifier="head",
    paper_ids="arXiv:2103.11816",
)
_STEM_ARGUMENTS = ("stem_chs", "stem_kernel", "stem_stride", "stem_norm", "stem_pool")
_LEFF_ARGUMENTS = ("leff_kernel", "leff_norm", "leff_last_act")
# Before format 3, LeFF and LCA did not follow these.
_LAYER_ARGUMENTS = (
    "act_layer",
    "norm_layer",
    "attn_layer",
    "init_values",
    "qkv_bias",
    "proj_bias",
    "qk_norm",
    "scale_attn_norm",
    "scale_mlp_norm",
)
_SMALL = dict(embed_dim=384, num_heads=6)


def _create(variant: str, pretrained: bool, preset: dict[str, Any], kwargs: dict[str, Any]) -> CeiT:
    args = {"depth": 12} | preset | kwargs
    if not args.get("i2t", True):
        refuse_unused(kwargs, preset, _STEM_ARGUMENTS, "with i2t=False")
    if not args.get("leff", True):
        refuse_unused(kwargs, preset, _LEFF_ARGUMENTS, "with leff=False")
    changes_layers = any(name in args for name in _LAYER_ARGUMENTS)
    before_format_3 = {"published_layers": True} if changes_layers else {}
    args = with_default_levels(args, min(3, args["depth"]))
    return build(CeiT, variant, pretrained, before_format_3, **args)


@register_model
def ceit_tiny_patch16_224(pretrained: bool = False, **kwargs: Any) -> CeiT:
    return _create("ceit_tiny_patch16_224", pretrained, {}, kwargs)


@register_model
def ceit_small_patch16_224(pretrained: bool = False, **kwargs: Any) -> CeiT:
    return _create("ceit_small_patch16_224", pretrained, _SMALL, kwargs)


@register_model
def ceit_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> CeiT:
    preset = dict(embed_dim=768, num_heads=12)
    return _create("ceit_base_patch16_224", pretrained, preset, kwargs)


@register_model
def ceit_tiny_patch16_384(pretrained: bool = False, **kwargs: Any) -> CeiT:
    return _create("ceit_tiny_patch16_384", pretrained, {}, kwargs)


@register_model
def ceit_small_patch16_384(pretrained: bool = False, **kwargs: Any) -> CeiT:
    return _create("ceit_small_patch16_384", pretrained, _SMALL, kwargs)


@register_model
def ceit_nano_24(pretrained: bool = False, **kwargs: Any) -> CeiT:
    preset = dict(
        patch_size=4,
        stem_chs=32,
        stem_kernel=3,
        stem_stride=1,
        embed_dim=64,
        depth=4,
        num_heads=2,
        mlp_ratio=3.0,
    )
    return _create("ceit_nano_24", pretrained, preset, kwargs)
