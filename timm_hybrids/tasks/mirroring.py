"""Learning from mirror images too, but only where held-out labels show what a mirror does.

A mirror leaves a count as it is, turns an angle the other way, and makes nonsense of a tag such
as "left". So nothing is assumed: each way is tried on left-out images. Wrong labels for the mirror
images raise the error several times over.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..features.training_data import TrainingData
from ..features.views import Pretrained, with_summaries
from ..heads.mixing import kernels_of
from ..heads.ridge import USUAL_PENALTY, left_out_errors
from ..heads.search import MOST_SEARCHED, HeadSearch
from ..heads.solver import Fold, GivesHeads, Head
from ..heads.targets import Targets
from .base import LearningOptions
from .head_task import HeadTask

FEWEST_GROUPS = 20
# Mirror images may raise no output's error by more than this factor, which luck alone can.
TOLERANCE = 1.1
# Near the error of guessing, which is 1, wrong labels would not show.
LARGEST_ERROR = 0.7


class MirrorTrial:
    """Errors on left-out images, of a head on an even mix of views.

    `kernel` is of N images followed by their mirror images, and `targets` are those of the N.
    """

    def __init__(self, kernel: Tensor, targets: Targets) -> None:
        self.kernel = kernel
        self.targets = targets
        self.twice = targets.part(np.tile(np.arange(len(targets)), 2))

    def part(self, positions: np.ndarray) -> "MirrorTrial":
        pairs = np.concatenate([positions, positions + len(self.targets)])
        return MirrorTrial(self.kernel[pairs][:, pairs], self.targets.part(positions))

    def with_mirrored(self, values: Tensor) -> Targets:
        return replace(self.twice, values=torch.cat([self.targets.values, values]))

    def residuals(self, matrix: Tensor) -> Tensor:
        """Those of the N images, for a matrix with a row for each of them, or for all 2N."""
        count = len(matrix)
        kernel = self.kernel[:count, :count]
        weights = self.twice.weights()[:count]
        centred = matrix - weights @ matrix / count
        errors = left_out_errors(kernel, centred, weights, self.twice.groups[:count], USUAL_PENALTY)
        return errors[: len(self.targets)]

    def errors(self, mirrored_values: Tensor | None) -> Tensor:
        """For each output, as a share of its variance. With None, no mirror image is learnt."""
        values = self.targets.values
        spread = values.std(0, correction=0).clamp(min=1e-12)
        learnt = values if mirrored_values is None else torch.cat([values, mirrored_values])
        residuals = self.residuals((learnt - values.mean(0)) / spread)
        return self.targets.weights() @ residuals.square() / len(values)


@dataclass(frozen=True)
class _MirroredHeads:
    """Heads that learnt each image and then its mirror image, and are scored on the first.

    Args:
        bears_out: Whether the images at some positions alone would have led to that choice. A fold
            for which they would not gets a `plain` head, or luck would flatter the score.
    """

    mirrored: GivesHeads
    plain: GivesHeads
    bears_out: Callable[[np.ndarray], bool]

    def head(self) -> Head:
        return self.mirrored.head()

    def hold_out(self, marked: np.ndarray) -> Fold:
        if not self.bears_out(np.flatnonzero(~marked)):
            return self.plain.hold_out(marked)
        head, outputs = self.mirrored.hold_out(np.tile(marked, 2))
        return Fold(head, outputs[: marked.sum()])


class MirroringTask(HeadTask):
    def mirrored_values(self, trial: MirrorTrial) -> list[Tensor]:
        """The readings: what the labels of the mirror images might be."""
        return [trial.targets.values]

    def _best_reading(self, trial: MirrorTrial) -> int | None:
        plain = trial.errors(None)
        best = None
        lowest = LARGEST_ERROR
        for reading, values in enumerate(self.mirrored_values(trial)):
            errors = trial.errors(values)
            if errors.mean() < lowest and (errors <= TOLERANCE * plain).all():
                best = reading
                lowest = float(errors.mean())
        return best

    def search(
        self,
        data: TrainingData,
        backbones: Sequence[Pretrained],
        rows: np.ndarray,
        targets: Targets,
        options: LearningOptions,
    ) -> GivesHeads:
        plain = super().search(data, backbones, rows, targets, options)
        # Many labels gain little, and a few cannot tell.
        can_tell = len(np.unique(targets.groups)) >= FEWEST_GROUPS
        if options.flip or not can_tell or 2 * len(rows) > MOST_SEARCHED:
            return plain
        branches = {view.branch for view in plain.head().views}
        candidates = self.candidate_views(backbones, data.preprocessing.input_size, options)
        views = [view for view in candidates if view.branch in branches]
        rows = np.concatenate([rows, data.images.mirrored(rows)])
        columns = data.features.read(with_summaries(views), rows)
        kernels = list(kernels_of({view: columns[view] for view in views}).values())
        trial = MirrorTrial(torch.stack(kernels).mean(0), targets)
        reading = self._best_reading(trial)
        if reading is None:
            return plain
        search = HeadSearch(
            data.features,
            views,
            rows,
            trial.with_mirrored(self.mirrored_values(trial)[reading]),
            data.settings.seed,
            options.max_parameters,
        )
        return _MirroredHeads(
            mirrored=search,
            plain=plain,
            bears_out=lambda positions: self._best_reading(trial.part(positions)) == reading,
        )
