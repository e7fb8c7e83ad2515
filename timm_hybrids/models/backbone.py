"""A timm model as a source of feature maps: at one size, normalised, and cut at a depth."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import timm
import torch
import torch.nn.functional as F
from timm.layers import get_channel_dim
from timm.models import FeatureListNet
from torch import Tensor, nn

from ..contracts import Tap
from ..errors import HybridsError
from .folding import fold_cnn, mark_fused
from .pooling import Pool, pool_features, tap_features


class FeatureMap(NamedTuple):
    """One level: its N×C×H×W map, and any class and register tokens."""

    grid: Tensor
    prefix: Tensor | None


def has_tokens(net: nn.Module) -> bool:
    return hasattr(net, "num_prefix_tokens")


def set_size(net: Any, size: tuple[int, ...]) -> None:
    """Makes a timm model take images of this size."""
    config = timm.models.get_model_input_config(net)
    if not config["fixed_input_size"] or tuple(config["input_size"][1:]) == size:
        return
    if not hasattr(net, "set_input_size"):
        side = config["input_size"][1]
        raise HybridsError(f"This backbone takes one size only; pass size={side}.")
    net.set_input_size(img_size=size)


class Trunk(nn.Module):
    """A timm model without the layers past `depth`.

    With `taps`, it gives those levels joined, and `pool` is unused.
    """

    def __init__(self, net: Any, depth: int, pool: Pool, taps: Sequence[Tap] = ()) -> None:
        super().__init__()
        count = len(net.feature_info)
        if not -count <= depth < count:
            raise HybridsError(
                f"depth {depth} is out of range: this backbone has levels 0 to {count - 1}."
            )
        self.depth = depth % count
        self.pool = pool
        self.taps = tuple(taps)
        self.tokens = has_tokens(net)
        self.channel_axis = get_channel_dim(getattr(net, "output_fmt", "NCHW"))
        if not all(0 <= tap.level <= self.depth for tap in taps):
            raise HybridsError(
                f"The levels of taps must lie between 0 and the depth, {self.depth}."
            )
        if pool == "model":
            if self.depth != count - 1:
                raise HybridsError(
                    "pool='model' is the backbone's own head input, so it needs depth=-1."
                )
            net.reset_classifier(0)
        elif pool != "token" and not (isinstance(pool, int) and pool > 0):
            raise HybridsError(f"pool must be a grid size, 'token' or 'model', got {pool!r}.")
        elif hasattr(net, "prune_intermediate_layers"):
            net.prune_intermediate_layers([self.depth], prune_norm=not self.tokens)
        else:
            net = FeatureListNet(net, tuple(range(self.depth + 1)), flatten_sequential=True)
        self.net = net

    def maps(self, x: Tensor, levels: list[int]) -> list[FeatureMap]:
        if isinstance(self.net, FeatureListNet):
            grids = self.net(x)
            return [
                FeatureMap(grids[level].movedim(self.channel_axis, 1), None) for level in levels
            ]
        options = {"norm": self.tokens, "stop_early": True, "intermediates_only": True}
        if self.tokens and self.net.num_prefix_tokens:
            pairs = self.net.forward_intermediates(x, levels, return_prefix_tokens=True, **options)
            return [FeatureMap(grid, prefix) for grid, prefix in pairs]
        grids = self.net.forward_intermediates(x, indices=levels, **options)
        return [FeatureMap(grid, None) for grid in grids]

    def forward(self, x: Tensor) -> Tensor:
        if self.taps:
            levels = sorted({tap.level for tap in self.taps})
            maps = dict(zip(levels, self.maps(x, levels), strict=True))
            return torch.cat([tap_features(maps[tap.level].grid, tap) for tap in self.taps], dim=1)
        if self.pool == "model":
            return self.net(x)
        last = self.maps(x, [self.depth])[0]
        return pool_features(last.grid, last.prefix, self.pool)

    def fuse(self) -> Self:
        if mark_fused(self):
            fold_cnn(self)
        return self


class Resize(nn.Module):
    """Bicubic and antialiased, as two matrix products, which every runtime has."""

    down: Tensor
    across: Tensor

    def __init__(self, before: Sequence[int], after: Sequence[int]) -> None:
        super().__init__()
        for name, old, new in zip(("down", "across"), before, after, strict=True):
            steps = torch.eye(old, dtype=torch.float32)[None, None]
            matrix = F.interpolate(steps, (new, old), mode="bicubic", antialias=True)[0, 0]
            self.register_buffer(name, matrix.to(torch.get_default_dtype()))

    def forward(self, x: Tensor) -> Tensor:
        x = F.linear(x, self.across).transpose(2, 3)
        return F.linear(x, self.down).transpose(2, 3)


class Backbone(nn.Module):
    """A timm model at one size, behind its own normalisation.

    Args:
        img_size: The size of the images, in 0..1, that it is given.
        net: An architecture's name, or a model that may be cut.
        args: Constructor arguments for that name.
        mean: The model's normalisation, one value for each of its channels.
        std: Likewise.
        size: What the images are resized to.
        depth: The last level that is kept. None keeps the whole model but its classifier.
        pool: How the trunk pools that level, if it is called as a whole.
        taps: Several levels that it then joins instead.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        img_size: Sequence[int],
        net: Any,
        args: Mapping[str, Any],
        mean: Sequence[float],
        std: Sequence[float],
        size: Sequence[int],
        depth: int | None,
        pool: Pool = 1,
        taps: Sequence[Tap] = (),
    ) -> None:
        super().__init__()
        if isinstance(net, str):
            net = timm.create_model(net, **args)
        set_size(net, tuple(size))
        if depth is None:
            net.reset_classifier(0)
        self.resize = nn.Identity() if tuple(size) == tuple(img_size) else Resize(img_size, size)
        self.trunk = net if depth is None else Trunk(net, depth, pool, taps)
        like = next(net.parameters())
        self.register_buffer("mean", like.new_tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", like.new_tensor(std).view(-1, 1, 1))

    def normalised(self, x: Tensor) -> Tensor:
        # Broadcasting repeats a grey channel, each copy with its own statistics.
        return (x - self.mean) / self.std

    def maps(self, x: Tensor, levels: list[int]) -> list[FeatureMap]:
        """The whole model's features come as a map of one cell."""
        x = self.normalised(self.resize(x))
        if isinstance(self.trunk, Trunk):
            return self.trunk.maps(x.contiguous(memory_format=torch.channels_last), levels)
        return [FeatureMap(self.trunk(x)[..., None, None], None)]
