"""What `fit` and `probe` return: several views of an image, under one linear head."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from timm.layers import to_2tuple
from timm.models import register_model
from torch import Tensor, nn

from .adapter import RAW_GREY_24
from .backbone import Backbone, FeatureMap, Resize
from .builder import Loadable, build, make_cfgs
from .evidence import cell_evidence, on_one_grid, outputs_to_explain
from .guard import InputGuard
from .linear_head import UnderLinearHead
from .macs import count_parameters
from .outputs import HEAD_INPUT, ModelOutputs, spread_layers
from .pooling import SUMMARY, Pool, pool_features

# What a backbone is shown of an image.
IMAGE = "image"
BRIGHTNESS = "brightness"
COLOURS = "colour differences"
INVERTED = "inverted image"
# What is read without a backbone.
STATISTICS = "statistics"
PIXELS = "pixels"

# From red, green and blue to brightness, red less green, and blue less yellow.
_OPPONENTS = ((0.299, 0.587, 0.114), (1.5, -1.5, 0.0), (-0.75, -0.75, 1.5))
_HISTOGRAM_STEPS = 16
_LEAST_LENGTH = 1e-6
# With so many parameters, `predict` gains from packed layers even on a few images.
_FEWEST_WORTH_PACKING = 3_000_000


class StoredView(NamedTuple):
    """A view as config.json stores it. `backbone` is a position among the model's backbones."""

    backbone: int | None
    channels: str
    level: int
    pool: Pool


class Branched(Loadable):
    """Backbones, and the views of an image in 0..1 that they give."""

    opponents: Tensor
    middle: Tensor

    def __init__(
        self, backbones: Sequence[Mapping[str, Any]], img_size: int | Sequence[int], in_chans: int
    ) -> None:
        super().__init__()
        self.in_chans = in_chans
        self.img_size = tuple(to_2tuple(img_size))
        self.guard = InputGuard(in_chans, 1, clips=True)
        self.backbones: Any = nn.ModuleList(
            Backbone(self.img_size, **settings) for settings in backbones
        )
        self.register_buffer("opponents", torch.tensor(_OPPONENTS)[..., None, None])
        # The two colour differences lie about mid grey.
        self.register_buffer("middle", torch.tensor([0.0, 0.5, 0.5]))

    def checked(self, x: Tensor) -> Tensor:
        x = self.guard(x)
        if x.shape[2:] == self.img_size:
            return x
        return F.interpolate(x, self.img_size, mode="bicubic", antialias=True)

    def opponent_channels(self, x: Tensor, first: int, end: int) -> Tensor:
        """Some of brightness and the two colour differences. A grey image has the first alone."""
        if self.in_chans == 1:
            return x
        return F.conv2d(x, self.opponents[first:end], self.middle[first:end])

    def run_branch(
        self, x: Tensor, backbone: int, channels: str, levels: list[int]
    ) -> dict[int, list[FeatureMap]]:
        """Each level's map; two for the colour differences, which are shown as grey images."""
        net = self.backbones[backbone]
        if channels == COLOURS:
            shown = [self.opponent_channels(x, first, first + 1) for first in (1, 2)]
        else:
            if channels == BRIGHTNESS or len(net.mean) == 1:
                x = self.opponent_channels(x, 0, 1)
            shown = [1 - x if channels == INVERTED else x]
        passes = [net.maps(image, levels) for image in shown]
        return {level: [maps[index] for maps in passes] for index, level in enumerate(levels)}

    def read_view(self, x: Tensor, view: StoredView, maps: list[FeatureMap]) -> Tensor:
        """One view's features, from the images and the maps of its level."""
        raise NotImplementedError

    def maps_of_views(
        self, x: Tensor, views: Sequence[StoredView]
    ) -> Iterator[tuple[StoredView, list[FeatureMap]]]:
        """Each view with the maps of its level, for checked images. Each branch runs once."""
        for backbone, channels in dict.fromkeys(view[:2] for view in views):
            branch = [view for view in views if view[:2] == (backbone, channels)]
            maps: dict[int, list[FeatureMap]] = {}
            if backbone is not None:
                levels = sorted({view.level for view in branch})
                maps = self.run_branch(x, backbone, channels, levels)
            for view in branch:
                yield view, maps.get(view.level, [])

    def forward_views(self, x: Tensor, views: Sequence[StoredView]) -> dict[StoredView, Tensor]:
        """The features of each view."""
        x = self.checked(x)
        return {view: self.read_view(x, view, maps) for view, maps in self.maps_of_views(x, views)}

    def views_for(self, layers: Sequence[str]) -> list[StoredView]:
        """The views from which the output and these layers are worked out."""
        raise NotImplementedError

    def outputs_from_views(
        self, features: Mapping[StoredView, Tensor], layers: Sequence[str]
    ) -> ModelOutputs:
        """The rest of the forward pass, which also runs on a table of features."""
        raise NotImplementedError

    def forward_outputs(self, x: Tensor, layers: Sequence[str] = ()) -> ModelOutputs:
        return self.outputs_from_views(self.forward_views(x, self.views_for(layers)), layers)


class BranchedClassifier(Branched, UnderLinearHead):
    """A linear head on several views of an image. `fit` and `probe` build it.

    Args:
        backbones: The arguments of each `Backbone`.
        blocks: For each view, the backbone's number or None, the channels, the level and the
            pooling.
        frozen: Whether training leaves the backbones' weights and BatchNorm statistics as they
            are.
        centred: Whether it holds the mean features of its training images, which maps need.
        img_size: The size of the input, which is in 0..1.
        in_chans: 1 or 3.
        num_classes: The head's outputs; 0 gives the features.
        drop_rate: Dropout before the head.
    """

    gains: Tensor
    centre: Tensor | None
    steps: Tensor
    extra_outputs: tuple[str, ...] = ()

    def __init__(
        self,
        backbones: Sequence[Mapping[str, Any]] = (),
        blocks: Sequence[tuple[int | None, str, int, Pool]] = ((None, PIXELS, 0, 12),),
        frozen: bool = False,
        img_size: int | Sequence[int] = 24,
        in_chans: int = 1,
        num_classes: int = 0,
        drop_rate: float = 0.0,
        centred: bool = False,
    ) -> None:
        super().__init__(backbones, img_size, in_chans)
        self.views = [StoredView(*block) for block in blocks]
        self.frozen = frozen
        self.backbones.requires_grad_(not frozen)
        self.keeps_fast_copy = count_parameters(self.backbones) >= _FEWEST_WORTH_PACKING
        self.register_buffer("gains", torch.ones(len(blocks)))
        self.register_buffer("steps", torch.arange(_HISTOGRAM_STEPS) / _HISTOGRAM_STEPS)
        sides = [view.pool for view in self.views if view.channels == PIXELS]
        self.thumbnails = nn.ModuleDict(
            {str(side): Resize(self.img_size, to_2tuple(side)) for side in sides}
        )
        self.add_head(torch.zeros(1, in_chans, *self.img_size), num_classes, drop_rate)
        self.register_buffer("centre", torch.zeros(self.num_features) if centred else None)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbones.train(mode and not self.frozen)
        return self

    def _above_steps(self, x: Tensor) -> Tensor:
        """N×C×pixels×steps: how far each value lies above each step.

        Its mean over the pixels tells the histogram, in operators that all runtimes have.
        """
        values = self.opponent_channels(x, 0, 3).flatten(2)
        return (values[..., None] - self.steps).relu_()

    def read_view(self, x: Tensor, view: StoredView, maps: list[FeatureMap]) -> Tensor:
        """N×D. Features from a backbone have length 1, but for a summary."""
        if view.channels == PIXELS:
            return self.thumbnails[str(view.pool)](x).flatten(1)
        if view.channels == STATISTICS:
            return self._above_steps(x).mean(2).flatten(1)
        pool = 1 if view.pool == "model" else view.pool
        parts = [pool_features(grid, prefix, pool) for grid, prefix in maps]
        pooled = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return pooled if pool == SUMMARY else F.normalize(pooled, dim=1, eps=_LEAST_LENGTH)

    def _joined(self, features: Mapping[StoredView, Tensor]) -> Tensor:
        parts = [features[view] * self.gains[index] for index, view in enumerate(self.views)]
        return torch.cat(parts, dim=1)

    def forward_features(self, x: Tensor) -> Tensor:
        return self._joined(self.forward_views(x, self.views))

    def _summaries(self) -> dict[str, StoredView]:
        """A summary of each feature map that the head reads, by the name of that layer."""
        views = [view._replace(pool=SUMMARY) for view in self.views if view.backbone is not None]
        return {f"backbone {view.backbone}, {view.channels}, {view.level}": view for view in views}

    def novelty_layers(self) -> list[str]:
        return spread_layers(list(self._summaries()), self.num_features)

    def views_for(self, layers: Sequence[str]) -> list[StoredView]:
        summaries = self._summaries()
        return [*self.views, *(summaries[name] for name in layers if name != HEAD_INPUT)]

    def outputs_from_views(
        self, features: Mapping[StoredView, Tensor], layers: Sequence[str]
    ) -> ModelOutputs:
        joined = self._joined(features)
        summaries = self._summaries()
        return ModelOutputs(
            output=self.forward_head(joined),
            layers={
                name: joined if name == HEAD_INPUT else features[summaries[name]] for name in layers
            },
        )

    @property
    def can_explain(self) -> bool:
        has_places = any(view.pool != "model" for view in self.views)
        return self.centre is not None and has_places

    def _view_evidence(
        self, x: Tensor, view: StoredView, maps: list[FeatureMap], weights: Tensor, centre: Tensor
    ) -> list[Tensor]:
        """Maps whose means add up to the sum of `weights * (features - centre)` for one view."""
        pool = 1 if view.pool == "model" else view.pool
        if view.channels == PIXELS:
            maps = [FeatureMap(self.thumbnails[str(pool)](x), None)]
        elif view.channels == STATISTICS:
            grid = self._above_steps(x).transpose(2, 3).flatten(1, 2).unflatten(2, self.img_size)
            maps = [FeatureMap(grid, None)]
            pool = 1
        else:
            pooled = torch.cat([pool_features(grid, prefix, pool) for grid, prefix in maps], 1)
            length = pooled.norm(dim=1, keepdim=True).clamp(min=_LEAST_LENGTH)
            weights = weights / length
            centre = centre * length
        parts = zip(maps, weights.chunk(len(maps), 1), centre.chunk(len(maps), 1), strict=True)
        return [cell_evidence(level, pool, weight, mean) for level, weight, mean in parts]

    def forward_explained(
        self, x: Tensor, layers: Sequence[str] = (), tag_thresholds: Sequence[float] = ()
    ) -> ModelOutputs:
        """With a map of the evidence for the largest output, or for the tags that are given.

        The map's mean is how far that output lies above the one for the mean training image.
        """
        assert self.centre is not None and isinstance(self.head, nn.Linear)
        x = self.checked(x)
        maps = dict(self.maps_of_views(x, self.views_for(layers)))
        features = {view: self.read_view(x, view, maps[view]) for view in maps}
        outputs = self.outputs_from_views(features, layers)
        weights = outputs_to_explain(outputs.output, tag_thresholds) @ self.head.weight
        evidence = []
        start = 0
        for view, gain in zip(self.views, self.gains, strict=True):
            columns = slice(start, start + features[view].shape[1])
            view_weights = gain * weights[:, columns]
            centre = self.centre[None, columns] / gain
            evidence += self._view_evidence(x, view, maps[view], view_weights, centre)
            start = columns.stop
        return replace(outputs, map=on_one_grid(evidence))


default_cfgs = make_cfgs(
    {"branched_classifier": RAW_GREY_24.to_cfg()}, num_classes=0, classifier="head"
)


@register_model
def branched_classifier(pretrained: bool = False, **kwargs: Any) -> BranchedClassifier:
    """The architecture of the classifiers that `fit` and `probe` write."""
    return build(BranchedClassifier, "branched_classifier", pretrained, **kwargs)
