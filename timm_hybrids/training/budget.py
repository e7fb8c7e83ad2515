"""Keeping a model within a number of parameters, and its head within a width that can be solved."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ..errors import HybridsError, option
from ..features.views import Block, Source, depths
from ..models.macs import count_parameters
from .mixing import Mix

# The solver's matrix has the smaller of the images and the features on a side.
LARGEST_SYSTEM, LARGEST_HEAD = 6000, 20_000_000


@dataclass
class Budget:
    """`widths` has each block's number of features."""

    widths: dict[Block, int]
    images: int
    classes: int
    max_parameters: int | None = None
    _backbones: dict[tuple[Source, int], int] = field(default_factory=dict)

    def _width(self, blocks: Collection[Block]) -> int:
        return sum(self.widths[block] for block in blocks)

    def parameters(self, blocks: Collection[Block]) -> int:
        cuts = depths(blocks).items()
        for source, depth in cuts - self._backbones.keys():
            self._backbones[source, depth] = count_parameters(source.cut(depth))
        return sum(self._backbones[cut] for cut in cuts) + (self._width(blocks) + 1) * self.classes

    def _excess(self, blocks: Collection[Block]) -> int:
        """In parameters."""
        widest = (
            LARGEST_SYSTEM
            if self.images > LARGEST_SYSTEM
            else max(LARGEST_SYSTEM, LARGEST_HEAD // self.classes)
        )
        excess = max(0, self._width(blocks) - widest) * self.classes
        return (
            max(excess, self.parameters(blocks) - self.max_parameters)
            if self.max_parameters
            else excess
        )

    def affordable(self) -> list[Block]:
        """The blocks that fit if they stand alone."""
        blocks = [
            block for block in self.widths if not self.max_parameters or not self._excess([block])
        ]
        if not blocks:
            raise too_small(
                self.max_parameters, min(self.parameters([block]) for block in self.widths)
            )
        return blocks

    def _cuts(self, blocks: Collection[Block]) -> Iterator[set[Block]]:
        """One block, or all that a source gives from some level on."""
        for one in blocks:
            yield {one}
            yield {
                other for other in blocks if other.source == one.source and other.level >= one.level
            }

    def trim(self, mix: Mix) -> Mix:
        """Takes away, one after another, whatever costs the least weight for each parameter that it saves."""
        while len(mix.weights) > 1 and (excess := self._excess(blocks := set(mix.weights))):
            prices = [
                (
                    sum(mix.weights[block] for block in cut)
                    / (excess - self._excess(blocks - cut) + 1e-9),
                    cut,
                )
                for cut in self._cuts(mix.weights)
                if cut != blocks
            ]
            mix = mix.only(blocks - min(prices, key=lambda offer: offer[0])[1])
        # On a device, each block's operators take flash and RAM too: 8 blocks for 80,000 parameters, 15 for 300,000.
        most = max(4, math.isqrt(self.max_parameters) // 35) if self.max_parameters else None
        return mix.only(sorted(mix.weights, key=lambda block: -mix.weights[block])[:most])


def too_small(max_parameters: int | None, smallest: int) -> HybridsError:
    return HybridsError(
        f"{option('max_parameters', max_parameters)} is too small: the smallest model has {smallest:,} parameters."
    )
