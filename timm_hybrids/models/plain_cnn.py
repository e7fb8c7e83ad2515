"""A plain CNN: the control in comparisons, and the front of the small hybrids."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import torch
from timm.models import register_model
from torch import Tensor, nn

from ..weights.timm_types import DeviceDtype
from .builder import build, make_cfgs
from .folding import fold_into_previous, mark_fused
from .staged import StagedModel


class ConvLayer(nn.Module):
    """A 3×3 convolution, BatchNorm if asked for, and ReLU."""

    def __init__(
        self, in_chs: int, out_chs: int, stride: int, norm: bool, **dd: Unpack[DeviceDtype]
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_chs, out_chs, 3, stride, 1, bias=not norm, **dd)
        self.bn: nn.Module = nn.BatchNorm2d(out_chs, **dd) if norm else nn.Identity()
        self.act = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        # A one-channel image has no layout of its own, so the first layer must choose it.
        x = self.conv(x).contiguous(memory_format=torch.channels_last)
        return self.act(self.bn(x))

    def fuse(self) -> Self:
        if mark_fused(self):
            self.bn = fold_into_previous(self.conv, self.bn)
        return self


def conv_layers(
    in_chs: int,
    widths: Sequence[int],
    strides: Sequence[int],
    norm: bool,
    **dd: Unpack[DeviceDtype],
) -> list[ConvLayer]:
    layers = []
    for width, stride in zip(widths, strides, strict=True):
        layers.append(ConvLayer(in_chs, width, stride, norm, **dd))
        in_chs = width
    return layers


class PlainCNN(StagedModel):
    """3×3 convolutions with ReLU, then pooling and a linear head. Takes any size from 8 pixels.

    Args:
        in_chans: Channels of the input.
        num_classes: Outputs of the head; 0 gives the pooled features.
        global_pool: timm's name for the head's pooling.
        img_size: Only sets the size in the cfg.
        widths: Channels of each convolution.
        strides: The stride of each convolution.
        batch_norm: Whether BatchNorm follows each convolution.
        drop_rate: Dropout before the head.
        device: Where the parameters are made.
        dtype: Their type.

    Example:
        >>> model = timm.create_model("plain_cnn_24", widths=(32, 64), strides=(2, 2))
    """

    def __init__(
        self,
        in_chans: int = 1,
        num_classes: int = 10,
        global_pool: str = "avg",
        img_size: int | tuple[int, int] | None = None,
        widths: Sequence[int] = (16, 32, 36),
        strides: Sequence[int] = (2, 2, 2),
        batch_norm: bool = True,
        drop_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dd = DeviceDtype(device=device, dtype=dtype)
        super().__init__(
            stages=conv_layers(in_chans, widths, strides, batch_norm, **dd),
            widths=widths,
            strides=strides,
            norm=nn.Identity(),
            in_chans=in_chans,
            num_classes=num_classes,
            global_pool=global_pool,
            drop_rate=drop_rate,
            min_size=8,
            **dd,
        )


default_cfgs = make_cfgs(
    {"plain_cnn_24": {}}, pool_size=(3, 3), first_conv="stages.0.conv", classifier="head.fc"
)


@register_model
def plain_cnn_24(pretrained: bool = False, **kwargs: Any) -> PlainCNN:
    return build(PlainCNN, "plain_cnn_24", pretrained, **kwargs)
