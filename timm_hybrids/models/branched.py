"""What `fit` and `probe` return: several views of an image, each through a cut backbone, under one linear head."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from timm.layers import to_2tuple
from timm.models import register_model
from torch import Tensor, nn

from .adapter import RAW_GREY_24, Trunk, UnderLinearHead, set_size
from .builder import Loadable, build, make_cfgs
from .guard import InputGuard
from .pooling import Pool, pool_features

IMAGE, BRIGHTNESS, COLOURS, INVERTED = "image", "brightness", "colour differences", "inverted image"
STATISTICS, PIXELS = "statistics", "pixels"
# From red, green and blue to brightness, red less green, and blue less yellow; the last two about mid grey.
_OPPONENTS = ((0.299, 0.587, 0.114), (1.5, -1.5, 0.0), (-0.75, -0.75, 1.5))
_STEPS = 16

Maps = list[tuple[Tensor, Tensor | None]]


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
        return F.linear(F.linear(x, self.across).transpose(2, 3), self.down).transpose(2, 3)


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
    ) -> None:
        super().__init__()
        net = timm.create_model(net, **args) if isinstance(net, str) else net
        set_size(net, tuple(size))
        if depth is None:
            net.reset_classifier(0)
        self.resize = nn.Identity() if tuple(size) == tuple(img_size) else Resize(img_size, size)
        self.trunk: Any = net if depth is None else Trunk(net, depth, 1)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor, levels: list[int]) -> Maps:
        """Each level's map and class token. The whole model's features come as a map of one cell."""
        x = (self.resize(x) - self.mean) / self.std  # Broadcasting repeats a grey channel.
        if isinstance(self.trunk, Trunk):
            return self.trunk.maps(x.contiguous(memory_format=torch.channels_last), levels)
        return [(self.trunk(x)[..., None, None], None)]


class Branched(Loadable):
    """Backbones, and the views of an image in 0..1 that they are given."""

    opponents: Tensor
    middle: Tensor

    def __init__(
        self, backbones: Sequence[Mapping[str, Any]], img_size: int | Sequence[int], in_chans: int
    ) -> None:
        super().__init__()
        self.in_chans, self.img_size = in_chans, tuple(to_2tuple(img_size))
        self.guard = InputGuard(in_chans, 1, clips=True)
        self.backbones: Any = nn.ModuleList(
            Backbone(self.img_size, **settings) for settings in backbones
        )
        self.register_buffer("opponents", torch.tensor(_OPPONENTS)[..., None, None])
        self.register_buffer("middle", torch.tensor([0.0, 0.5, 0.5]))

    def checked(self, x: Tensor) -> Tensor:
        x = self.guard(x)
        return (
            x
            if x.shape[2:] == self.img_size
            else F.interpolate(x, self.img_size, mode="bicubic", antialias=True)
        )

    def channels(self, x: Tensor, first: int, end: int) -> Tensor:
        """Some of brightness and the two colour differences. A grey image has the first alone."""
        return (
            x
            if self.in_chans == 1
            else F.conv2d(x, self.opponents[first:end], self.middle[first:end])
        )

    def maps(self, x: Tensor, backbone: int, view: str, levels: list[int]) -> list[Maps]:
        """For each image of the view: one, or two for the colour differences, which are shown as grey images."""
        net = self.backbones[backbone]
        if view == COLOURS:
            return [net(self.channels(x, channel, channel + 1), levels) for channel in (1, 2)]
        if view == BRIGHTNESS or len(net.mean) == 1:
            x = self.channels(x, 0, 1)
        return [net(1 - x if view == INVERTED else x, levels)]


class BranchedClassifier(Branched, UnderLinearHead):
    """A linear head on blocks of features. `fit` and `probe` build it.

    Args:
        backbones: The arguments of each `Backbone`.
        blocks: For each, the backbone's number or None, the view, the level and the pooling.
        frozen: Whether training leaves the backbones' weights and BatchNorm statistics as they are.
        img_size: The size of the input, which is in 0..1.
        in_chans: 1 or 3.
        num_classes: The head's outputs; 0 gives the features.
        drop_rate: Dropout before the head.
    """

    gains: Tensor
    steps: Tensor

    def __init__(
        self,
        backbones: Sequence[Mapping[str, Any]] = (),
        blocks: Sequence[tuple[int | None, str, int, Pool]] = ((None, PIXELS, 0, 12),),
        frozen: bool = False,
        img_size: int | Sequence[int] = 24,
        in_chans: int = 1,
        num_classes: int = 0,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__(backbones, img_size, in_chans)
        self.reads, self.frozen = [tuple(block) for block in blocks], frozen
        self.backbones.requires_grad_(not frozen)
        self.register_buffer("gains", torch.ones(len(blocks)))
        self.register_buffer("steps", torch.arange(_STEPS) / _STEPS)
        sides = {pool for _, view, _, pool in blocks if view == PIXELS}
        self.thumbnails = nn.ModuleDict(
            {str(side): Resize(self.img_size, to_2tuple(side)) for side in sides}
        )
        self.add_head(torch.zeros(1, in_chans, *self.img_size), num_classes, drop_rate)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbones.train(mode and not self.frozen)
        return self

    def _plain(self, x: Tensor, view: str, pool: Pool) -> Tensor:
        if view == PIXELS:
            return self.thumbnails[str(pool)](x).flatten(1)
        # How far each channel lies above each step, on average: its histogram, in operators that all runtimes have.
        return (
            (self.channels(x, 0, 3).flatten(2)[..., None] - self.steps).relu_().mean(2).flatten(1)
        )

    def forward_blocks(self, x: Tensor) -> list[Tensor]:
        """The N×D features of each block. Those from a backbone have length 1."""
        x, parts = self.checked(x), []
        for (backbone, view), own in groupby(self.reads, lambda block: block[:2]):
            taps: list[Any] = [block[2:] for block in own]
            if backbone is None:
                parts += [self._plain(x, view, pool) for _, pool in taps]
                continue
            levels = sorted({level for level, _ in taps})
            images = self.maps(x, backbone, view, levels)
            for level, pool in taps:
                pooled = [
                    pool_features(*maps[levels.index(level)], 1 if pool == "model" else pool)
                    for maps in images
                ]
                parts.append(
                    F.normalize(torch.cat(pooled, 1) if pooled[1:] else pooled[0], dim=1, eps=1e-6)
                )
        return parts

    def forward_features(self, x: Tensor) -> Tensor:
        return torch.cat(
            [part * self.gains[index] for index, part in enumerate(self.forward_blocks(x))], dim=1
        )


default_cfgs = make_cfgs(
    {"branched_classifier": RAW_GREY_24.to_cfg()}, num_classes=0, classifier="head"
)


@register_model
def branched_classifier(pretrained: bool = False, **kwargs: Any) -> BranchedClassifier:
    """The architecture of the classifiers that `fit` and `probe` write."""
    return build(BranchedClassifier, "branched_classifier", pretrained, **kwargs)
