"""What `adapt` returns: one backbone behind a grey input, under a linear head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch.nn.functional as F
from timm.layers import to_2tuple
from timm.models import register_model
from torch import Tensor, nn

from ..contracts import Tap
from ..errors import HybridsError
from ..weights.registry import GREY_24
from .backbone import Backbone
from .backbone import Trunk as Trunk  # Estimators that release 0.2.0 pickled look for it here.
from .builder import build, make_cfgs
from .guard import InputGuard
from .linear_head import UnderLinearHead
from .pooling import Pool

RAW_GREY_24 = replace(GREY_24, mean=(0.0,), std=(1.0,))


class Adapter(Backbone, UnderLinearHead):
    """A backbone for grey images in 0..1, under a linear head. `adapt` builds it.

    Args:
        backbone: An architecture's name, or a model that the adapter may cut.
        backbone_args: Constructor arguments for that name.
        backbone_mean: The backbone's normalisation, one value for each of its channels.
        backbone_std: Likewise.
        size: What images are resized to for the backbone.
        depth: The last feature level that is kept.
        pool: The side of the grid that this level is averaged to, "token" or "model".
        invert: Whether the backbone gets `1 - x`.
        frozen: Whether training leaves the backbone's weights and BatchNorm statistics as they
            are.
        img_size: The size of the input.
        in_chans: Always 1.
        num_classes: The head's outputs; 0 gives the features.
        drop_rate: Dropout before the head.
        taps: Several levels to join in place of `pool`, each as the level, pool and weight of a
            `Tap`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        backbone_args: dict[str, object] | None = None,
        backbone_mean: Sequence[float] = (0.485, 0.456, 0.406),
        backbone_std: Sequence[float] = (0.229, 0.224, 0.225),
        size: int | Sequence[int] = 48,
        depth: int = 2,
        pool: Pool = 3,
        invert: bool = False,
        frozen: bool = True,
        img_size: int | tuple[int, int] = 24,
        in_chans: int = 1,
        num_classes: int = 0,
        drop_rate: float = 0.0,
        taps: Sequence[Sequence[Any]] = (),
    ) -> None:
        if in_chans != 1:
            raise HybridsError(f"The adapter takes one channel, not {in_chans}; pass in_chans=1.")
        sides = tuple(to_2tuple(size))
        super().__init__(
            img_size=sides,
            net=backbone,
            args=backbone_args or {},
            mean=backbone_mean,
            std=backbone_std,
            size=sides,
            depth=depth,
            pool=pool,
            taps=[Tap(*tap) for tap in taps],
        )
        self.in_chans = 1
        self.size = sides
        self.invert = invert
        self.frozen = frozen
        # The first guard among the modules must be the one that sees the caller's input.
        trunk = self.trunk
        del self.trunk
        self.guard = InputGuard(1, 4)
        self.trunk = trunk.requires_grad_(not frozen)
        self.add_head(self.mean.new_zeros(1, 1, *to_2tuple(img_size)), num_classes, drop_rate)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.train(mode and not self.frozen)  # Frozen means BatchNorm statistics too.
        return self

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.guard(x)
        if self.invert:
            x = 1 - x
        if x.shape[2:] != self.size:
            # It takes images of any size, which the fixed matrices of `Resize` cannot.
            x = F.interpolate(x, self.size, mode="bicubic")
        return self.trunk(self.normalised(x))


default_cfgs = make_cfgs({"grey_adapter": RAW_GREY_24.to_cfg()}, num_classes=0, classifier="head")


@register_model
def grey_adapter(pretrained: bool = False, **kwargs: Any) -> Adapter:
    """The architecture of what `adapt` returns; see `Adapter` for its arguments."""
    return build(Adapter, "grey_adapter", pretrained, **kwargs)
