"""EdgeViT (Pan et al., ECCV 2022, arXiv 2205.03436).

Feature maps stay channels-last in memory, so moving between convolutions and token layers copies nothing.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.layers import Attention, ConvMlp, DropPath, Mlp, calculate_drop_path_rates, trunc_normal_
from timm.models import register_model
from torch import Tensor, nn

from .builder import build, make_cfgs
from .folding import fold_into_next, fold_skip, mark_fused
from .staged import StagedModel


class Downsample(nn.Module):
    """A patch embedding that pads the bottom and right, so that no pixel is dropped."""

    def __init__(self, in_chs: int, dim: int, stride: int, overlap: int = 0, **dd: Any) -> None:
        super().__init__()
        self.stride = stride
        self.proj = nn.Conv2d(in_chs, dim, stride + 2 * overlap, stride, overlap, **dd)
        self.norm = nn.LayerNorm(dim, **dd)

    def forward(self, x: Tensor) -> Tensor:
        x = self.proj(F.pad(x, (0, -x.shape[3] % self.stride, 0, -x.shape[2] % self.stride)))
        return self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class PositionEncoding(nn.Conv2d):
    """Adds a depthwise 3×3 convolution of the map to the map."""

    def __init__(self, dim: int, **dd: Any) -> None:
        super().__init__(dim, dim, 3, padding=1, groups=dim, **dd)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.conv2d(x, self.weight, self.bias, padding=1, groups=self.groups)

    def fuse(self) -> nn.Conv2d:
        conv = nn.Conv2d(self.groups, self.groups, 3, padding=1, groups=self.groups, device="meta")
        conv.weight, conv.bias = self.weight, self.bias
        fold_skip(conv)
        mark_fused(conv)
        return conv.train(self.training)


class LocalAggregation(nn.Module):
    def __init__(self, dim: int, kernel: int, mlp_ratio: float, drop: float, drop_path: float, **dd: Any) -> None:
        super().__init__()
        self.pos_embed = PositionEncoding(dim, **dd)
        self.norm1: nn.Module = nn.BatchNorm2d(dim, **dd)
        self.conv1 = nn.Conv2d(dim, dim, 1, **dd)
        self.conv_dw = nn.Conv2d(dim, dim, kernel, padding=kernel // 2, groups=dim, **dd)
        self.conv2 = nn.Conv2d(dim, dim, 1, **dd)
        self.norm2: nn.Module = nn.BatchNorm2d(dim, **dd)
        self.mlp = ConvMlp(dim, int(dim * mlp_ratio), act_layer=nn.GELU, drop=drop, **dd)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.pos_embed(x)
        x = x + self.drop_path(self.conv2(self.conv_dw(self.conv1(self.norm1(x)))))
        return x + self.drop_path(self.mlp(self.norm2(x)))

    def fuse(self) -> Self:
        if mark_fused(self):
            self.norm1 = fold_into_next(self.norm1, self.conv1)
            self.norm2 = fold_into_next(self.norm2, self.mlp.fc1)
        return self


class LocalPropagation(nn.Module):
    """Spreads each token over its window: a depthwise transposed convolution, written as one broadcast product."""

    def __init__(self, dim: int, rate: int, **dd: Any) -> None:
        super().__init__()
        self.rate = rate
        self.weight = nn.Parameter(torch.empty(dim, 1, rate, rate, **dd).uniform_(-1 / rate, 1 / rate))
        self.bias = nn.Parameter(torch.zeros(dim, **dd))
        self.norm = nn.LayerNorm(dim, **dd)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        batch, rows, columns, dim = x.shape
        window = self.weight.permute(2, 1, 3, 0).contiguous()
        x = torch.addcmul(self.bias, x.reshape(-1, 1, columns, 1, dim), window)
        return self.norm(x.reshape(batch, rows * self.rate, columns * self.rate, dim)[:, :height, :width])


class SparseAttention(nn.Module):
    """Attention among one token of each window, then local propagation and an MLP."""

    def __init__(
        self,
        dim: int,
        heads: int,
        rate: int,
        mlp_ratio: float,
        drop: float,
        attn_drop: float,
        drop_path: float,
        **dd: Any,
    ) -> None:
        super().__init__()
        self.rate = rate
        self.pos_embed = PositionEncoding(dim, **dd)
        self.norm1 = nn.LayerNorm(dim, eps=1e-6, **dd)
        self.attn = Attention(dim, heads, qkv_bias=True, attn_drop=attn_drop, **dd)
        self.attn.proj = nn.Identity()  # The projection comes after the propagation.
        self.spread = LocalPropagation(dim, rate, **dd) if rate > 1 else None
        self.proj = nn.Linear(dim, dim, **dd)
        self.proj_drop = nn.Dropout(drop)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6, **dd)
        self.mlp = Mlp(dim, int(dim * mlp_ratio), drop=drop, **dd)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.pos_embed(x).permute(0, 2, 3, 1)
        y = self.norm1(x[:, :: self.rate, :: self.rate])
        y = self.attn(y.flatten(1, 2)).reshape(y.shape)
        if self.spread is not None:
            y = self.spread(y, x.shape[1], x.shape[2])
        x = x + self.drop_path(self.proj_drop(self.proj(y)))
        x = x + self.drop_path(self.mlp(self.norm2(x)))
        return x.permute(0, 3, 1, 2)


class EdgeViT(StagedModel):
    """Takes any height and width from `min_size` up; `img_size` only sets the size in the cfg."""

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
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        dd = {"device": device, "dtype": dtype}
        drop_paths = iter(calculate_drop_path_rates(drop_path_rate, sum(depths)))

        def block(dim: int, heads: int, rate: int) -> nn.Module:
            path, halves = next(drop_paths), OrderedDict[str, nn.Module]()
            if rate > 1:
                halves["local"] = LocalAggregation(dim, local_kernel, mlp_ratio, proj_drop_rate, path, **dd)
            halves["sparse"] = SparseAttention(dim, heads, rate, mlp_ratio, proj_drop_rate, attn_drop_rate, path, **dd)
            return nn.Sequential(halves)

        stages: list[nn.Module] = []
        in_chs = in_chans
        for dim, depth, heads, rate, stride in zip(embed_dims, depths, num_heads, sample_rates, strides, strict=True):
            downsample = Downsample(in_chs, dim, stride, 0 if stages else stem_overlap, **dd)
            blocks = nn.Sequential(*(block(dim, heads, rate) for _ in range(depth)))
            stages.append(nn.Sequential(OrderedDict(downsample=downsample, blocks=blocks)))
            in_chs = dim
        super().__init__(
            stages,
            embed_dims,
            strides,
            nn.BatchNorm2d(in_chs, **dd),
            in_chans=in_chans,
            num_classes=num_classes,
            global_pool=global_pool,
            drop_rate=drop_rate,
            min_size=min_size,
            **dd,
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)


default_cfgs = make_cfgs(
    {"edgevit_xxs": {}, "edgevit_xs": {}, "edgevit_s": {}, "edgevit_nano_24": {"pool_size": (3, 3)}},
    pool_size=(7, 7),
    first_conv="stages.0.downsample.proj",
    classifier="head.fc",
    paper_ids="arXiv:2205.03436",
)


@register_model
def edgevit_xxs(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    args = dict(embed_dims=(36, 72, 144, 288), depths=(1, 1, 3, 2), num_heads=(1, 2, 4, 8))
    return build(EdgeViT, "edgevit_xxs", pretrained, **(args | kwargs))


@register_model
def edgevit_xs(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    return build(EdgeViT, "edgevit_xs", pretrained, **kwargs)


@register_model
def edgevit_s(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    return build(EdgeViT, "edgevit_s", pretrained, **(dict(depths=(1, 2, 5, 3)) | kwargs))


@register_model
def edgevit_nano_24(pretrained: bool = False, **kwargs: Any) -> EdgeViT:
    args = dict(embed_dims=(32, 64, 96), depths=(1, 2, 1), num_heads=(1, 2, 3), sample_rates=(3, 2, 1))
    small = dict(strides=(2, 2, 2), stem_overlap=1, local_kernel=3, mlp_ratio=2.0, min_size=8)
    return build(EdgeViT, "edgevit_nano_24", pretrained, **(args | small | kwargs))
