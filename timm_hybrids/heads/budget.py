"""Keeping a model within a number of parameters, and its head within a width that can be solved."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..errors import HybridsError, option
from ..features.views import SizedBackbone, View, depths
from ..models.macs import count_parameters
from .mixing import Mix

# The solver's matrix has the smaller of the images and the features on a side.
LARGEST_SYSTEM = 6000
LARGEST_HEAD = 20_000_000


@dataclass(kw_only=True)
class Budget:
    """`widths` has each view's number of features."""

    widths: dict[View, int]
    images: int
    outputs: int
    max_parameters: int | None = None
    _backbone_sizes: dict[tuple[SizedBackbone, int], int] = field(default_factory=dict)

    def _width(self, views: Sequence[View]) -> int:
        return sum(self.widths[view] for view in views)

    def parameters(self, views: Sequence[View]) -> int:
        total = (self._width(views) + 1) * self.outputs
        for backbone, depth in depths(views).items():
            if (backbone, depth) not in self._backbone_sizes:
                self._backbone_sizes[backbone, depth] = count_parameters(backbone.cut(depth))
            total += self._backbone_sizes[backbone, depth]
        return total

    def _excess(self, views: Sequence[View]) -> int:
        """In parameters."""
        widest = LARGEST_SYSTEM
        if self.images <= LARGEST_SYSTEM:
            widest = max(widest, LARGEST_HEAD // self.outputs)
        excess = max(0, self._width(views) - widest) * self.outputs
        if self.max_parameters:
            excess = max(excess, self.parameters(views) - self.max_parameters)
        return excess

    def affordable(self) -> list[View]:
        """The views that fit if they stand alone."""
        if not self.max_parameters:
            return list(self.widths)
        views = [view for view in self.widths if not self._excess([view])]
        if not views:
            smallest = min(self.parameters([view]) for view in self.widths)
            raise too_small(self.max_parameters, smallest)
        return views

    def _smaller(self, views: Sequence[View]) -> Iterator[list[View]]:
        """These views without one, or without all that a backbone gives from some level on."""
        for cut in views:
            yield [view for view in views if view != cut]
            yield [
                view for view in views if view.backbone != cut.backbone or view.level < cut.level
            ]

    def _trimmed_once(self, mix: Mix, excess: int) -> Mix:
        def weight_lost_per_parameter(views: list[View]) -> float:
            lost = 1 - sum(mix.weights[view] for view in views)
            return lost / (excess - self._excess(views) + 1e-9)

        offers = [views for views in self._smaller(list(mix.weights)) if views]
        return mix.only(set(min(offers, key=weight_lost_per_parameter)))

    def trim(self, mix: Mix) -> Mix:
        """Takes away, one after another, whatever costs the least for the parameters it saves."""
        while len(mix.weights) > 1:
            excess = self._excess(list(mix.weights))
            if not excess:
                break
            mix = self._trimmed_once(mix, excess)
        if not self.max_parameters:
            return mix
        # On a device, each view's operators take flash and RAM too: so 8 views for 80,000
        # parameters, and 15 for 300,000.
        most = max(4, math.isqrt(self.max_parameters) // 35)
        return mix.only(sorted(mix.weights, key=lambda view: -mix.weights[view])[:most])


def too_small(max_parameters: int | None, smallest: int) -> HybridsError:
    return HybridsError(
        f"{option('max_parameters', max_parameters)} is too small: "
        f"the smallest model has {smallest:,} parameters."
    )
