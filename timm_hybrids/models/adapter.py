"""Puts a backbone behind a 1-channel, 0..1 input: resize, repeat, normalise, cut at a depth, pool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from timm.layers import get_channel_dim, to_2tuple
from timm.models import FeatureListNet, register_model
from torch import Tensor, nn

from ..contracts import Tap
from ..errors import HybridsError
from ..weights.registry import GREY_24
from .builder import Loadable, build, make_cfgs
from .folding import fold_cnn, mark_fused
from .guard import InputGuard
from .pooling import Pool, pool_features, tap_features

RAW_GREY_24 = replace(GREY_24, mean=(0.0,), std=(1.0,))


def has_tokens(backbone: nn.Module) -> bool:
    return hasattr(backbone, "num_prefix_tokens")


def set_size(backbone: Any, size: tuple[int, ...]) -> None:
    """Makes a backbone take images of this size."""
    live = timm.models.get_model_input_config(backbone)
    if live["fixed_input_size"] and tuple(live["input_size"][1:]) != size:
        if not hasattr(backbone, "set_input_size"):
            raise HybridsError(
                f"This backbone takes one size only; pass size={live['input_size'][1]}."
            )
        backbone.set_input_size(img_size=size)


class Trunk(nn.Module):
    """A backbone without the layers past `depth`. With `taps`, it gives those levels joined, and `pool` is unused."""

    def __init__(self, backbone: Any, depth: int, pool: Pool, taps: Sequence[Tap] = ()) -> None:
        super().__init__()
        self.pool, self.taps, self.tokens = pool, tuple(taps), has_tokens(backbone)
        self.channel_axis = get_channel_dim(getattr(backbone, "output_fmt", "NCHW"))
        levels = len(backbone.feature_info)
        if not -levels <= depth < levels:
            raise HybridsError(
                f"depth {depth} is out of range: this backbone has levels 0 to {levels - 1}."
            )
        self.depth = depth % levels
        if not all(0 <= tap.level <= self.depth for tap in taps):
            raise HybridsError(
                f"The levels of taps must lie between 0 and the depth, {self.depth}."
            )
        if pool == "model":
            if self.depth != levels - 1:
                raise HybridsError(
                    "pool='model' is the backbone's own head input, so it needs depth=-1."
                )
            backbone.reset_classifier(0)
        elif pool != "token" and not (isinstance(pool, int) and pool > 0):
            raise HybridsError(f"pool must be a grid size, 'token' or 'model', got {pool!r}.")
        elif hasattr(backbone, "prune_intermediate_layers"):
            backbone.prune_intermediate_layers([self.depth], prune_norm=not self.tokens)
        else:
            backbone = FeatureListNet(
                backbone, tuple(range(self.depth + 1)), flatten_sequential=True
            )
        self.net = backbone

    def maps(self, x: Tensor, depths: list[int]) -> list[tuple[Tensor, Tensor | None]]:
        """The N×C×H×W map, and any class and register tokens, at each depth."""
        if isinstance(self.net, FeatureListNet):
            maps = self.net(x)
            return [(maps[depth].movedim(self.channel_axis, 1), None) for depth in depths]
        prefixed = (
            {"return_prefix_tokens": True} if self.tokens and self.net.num_prefix_tokens else {}
        )
        taken = self.net.forward_intermediates(
            x,
            indices=depths,
            norm=self.tokens,
            stop_early=True,
            intermediates_only=True,
            **prefixed,
        )
        return taken if prefixed else [(grid, None) for grid in taken]

    def forward(self, x: Tensor) -> Tensor:
        if self.taps:
            levels = sorted({tap.level for tap in self.taps})
            maps = self.maps(x, levels)
            return torch.cat(
                [tap_features(maps[levels.index(tap.level)][0], tap) for tap in self.taps], dim=1
            )
        return (
            self.net(x)
            if self.pool == "model"
            else pool_features(*self.maps(x, [self.depth])[0], self.pool)
        )

    def fuse(self) -> Self:
        if mark_fused(self):
            fold_cnn(self)
        return self


class UnderLinearHead(Loadable):
    """timm's classifier interface, for a model whose `forward_features` gives a vector."""

    def forward_features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def add_head(self, image: Tensor, num_classes: int, drop_rate: float) -> None:
        with torch.no_grad():
            self.num_features = self.head_hidden_size = self.eval().forward_features(image).shape[1]
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)
        self.train()

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        self.head: nn.Module = head.to(next(self.buffers())).train(self.training)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return x if pre_logits else self.head(self.head_drop(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class Adapter(UnderLinearHead):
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
        frozen: Whether training leaves the backbone's weights and BatchNorm statistics as they are.
        img_size: The size of the input.
        in_chans: Always 1.
        num_classes: The head's outputs; 0 gives the features.
        drop_rate: Dropout before the head.
        taps: Several levels to join in place of `pool`, each as the level, pool and weight of a `Tap`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: Any = "resnet18",
        backbone_args: dict[str, Any] | None = None,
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
        super().__init__()
        if in_chans != 1:
            raise HybridsError(f"The adapter takes one channel, not {in_chans}; pass in_chans=1.")
        if isinstance(backbone, str):
            backbone = timm.create_model(backbone, **(backbone_args or {}))
        self.in_chans, self.size, self.invert, self.frozen = (
            1,
            tuple(to_2tuple(size)),
            invert,
            frozen,
        )
        set_size(backbone, self.size)
        self.guard = InputGuard(1, 4)
        self.trunk = Trunk(backbone, depth, pool, [Tap(*tap) for tap in taps]).requires_grad_(
            not frozen
        )
        like = next(self.trunk.parameters())
        self.register_buffer("mean", like.new_tensor(backbone_mean).view(-1, 1, 1))
        self.register_buffer("std", like.new_tensor(backbone_std).view(-1, 1, 1))
        self.add_head(like.new_zeros(1, 1, *to_2tuple(img_size)), num_classes, drop_rate)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.train(mode and not self.frozen)  # Frozen means BatchNorm statistics too.
        return self

    def backbone_input(self, x: Tensor) -> Tensor:
        x = self.guard(x)
        if self.invert:
            x = 1 - x
        if x.shape[2:] != self.size:
            x = F.interpolate(x, self.size, mode="bicubic")
        return (
            x - self.mean
        ) / self.std  # Broadcasting repeats the channel, each copy with its own statistics.

    def forward_features(self, x: Tensor) -> Tensor:
        return self.trunk(self.backbone_input(x))


default_cfgs = make_cfgs({"grey_adapter": RAW_GREY_24.to_cfg()}, num_classes=0, classifier="head")


@register_model
def grey_adapter(pretrained: bool = False, **kwargs: Any) -> Adapter:
    """The architecture of what `adapt` returns; see `Adapter` for its arguments."""
    return build(Adapter, "grey_adapter", pretrained, **kwargs)
