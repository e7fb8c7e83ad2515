"""EdgeViT (Pan et al., ECCV 2022, arXiv 2205.03436).

Feature maps stay channels-last in memory, so that moving between convolutions and token layers
copies nothing.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any, Self, Unpack

import torch
import torch.nn.functional as F
from timm.layers import Attention, ConvMlp, DropPath, Mlp, calculate_drop_path_rates, trunc_normal_
from timm.models import register_model, register_notrace_function
from torch import Tensor, nn

from ..errors import HybridsError
from ..weights.timm_types import DeviceDtype
from .builder import build, make_cfgs
from .folding import fold_into_next, fold_skip, mark_fused
from .sizes import are_fixed, pad_for_patches
from .staged import StagedModel

torch.fx.wrap("pad_for_patches")


class Downsample(nn.Module):
    """A patch embedding that pads the bottom and right, so that no pixel is dropped.

    With a `dilation`, it embeds the patch at every cell and the map keeps its size.
    """

    def __init__(
        self,
        in_chs: int,
        dim: int,
        stride: int,
        overlap: int = 0,
        dilation: int = 0,
        **dd: Unpack[DeviceDtype],
    ) -> None:
        super().__init__()
        self.stride = stride
        self.reach = (stride - 1) * dilation  # How far a dilated patch extends past its first cell.
        self.proj = nn.Conv2d(
            in_chs,
            dim,
            kernel_size=stride + 2 * overlap,
            stride=1 if dilation else stride,
            padding=overlap,
            dilation=dilation or 1,
            **dd,
        )
        self.norm = nn.LayerNorm(dim, **dd)

    def forward(self, x: Tensor) -> Tensor:
        if self.reach:
            below_and_right = (0, self.reach, 0, self.reach)
            x = F.pad(x, below_and_right)
        else:
            x = pad_for_patches(x, self.stride, self.stride)
        x = self.proj(x).permute(0, 2, 3, 1)
        return self.norm(x).permute(0, 3, 1, 2)


def _depthwise(dim: int, kernel: int, dilation: int, **dd: Unpack[DeviceDtype]) -> nn.Conv2d:
    padding = kernel // 2 * dilation
    return nn.Conv2d(dim, dim, kernel, padding=padding, dilation=dilation, groups=dim, **dd)


class PositionEncoded(nn.Module):
    """Half a block, which starts by adding a depthwise 3×3 convolution of the map to the map."""

    def __init__(self, dim: int, dilation: int, **dd: Unpack[DeviceDtype]) -> None:
        super().__init__()
        self.pos_embed = _depthwise(dim, 3, dilation, **dd)
        self.skip_folded = False

    def encode(self, x: Tensor) -> Tensor:
        return self.pos_embed(x) if self.skip_folded else x + self.pos_embed(x)

    def fuse(self) -> Self:
        if mark_fused(self):
            self.skip_folded = fold_skip(self.pos_embed)
        return self


class LocalAggregation(PositionEncoded):
    """Mixes each cell with its neighbours by convolutions, then applies an MLP."""

    def __init__(
        self,
        dim: int,
        kernel: int,
        dilation: int,
        mlp_ratio: float,
        drop: float,
        drop_path: float,
        **dd: Unpack[DeviceDtype],
    ) -> None:
        super().__init__(dim, dilation, **dd)
        self.norm1: nn.Module = nn.BatchNorm2d(dim, **dd)
        self.conv1 = nn.Conv2d(dim, dim, 1, **dd)
        self.conv_dw = _depthwise(dim, kernel, dilation, **dd)
        self.conv2 = nn.Conv2d(dim, dim, 1, **dd)
        self.norm2: nn.Module = nn.BatchNorm2d(dim, **dd)
        self.mlp = ConvMlp(dim, int(dim * mlp_ratio), act_layer=nn.GELU, drop=drop, **dd)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        y = self.conv1(self.norm1(x))
        y = self.conv2(self.conv_dw(y))
        x = x + self.drop_path(y)
        return x + self.drop_path(self.mlp(self.norm2(x)))

    def fuse(self) -> Self:
        self.norm1 = fold_into_next(self.norm1, self.conv1)
        self.norm2 = fold_into_next(self.norm2, getattr(self.mlp, "fc1", None))
        return super().fuse()


@register_notrace_function
def spread_tokens(tokens: Tensor, window: Tensor, bias: Tensor, height: int, width: int) -> Tensor:
    """An N×H×W×C map in which each token has become itself times the R×R×C window."""
    rate, _, dim = window.shape
    if not are_fixed(height, width):
        # Each cell is looked up, since a crop would tie the graph to sizes that need one.
        rows = torch.arange(height, device=tokens.device)
        columns = torch.arange(width, device=tokens.device)
        tiled_window = window.index_select(0, rows % rate).index_select(1, columns % rate)
        repeated_tokens = tokens.index_select(1, rows // rate).index_select(2, columns // rate)
        return repeated_tokens * tiled_window + bias

    x = tokens.reshape(-1, 1, tokens.shape[2], 1, dim) * window.unsqueeze(1) + bias
    x = x.reshape(-1, tokens.shape[1] * rate, tokens.shape[2] * rate, dim)
    if x.shape[1] > height:
        x = x[:, :height]
    if x.shape[2] > width:
        x = x[:, :, :width]
    return x


torch.fx.wrap("spread_tokens")


class LocalPropagation(nn.Module):
    """Spreads each token over its window: a depthwise transposed convolution, as one product."""

    def __init__(self, dim: int, rate: int, dilation: int, **dd: Unpack[DeviceDtype]) -> None:
        super().__init__()
        self.rate = rate
        self.dilation = dilation
        self.weight = nn.Parameter(torch.empty(dim, 1, rate, rate, **dd))
        self.bias = nn.Parameter(torch.empty(dim, **dd))
        self.norm = nn.LayerNorm(dim, **dd)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -1 / self.rate, 1 / self.rate)
        nn.init.zeros_(self.bias)

    def window(self) -> Tensor:
        window = self.weight.squeeze(1).permute(1, 2, 0).contiguous()
        if self.dilation > 1:
            window = window.repeat_interleave(self.dilation, 0).repeat_interleave(self.dilation, 1)
        return window

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        return self.norm(spread_tokens(x, self.window(), self.bias, height, width))


class UnprojectedAttention(Attention):
    """Attention whose projection comes later."""

    def __init__(self, dim: int, heads: int, attn_drop: float, **dd: Unpack[DeviceDtype]) -> None:
        super().__init__(dim, heads, qkv_bias=True, attn_drop=attn_drop, **dd)
        # Not an Identity, which peft's `target_modules` would match by its name.
        del self.proj, self.proj_drop

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        if self.fused_attn:
            dropout_p = self.attn_drop.p if self.training else 0.0
            x = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p)
        else:
            scores = (q * self.scale) @ k.transpose(2, 3)
            x = self.attn_drop(scores.softmax(-1)) @ v
        return x.transpose(1, 2).flatten(2)


class SparseAttention(PositionEncoded):
    """Attention among one token of each window, then local propagation and an MLP."""

    def __init__(
        self,
        dim: int,
        heads: int,
        rate: int,
        dilation: int,
        mlp_ratio: float,
        drop: float,
        attn_drop: float,
        drop_path: float,
        **dd: Unpack[DeviceDtype],
    ) -> None:
        super().__init__(dim, dilation, **dd)
        self.rate = rate * dilation if rate > 1 else 1
        self.norm1 = nn.LayerNorm(dim, eps=1e-6, **dd)
        self.attn = UnprojectedAttention(dim, heads, attn_drop, **dd)
        self.spread = LocalPropagation(dim, rate, dilation, **dd) if rate > 1 else None
        self.proj = nn.Linear(dim, dim, **dd)
        self.proj_drop = nn.Dropout(drop)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6, **dd)
        self.mlp = Mlp(dim, int(dim * mlp_ratio), drop=drop, **dd)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x).permute(0, 2, 3, 1)
        sampled = x[:, :: self.rate, :: self.rate] if self.rate > 1 else x
        y = self.norm1(sampled)
        y = self.attn(y.flatten(1, 2)).reshape_as(y)
        if self.spread is not None:
            y = self.spread(y, x.shape[1], x.shape[2])
        x = x + self.drop_path(self.proj_drop(self.proj(y)))
        x = x + self.drop_path(self.mlp(self.norm2(x)))
        return x.permute(0, 3, 1, 2)


class EdgeViT(StagedModel):
    """A pyramid of blocks that mix locally, attend sparsely and spread the result, at any size.

    Args:
        in_chans: Channels of the input.
        num_classes: Outputs of the head; 0 gives the pooled features.
        global_pool: timm's name for the head's pooling.
        img_size: Only sets the size in the cfg.
        embed_dims: Channels of each stage.
        depths: Blocks in each stage.
        num_heads: Attention heads in each stage.
        sample_rates: In each stage, the side of the window that one token stands for. At 1 a
            block has no local half.
        strides: The patch size at the start of each stage.
        stem_overlap: How many pixels the first patch embedding reaches past its patch.
        local_kernel: The side of the local half's depthwise convolution.
        mlp_ratio: Hidden channels of each MLP, as a multiple of its stage's.
        min_size: The shortest side that is accepted, in pixels.
        drop_rate: Dropout before the head.
        proj_drop_rate: Dropout in the MLPs and after attention.
        attn_drop_rate: Dropout on attention weights.
        drop_path_rate: Stochastic depth in the last block; it rises from 0 in the first.
        device: Where the parameters are made.
        dtype: Their type.
        output_stride: The most that a map is reduced. Later stages are dilated instead, with the
            same weights.

    Example:
        >>> encoder = timm.create_model("edgevit_xs", features_only=True, output_stride=16)
    """

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        img_size: int | tuple[int, int] | None = None,
        embed_dims: Sequence[int] = (48, 96, 240, 384),
        depths: Sequence[int] = (1, 1, 3, 1),
        num_heads: Sequence[int] = (1, 2, 5, 8),
        sample_rates: Sequence[int] = (4, 2, 2, 1),
        strides: Sequence[int] = (4, 2, 2, 2),
        stem_overlap: int = 0,
        local_kernel: int = 5,
        mlp_ratio: float = 4.0,
        min_size: int = 24,
        drop_rate: float = 0.0,
        proj_drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        output_stride: int | None = None,
    ) -> None:
        dd = DeviceDtype(device=device, dtype=dtype)
        drop_paths = iter(calculate_drop_path_rates(drop_path_rate, sum(depths)))

        def make_block(dim: int, heads: int, rate: int, dilation: int) -> nn.Module:
            drop_path = next(drop_paths)
            halves = OrderedDict[str, nn.Module]()
            if rate > 1:
                halves["local"] = LocalAggregation(
                    dim,
                    local_kernel,
                    dilation=dilation,
                    mlp_ratio=mlp_ratio,
                    drop=proj_drop_rate,
                    drop_path=drop_path,
                    **dd,
                )
            halves["sparse"] = SparseAttention(
                dim,
                heads,
                rate,
                dilation=dilation,
                mlp_ratio=mlp_ratio,
                drop=proj_drop_rate,
                attn_drop=attn_drop_rate,
                drop_path=drop_path,
                **dd,
            )
            return nn.Sequential(halves)

        strided_stages = _count_strided_stages(strides, output_stride)
        stages = []
        applied_strides = []
        in_chs = in_chans
        dilation = 1
        stage_settings = zip(embed_dims, depths, num_heads, sample_rates, strides, strict=True)
        for index, (dim, depth, heads, rate, stride) in enumerate(stage_settings):
            if index < strided_stages:
                overlap = stem_overlap if index == 0 else 0
                downsample = Downsample(in_chs, dim, stride, overlap=overlap, **dd)
                applied_strides.append(stride)
            else:
                downsample = Downsample(in_chs, dim, stride, dilation=dilation, **dd)
                applied_strides.append(1)
                dilation *= stride
            blocks = nn.Sequential(*(make_block(dim, heads, rate, dilation) for _ in range(depth)))
            stages.append(nn.Sequential(OrderedDict(downsample=downsample, blocks=blocks)))
            in_chs = dim

        super().__init__(
            stages=stages,
            widths=embed_dims,
            strides=applied_strides,
            norm=nn.BatchNorm2d(in_chs, **dd),
            in_chans=in_chans,
            num_classes=num_classes,
            global_pool=global_pool,
            drop_rate=drop_rate,
            min_size=min_size,
            **dd,
        )
        self.init_weights(needs_reset=False)

    def init_weights(self, needs_reset: bool = True) -> None:
        super().init_weights(needs_reset)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)


def _count_strided_stages(strides: Sequence[int], output_stride: int | None) -> int:
    """How many stages reduce the map. The rest are dilated."""
    reductions = list(accumulate(strides, mul))
    if output_stride is None or output_stride >= reductions[-1]:
        return len(strides)
    if output_stride not in reductions:
        raise HybridsError(f"output_stride must be one of {reductions}, got {output_stride}.")
    return reductions.index(output_stride) + 1


default_cfgs = make_cfgs(
    {
        "edgevit_xxs": {},
        "edgevit_xs": {},
        "edgevit_s": {},
        "edgevit_nano_24": {"pool_size": (3, 3)},
    },
    pool_size=(7, 7),
    first_conv="stages.0.downsample.proj",
    classifier="head.fc",
    paper_ids="arXiv:2205.03436",
)


@register_model
def edgevit_xxs(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    preset = dict(embed_dims=(36, 72, 144, 288), depths=(1, 1, 3, 2), num_heads=(1, 2, 4, 8))
    return build(EdgeViT, "edgevit_xxs", pretrained, **(preset | kwargs))


@register_model
def edgevit_xs(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    return build(EdgeViT, "edgevit_xs", pretrained, **kwargs)


@register_model
def edgevit_s(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    preset = dict(depths=(1, 2, 5, 3))
    return build(EdgeViT, "edgevit_s", pretrained, **(preset | kwargs))


@register_model
def edgevit_nano_24(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    preset = dict(
        embed_dims=(32, 64, 96),
        depths=(1, 2, 1),
        num_heads=(1, 2, 3),
        sample_rates=(3, 2, 1),
        strides=(2, 2, 2),
        stem_overlap=1,
        local_kernel=3,
        mlp_ratio=2.0,
        min_size=8,
    )
    return build(EdgeViT, "edgevit_nano_24", pretrained, **(preset | kwargs))
