"""Advice on labels, from the table of features: which to give next, and which to check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import require_memory
from ..data.splits import make_folds
from ..features.candidates import candidates, is_large_transformer
from ..features.images import DecodedImages
from ..features.table import FeatureColumns, Features
from ..features.training_data import TrainingData
from ..features.views import Pretrained, View, with_summaries
from ..heads.mixing import LeftOutError, descend, even_mix, rivals
from ..heads.ridge import USUAL_PENALTY, Ridge, Standardisation, standardisation
from ..heads.search import HeadSearch
from ..heads.solver import cross_validate
from ..heads.targets import even_sample
from ..tasks.base import LearningOptions
from ..tasks.head_task import Doubts, HeadTask, Label
from .picking import ClassGuesses, pick

# A short vector has a block for each backbone and depth, so that labels can say which to heed.
BLOCKS = 8
BLOCK_WIDTH = 512
VECTOR_WIDTH = BLOCKS * BLOCK_WIDTH
WEIGHING_STEPS = 6
MOST_WEIGHING_LABELS = 300
VECTORS_AT_ONCE = 2048
# Up to so many images are all seen as `fit` would see them, at about ten a second on a core.
MOST_SEEN_IN_FULL = 2000
# So many images show how each feature is spread.
SAMPLE = 256
CHECKING_FOLDS = 15


def quick_views(backbones: Sequence[Pretrained], input_size: Sequence[int]) -> list[View]:
    """For many images: none is enlarged, and a large transformer is used only if it is alone."""
    quick = [backbone for backbone in backbones if not is_large_transformer(backbone)]
    return candidates(quick or backbones, input_size, enlarge=False)


def _blocks(views: Sequence[View]) -> list[list[View]]:
    """Each backbone has its share of the blocks: one for each last level, and one for the rest."""
    blocks: list[list[View]] = [[] for _ in range(BLOCKS)]
    by_backbone = rivals(views)
    share = max(1, BLOCKS // len(by_backbone))
    for number, rival in enumerate(by_backbone):
        levels = sorted({view.level for view in rival}, reverse=True)
        for view in rival:
            within = min(levels.index(view.level), share - 1)
            blocks[(number * share + within) % BLOCKS].append(view)
    return blocks


class ShortVectors:
    """For each image a vector of length 1, with about the inner products of its features.

    This is feature hashing: standardised features are summed into few columns, with random signs.
    The rows of `sample` show how each feature is spread.
    """

    def __init__(self, features: Features, views: Sequence[View], sample: np.ndarray) -> None:
        self.features = features
        self.blocks = _blocks(views)
        # With the summaries, `fit` finds all that it needs of these branches in the cache.
        self.wanted = with_summaries(views)
        columns = features.read(self.wanted, sample)
        random = torch.Generator().manual_seed(0)
        self.scalings = {}
        for view, weight in even_mix(views).weights.items():
            mean, scale = standardisation(columns[view])
            signs = 2 * torch.randint(2, scale.shape, generator=random) - 1
            self.scalings[view] = Standardisation(mean, scale * signs * weight**0.5)

    def _hashed(self, columns: FeatureColumns, block: Sequence[View]) -> Tensor:
        parts = [
            (columns[view] - self.scalings[view].mean) * self.scalings[view].scale for view in block
        ]
        joined = torch.cat(parts, 1)
        padded = F.pad(joined, (0, -joined.shape[1] % BLOCK_WIDTH))
        return padded.unflatten(1, (-1, BLOCK_WIDTH)).sum(1)

    def of(self, rows: np.ndarray) -> Tensor:
        """len(rows) × VECTOR_WIDTH, in half precision."""
        vectors = torch.empty(len(rows), VECTOR_WIDTH, dtype=torch.float16)
        for place, columns in self.features.stream(self.wanted, rows):
            hashed = torch.zeros(len(rows[place]), BLOCKS, BLOCK_WIDTH)
            for number, block in enumerate(self.blocks):
                if block:
                    hashed[:, number] = self._hashed(columns, block)
            vectors[place] = F.normalize(hashed.flatten(1), dim=1)
        return vectors


def short_vectors(
    task: HeadTask, images: DecodedImages, features: Features, backbones: Sequence[Pretrained]
) -> Tensor:
    """One for each row of the data."""
    rows = images.rows
    # In half precision, and once more when they are weighed.
    require_memory(4 * VECTOR_WIDTH * len(rows), "The features")
    input_size = images.preprocessing.input_size
    if len(rows) <= MOST_SEEN_IN_FULL:
        views = task.candidate_views(backbones, input_size, LearningOptions())
    else:
        views = quick_views(backbones, input_size)
    sample = np.sort(np.random.RandomState(0).permutation(rows)[:SAMPLE])
    return ShortVectors(features, views, sample).of(rows)


def weighed_by_labels(task: HeadTask, data: TrainingData, vectors: Tensor) -> Tensor:
    """The vectors, with each block counting for what it tells of the labels, as in `fit`."""
    rows = data.splits.rows["train"]
    targets = task.targets(data, rows)
    sample = even_sample(targets.strata(), data.settings.seed, MOST_WEIGHING_LABELS)
    blocks = vectors[rows[sample]].float().split(BLOCK_WIDTH, 1)
    shares = torch.stack([block.square().sum(1).mean() for block in blocks]).clamp(min=1e-9)
    used = shares > 1e-6
    kernels = {number: block @ block.T / shares[number] for number, block in enumerate(blocks)}
    error = LeftOutError(kernels, targets.part(sample), np.arange(len(sample)))
    if not (error.of_guessing > 0 and used.any()):
        return vectors
    weights, _ = descend(error, shares * used, torch.tensor(USUAL_PENALTY), WEIGHING_STEPS)
    factors = (weights / shares).sqrt().repeat_interleave(BLOCK_WIDTH)
    weighed = torch.empty_like(vectors)
    for start in range(0, len(vectors), VECTORS_AT_ONCE):
        place = slice(start, start + VECTORS_AT_ONCE)
        weighed[place] = F.normalize(vectors[place].float() * factors, dim=1)
    return weighed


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
    images: DecodedImages,
    vectors: Tensor,
    pool: Pool,
    *,
    count: int,
    seed: int,
) -> np.ndarray:
    """Rows, best first. `data` is None until the labels are enough for a head."""
    copies = images.copies(images.rows)
    # Rows that were asked for before count as taken too, while enough others are left.
    taken = pool.labelled | pool.asked
    if len(pool.without(taken, copies)) < count:
        taken = pool.labelled
    choose = partial(
        pick,
        pool=pool.without(taken, copies),
        taken=np.flatnonzero(pool.usable & taken),
        count=count,
        seed=seed,
    )
    if data is None:
        return choose(vectors, uncertainty=None)
    vectors = weighed_by_labels(task, data, vectors)
    head = head_on_vectors(task, data, vectors)
    guesses = None
    if task.has_classes:
        counts = data.splits.targets(data.splits.rows["train"]).bincount().float()
        guesses = ClassGuesses(counts, lambda some: head(some).softmax(1))
    return choose(vectors, uncertainty=lambda some: task.uncertainty(head(some)), guesses=guesses)
