"""The one head search: a mix of views is chosen on a sample, and heads are solved on all."""

from collections.abc import Sequence

import numpy as np

from ..features.table import Features
from ..features.views import View, with_summaries
from .budget import Budget
from .mixing import choose_mix, kernels_of
from .solver import Fold, Head, Solver
from .targets import Targets

MOST_SEARCHED = 600


def even_sample(strata: np.ndarray, seed: int, most: int = MOST_SEARCHED) -> np.ndarray:
    """Positions to search on: every stratum's first image, then its second, and so on."""
    if len(strata) <= most:
        return np.arange(len(strata))
    random = np.random.RandomState(seed)
    order = random.permutation(len(strata))
    counts = np.bincount(strata)
    # Of very many strata only some are taken, so that each has several images.
    taken = np.lexsort((random.permutation(len(counts)), counts < 2))[: most // 4]
    order = order[np.isin(strata[order], taken)]
    order = order[strata[order].argsort(kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return np.sort(order[turn.argsort(kind="stable")[:most]])


class HeadSearch:
    """Chooses among `views` for these rows of the table, whose labels are `targets`."""

    def __init__(
        self,
        features: Features,
        views: Sequence[View],
        rows: np.ndarray,
        targets: Targets,
        seed: int,
        max_parameters: int | None = None,
    ) -> None:
        self.targets = targets
        sample = even_sample(targets.strata(), seed)
        # The summaries come with the same pass, so that the reference needs no other.
        self.columns = features.read(with_summaries(views), rows[sample])
        self.budget = Budget(
            widths={view: self.columns[view].shape[1] for view in views},
            images=len(rows),
            outputs=len(targets.output_scaling().scale),
            max_parameters=max_parameters,
        )
        self.kernels = kernels_of({view: self.columns[view] for view in self.budget.affordable()})
        everything = np.arange(len(sample))
        self.mix = choose_mix(self.kernels, targets.part(sample), everything, self.budget.trim)
        self.searched_all = len(sample) == len(rows)
        if not self.searched_all:
            self.columns = features.read(with_summaries(list(self.mix.weights)), rows)
        self.solver = Solver(self.columns, targets, self.mix)

    def head(self) -> Head:
        return self.solver.head()

    def hold_out(self, marked: np.ndarray) -> Fold:
        """On few images the mix is chosen without the marked ones too, or it would flatter them."""
        if not self.searched_all:
            return self.solver.hold_out(marked)
        mix = choose_mix(self.kernels, self.targets, np.flatnonzero(~marked), self.budget.trim)
        return Solver(self.columns, self.targets, mix).hold_out(marked)
