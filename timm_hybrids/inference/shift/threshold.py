"""The novelty above which an image is flagged, such that familiar images are flagged at a given rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_HELD_OUT, _INDEPENDENT = "novelty/held_out", "novelty/independent"


@dataclass(frozen=True)
class Threshold:
    """`held_out` is the sorted novelty of familiar images that were not learnt; `independent` counts their units."""

    held_out: Tensor
    independent: int

    def rate_that_holds(self, rate: float) -> float:
        """A new image is the oddest of n + 1 with a chance of 1 / (n + 1), so no lower rate can be promised."""
        return max(rate, 1 / (self.independent + 1))

    def _rank(self, rate: float) -> int:
        return min(
            len(self.held_out),
            math.floor(self.rate_that_holds(rate) * (len(self.held_out) + 1) + 1e-9),
        )

    def at(self, rate: float) -> float:
        return float(self.held_out[-self._rank(rate)])

    def chance_of(self, flagged: int, images: int, rate: float) -> float:
        """That at least so many of these independent, familiar images are flagged.

        The threshold is itself drawn from a sample, which makes the count beta-binomial.
        """
        from scipy.stats import betabinom

        share, size = self._rank(rate) / (len(self.held_out) + 1), self.independent + 1
        return float(
            betabinom.pmf(
                range(flagged, images + 1), images, share * size, (1 - share) * size
            ).sum()
        )

    def to_tensors(self) -> dict[str, Tensor]:
        return {_HELD_OUT: self.held_out, _INDEPENDENT: torch.tensor(self.independent)}

    @classmethod
    def stored_in(cls, reference: Mapping[str, Tensor]) -> Self | None:
        """None for a reference of format 1, and for one of too few images."""
        whole = _HELD_OUT in reference and _INDEPENDENT in reference
        return cls(reference[_HELD_OUT], int(reference[_INDEPENDENT])) if whole else None
