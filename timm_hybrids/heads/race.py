"""Which backbones are worth running on every image.

They enter one after another, the cheapest first. Each is tried on a small sample against those
that are already in, and is dropped as soon as it is clearly behind.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..features.table import FeatureColumns, Features
from ..features.views import View, with_summaries
from .mixing import Kernels, LeftOutError, even_mix, kernels_of, rivals
from .targets import Targets, even_sample

# The first sample has a fifth of the images, but at least so many. The next ones are multiples.
FIRST_SAMPLE = 20
GROWTH = (1, 1.5, 2.5)
FEWEST_SCORED = 12
# A rival is clearly behind if its error is higher by this share of what guessing gives, even after
# so many standard errors are taken off.
CLEAR_GAP = 0.03
STANDARD_ERRORS = 2


def _sample_sizes(images: int) -> list[int]:
    """Those that would spare a third of the work or more."""
    first = max(FIRST_SAMPLE, math.ceil(images / 5))
    sizes = [round(first * factor) for factor in GROWTH]
    return [size for size in sizes if 3 * size <= 2 * images]


class Race:
    """For these rows of the table, whose labels are `targets`.

    `columns` has the features of the views that stayed in, and `kernels` their inner products.
    """

    def __init__(
        self,
        features: Features,
        views: Sequence[View],
        rows: np.ndarray,
        targets: Targets,
        seed: int,
        admit_all: bool = False,
    ) -> None:
        self._features = features
        self._rows = rows
        self._targets = targets
        self._seed = seed
        self.columns: FeatureColumns = {}
        self.kernels: Kernels = {}
        first, *others = rivals(views)
        self._admit(first)
        for rival in others:
            if admit_all or self._deserves_a_place(rival):
                self._admit(rival)

    def _deserves_a_place(self, rival: Sequence[View]) -> bool:
        if self._is_won():
            return False
        sizes = _sample_sizes(len(self._rows))
        return not any(self._is_clearly_behind(rival, size) for size in sizes)

    def _admit(self, views: Sequence[View]) -> None:
        # The summaries come with the same pass, so that the reference needs no other.
        self.columns |= self._features.read(with_summaries(views), self._rows)
        self.kernels |= kernels_of({view: self.columns[view] for view in views})

    def _is_won(self) -> bool:
        """Whether the views that are in leave nothing for another backbone to gain."""
        error = LeftOutError(self.kernels, self._targets, np.arange(len(self._rows)))
        if error.scored_images < FIRST_SAMPLE:
            return False
        return self._targets.is_flawless(error.residuals(even_mix(self.kernels)))

    def _is_clearly_behind(self, rival: Sequence[View], size: int) -> bool:
        sample = even_sample(self._targets.strata(), self._seed, size)
        targets = self._targets.part(sample)
        if targets.can_be_scored().sum() < FEWEST_SCORED:
            return False
        columns = self._features.read(with_summaries(rival), self._rows[sample])
        theirs = kernels_of({view: columns[view] for view in rival})
        leaders = {view: kernel[sample][:, sample] for view, kernel in self.kernels.items()}
        error = LeftOutError(leaders | theirs, targets, np.arange(len(sample)))
        gap = error.gain(even_mix(leaders), over=even_mix(theirs))
        return gap.mean - STANDARD_ERRORS * gap.standard_error > CLEAR_GAP
