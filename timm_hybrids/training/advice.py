"""Advice on labels, from the table of features: which to give next, and which to check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import require_memory
from ..data.splits import make_folds
from ..features.candidates import candidates
from ..features.table import Features
from ..features.training_data import TrainingData
from ..features.views import Pretrained, with_summaries
from ..heads.ridge import USUAL_PENALTY, Ridge, standardisation
from ..heads.search import HeadSearch
from ..heads.solver import cross_validate
from ..tasks.base import LearningOptions
from ..tasks.head_task import Doubts, HeadTask, Label
from .picking import pick

VECTOR_WIDTH = 2048
# So many images show how each feature is spread.
SAMPLE = 256
CHECKING_FOLDS = 15


class ShortVectors:
    """For each image a vector of length 1, with about the inner products of its features.

    This is feature hashing: standardised features are summed into few columns, with random signs.
    The rows of `sample` show how each feature is spread.
    """

    def __init__(
        self, features: Features, backbones: Sequence[Pretrained], sample: np.ndarray
    ) -> None:
        self.features = features
        self.views = candidates(backbones, features.images.preprocessing.input_size, enlarge=False)
        # With the summaries, `fit` finds all that it needs of these branches in the cache.
        self.wanted = with_summaries(self.views)
        columns = features.read(self.wanted, sample)
        standardisations = [standardisation(columns[view]) for view in self.views]
        self.mean = torch.cat([one.mean for one in standardisations])
        scale = torch.cat([one.scale for one in standardisations])
        signs = 2 * torch.randint(2, scale.shape, generator=torch.Generator().manual_seed(0)) - 1
        self.scale = scale * signs

    def of(self, rows: np.ndarray) -> Tensor:
        """len(rows) × VECTOR_WIDTH, in half precision."""
        vectors = torch.empty(len(rows), VECTOR_WIDTH, dtype=torch.float16)
        for place, columns in self.features.stream(self.wanted, rows):
            joined = torch.cat([columns[view] for view in self.views], 1)
            joined.sub_(self.mean).mul_(self.scale)
            padded = F.pad(joined, (0, -len(self.mean) % VECTOR_WIDTH))
            vectors[place] = F.normalize(padded.unflatten(1, (-1, VECTOR_WIDTH)).sum(1), dim=1)
        return vectors


def short_vectors(features: Features, backbones: Sequence[Pretrained]) -> Tensor:
    """One for each row of the data."""
    rows = np.arange(len(features.images.data))
    require_memory(2 * VECTOR_WIDTH * len(rows), "The features")
    sample = np.sort(np.random.RandomState(0).permutation(rows)[:SAMPLE])
    return ShortVectors(features, backbones, sample).of(rows)


def head_on_vectors(
    task: HeadTask, data: TrainingData, vectors: Tensor
) -> Callable[[Tensor], Tensor]:
    """A quick head on the labels so far, from short vectors in float32 to outputs."""
    rows = data.splits.rows["train"]
    targets = task.targets(data, rows)
    ridge = Ridge(vectors[rows].float(), targets.matrix(), targets.weights(), USUAL_PENALTY)
    layer = ridge.solve()
    scale, offset = targets.output_scaling()
    return lambda some_vectors: layer(some_vectors) * scale + offset


def doubted_labels(
    task: HeadTask, data: TrainingData, backbones: Sequence[Pretrained]
) -> Doubts[Label]:
    """By heads like `fit`'s that did not learn from the image. The positions are rows."""
    rows = data.splits.rows["train"]
    targets = task.targets(data, rows)
    views = task.candidate_views(backbones, data.preprocessing.input_size, LearningOptions())
    solver = HeadSearch(data.features, views, rows, targets, data.settings.seed).solver
    # A class's only image is held out too, since its label may be a slip of the pen.
    folds = make_folds(
        targets.strata(),
        targets.groups,
        CHECKING_FOLDS,
        data.settings.seed,
        every_image=task.has_classes,
    )
    outputs = torch.zeros(len(rows), len(data.splits.classes))
    for number, fold in enumerate(cross_validate(solver, folds)):
        outputs[folds == number] = fold.outputs
    doubts = task.contradicted(data, targets, outputs, held_out=folds >= 0)
    return Doubts(rows[doubts.positions], doubts.likelier)


@dataclass(frozen=True, kw_only=True)
class Pool:
    """For each row of the data: whether it may be picked at all, has a label, was asked for."""

    usable: np.ndarray
    labelled: np.ndarray
    asked: np.ndarray

    def without(self, taken: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """One row of each set of copies of which none is taken."""
        rows = np.flatnonzero(self.usable & ~np.isin(copies, copies[taken]))
        firsts = np.unique(copies[rows], return_index=True)[1]
        return rows[np.sort(firsts)]


def next_to_label(
    task: HeadTask,
    data: TrainingData | None,
    features: Features,
    vectors: Tensor,
    pool: Pool,
    *,
    count: int,
    seed: int,
) -> np.ndarray:
    """Rows, best first. `data` is None until the labels are enough for a head."""
    copies = features.images.copies(features.images.rows)
    # Rows that were asked for before count as taken too, while enough others are left.
    taken = pool.labelled | pool.asked
    if len(pool.without(taken, copies)) < count:
        taken = pool.labelled
    head = head_on_vectors(task, data, vectors) if data else None
    return pick(
        vectors,
        pool=pool.without(taken, copies),
        taken=np.flatnonzero(pool.usable & taken),
        uncertainty=(lambda some: task.uncertainty(head(some))) if head else None,
        count=count,
        seed=seed,
    )
