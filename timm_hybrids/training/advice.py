"""Advice on labels, from the table of features: which to give next, and which to check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import require_memory
from ..data.splits import make_folds
from ..features.candidates import candidates
from ..features.table import FeatureColumns, Features
from ..features.training_data import TrainingData
from ..features.views import Pretrained, View, with_summaries
from ..heads.ridge import USUAL_PENALTY, Ridge, standardisation
from ..heads.search import HeadSearch
from ..heads.solver import cross_validate
from ..tasks.head_task import Doubts, HeadTask, Label
from .picking import Uncertainty, pick

VECTOR_WIDTH = 2048
# So many images show how each feature is spread.
SAMPLE = 256
CHECKING_FOLDS = 15


class _Shortener:
    """Feature hashing: standardised features are summed into few columns, with random signs."""

    def __init__(self, views: Sequence[View], sample: FeatureColumns) -> None:
        self.views = views
        standardisations = [standardisation(sample[view]) for view in views]
        self.mean = torch.cat([one.mean for one in standardisations])
        scale = torch.cat([one.scale for one in standardisations])
        signs = 2 * torch.randint(2, scale.shape, generator=torch.Generator().manual_seed(0)) - 1
        self.scale = scale * signs

    def __call__(self, columns: FeatureColumns) -> Tensor:
        joined = torch.cat([columns[view] for view in self.views], 1)
        joined = F.pad(joined.sub_(self.mean).mul_(self.scale), (0, -len(self.mean) % VECTOR_WIDTH))
        return F.normalize(joined.unflatten(1, (-1, VECTOR_WIDTH)).sum(1), dim=1)


def short_vectors(features: Features, backbones: Sequence[Pretrained]) -> Tensor:
    """One of length 1 for each row of the data, with about the inner products of its features."""
    rows = features.images.rows
    require_memory(2 * VECTOR_WIDTH * len(rows), "The features")
    # Enlarged images choose no better, and cost four times as much.
    views = candidates(backbones, features.images.preprocessing.input_size, enlarge=False)
    # With the summaries, `fit` finds all that it needs of these branches in the cache.
    wanted = with_summaries(views)
    sample = np.sort(np.random.RandomState(0).permutation(rows)[:SAMPLE])
    shorten = _Shortener(views, features.read(wanted, sample))
    vectors = torch.zeros(len(features.images.data), VECTOR_WIDTH, dtype=torch.float16)
    for place, columns in features.stream(wanted, rows):
        vectors[rows[place]] = shorten(columns).half()
    return vectors


def _uncertainty(task: HeadTask, data: TrainingData, vectors: Tensor) -> Uncertainty:
    rows = data.splits.rows["train"]
    targets = task.targets(data, rows)
    ridge = Ridge(vectors[rows].float(), targets.matrix(), targets.weights(), USUAL_PENALTY)
    layer = ridge.solve()
    scale, offset = targets.output_scaling()
    return lambda candidates: task.uncertainty(layer(candidates) * scale + offset)


def doubted_labels(
    task: HeadTask, data: TrainingData, backbones: Sequence[Pretrained]
) -> Doubts[Label]:
    """By heads like `fit`'s that did not learn from the image. The positions are rows."""
    rows = data.splits.rows["train"]
    targets = task.targets(data, rows)
    views = candidates(backbones, data.preprocessing.input_size)
    solver = HeadSearch(data.features, views, rows, targets, data.settings.seed).solver
    folds = make_folds(targets.strata(), targets.groups, CHECKING_FOLDS, data.settings.seed)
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
    return pick(
        vectors,
        pool=pool.without(taken, copies),
        taken=np.flatnonzero(pool.usable & taken),
        uncertainty=_uncertainty(task, data, vectors) if data else None,
        count=count,
        seed=seed,
    )
