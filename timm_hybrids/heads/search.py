"""The one head search: a mix of views is chosen on a sample, and heads are solved on all."""

from collections.abc import Sequence

import numpy as np

from ..features.table import Features
from ..features.views import View, with_summaries
from .budget import Budget
from .mixing import choose_mix, kernels_of
from .race import Race
from .solver import Fold, Head, Solver
from .targets import Targets, even_sample

MOST_SEARCHED = 600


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
        sample = even_sample(targets.strata(), seed, MOST_SEARCHED)
        # Under a budget, the backbone that leads may be one that does not fit.
        admit_all = max_parameters is not None
        race = Race(features, views, rows[sample], targets.part(sample), seed, admit_all)
        self.columns = race.columns
        self.budget = Budget(
            widths={view: self.columns[view].shape[1] for view in views if view in race.columns},
            images=len(rows),
            outputs=len(targets.output_scaling().scale),
            max_parameters=max_parameters,
        )
        affordable = self.budget.affordable()
        self.kernels = {view: race.kernels[view] for view in affordable if view in race.kernels}
        if not self.kernels:  # None of them varies.
            self.kernels = kernels_of({view: self.columns[view] for view in affordable})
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
