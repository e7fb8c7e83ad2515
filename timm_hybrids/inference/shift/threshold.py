"""The novelty above which an image is flagged, so that familiar ones are flagged at some rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
import torch
from torch import Tensor

_RANKS = "threshold/ranks"
_NOVELTY = "threshold/novelty"
_IMAGES = "threshold/images"
_INDEPENDENT = "novelty/independent"
# Formats 2 and 3 list the novelty of every held-out image.
_EVERY_IMAGE = "novelty/held_out"
_NORMAL = NormalDist()


def _interpolate(at: float, points: np.ndarray, values: np.ndarray) -> float:
    """Linearly; and past either end, along the line through both ends. The points ascend."""
    nearest = float(np.clip(at, points[0], points[-1]))
    span = points[-1] - points[0]
    slope = (values[-1] - values[0]) / span if span > 0 else 0.0
    return float(np.interp(nearest, points, values) + slope * (at - nearest))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """How the novelty of familiar images that were not learnt is spread.

    Args:
        ranks: Some places among those images, where 1 is the oddest.
        novelty: The novelty at each of these places.
        images: How many images there were.
        independent: How many independent groups they made.
        whole_ranks: Whether a rate is rounded down to a rank, as it was in formats 2 and 3.
    """

    ranks: np.ndarray
    novelty: np.ndarray
    images: int
    independent: int
    whole_ranks: bool = False

    @classmethod
    def of(cls, held_out: Tensor, independent: int) -> Self:
        """From each image's novelty, of which none is kept.

        Anyone with the model can work out an image's novelty, so a list of them would tell who
        was in the data. Only ranks 1, 2, 4 and so on are kept, each as the middle of its cell
        on a coarse grid. The top of the cell would flag fewer images than the rate says.
        """
        values = np.sort(held_out.double().numpy())[::-1]
        count = len(values)
        doubling = [2**power for power in range(count.bit_length() - 1)]
        ranks = np.unique([*doubling, math.ceil(count / 2), math.ceil(0.8 * count)])
        median, high = np.quantile(values, [0.5, 0.9])
        spread = max(high - median, 1e-3 * abs(median), 1e-4)
        step = 2.0 ** math.floor(math.log2(spread / 12))
        at_ranks = values[ranks - 1]
        # Equal images are flagged all together or not at all, so they must stay under the value.
        is_tied = (np.abs(values - at_ranks[:, None]) < step / 1000).sum(1) > 1
        cells = np.floor(at_ranks / step)
        holds_a_tie = np.isin(cells, cells[is_tied])
        rounded = step * (cells + np.where(holds_a_tie, 1, 0.5))
        return cls(ranks=ranks, novelty=rounded, images=count, independent=independent)

    def rate_that_holds(self, rate: float) -> float:
        """A new image is the oddest of n + 1 once in n + 1, so no lower rate can be promised."""
        return max(rate, 1 / (self.independent + 1))

    def _rank(self, rate: float) -> float:
        """Between two ranks, since whole ones would make 2.6% of a rate of 5% with 38 images."""
        rank = min(self.images, self.rate_that_holds(rate) * (self.images + 1))
        return math.floor(rank + 1e-9) if self.whole_ranks else rank

    def _normal_score(self, rank: float) -> float:
        """Against this, novelty is nearly a straight line."""
        return _NORMAL.inv_cdf(rank / (self.images + 1))

    def _normal_scores(self) -> np.ndarray:
        return np.array([self._normal_score(rank) for rank in self.ranks.tolist()])

    def threshold_at(self, rate: float) -> float:
        score = self._normal_score(self._rank(rate))
        # As a float32, so that every runtime compares with the same number.
        return float(np.float32(_interpolate(score, self._normal_scores(), self.novelty)))

    def rate_at(self, threshold: float) -> float:
        """The share of familiar images above this novelty, or the lowest that can be promised."""
        if threshold >= self.novelty[0]:
            return self.rate_that_holds(0)
        score = _interpolate(-threshold, -self.novelty, self._normal_scores())
        return self.rate_that_holds(_NORMAL.cdf(score))

    def chance_of(self, flagged: int, images: int, rate: float) -> float:
        """That at least so many of these independent, familiar images are flagged.

        The threshold is itself drawn from a sample, which makes the count beta-binomial.
        """
        from scipy.stats import betabinom

        share = self._rank(rate) / (self.images + 1)
        size = self.independent + 1
        counts = range(flagged, images + 1)
        return float(betabinom.pmf(counts, images, share * size, (1 - share) * size).sum())

    def to_tensors(self) -> dict[str, Tensor]:
        return {
            _RANKS: torch.from_numpy(self.ranks).long(),
            _NOVELTY: torch.from_numpy(self.novelty).float(),
            _IMAGES: torch.tensor(self.images),
            _INDEPENDENT: torch.tensor(self.independent),
        }

    @classmethod
    def stored_in(cls, reference: Mapping[str, Tensor]) -> Self | None:
        """None for a reference of format 1, and for one of too few images."""
        if {_RANKS, _NOVELTY, _IMAGES, _INDEPENDENT} <= reference.keys():
            ranks = reference[_RANKS].numpy()
            novelty = reference[_NOVELTY]
            images = int(reference[_IMAGES])
        elif {_EVERY_IMAGE, _INDEPENDENT} <= reference.keys():
            novelty = reference[_EVERY_IMAGE].flip(0)
            images = len(novelty)
            ranks = np.arange(1, images + 1)
        else:
            return None
        return cls(
            ranks=ranks,
            novelty=novelty.double().numpy(),
            images=images,
            independent=int(reference[_INDEPENDENT]),
            whole_ranks=_RANKS not in reference,
        )


def without_listed_images(reference: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A reference of any format as it may be written today: with no image's own novelty."""
    tensors = dict(reference)
    if {_EVERY_IMAGE, _INDEPENDENT} <= tensors.keys():
        held_out = tensors.pop(_EVERY_IMAGE)
        tensors |= Calibration.of(held_out, int(tensors[_INDEPENDENT])).to_tensors()
    return tensors
