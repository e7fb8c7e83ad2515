"""Linear heads on a frozen backbone's levels, and the choice among them by nested cross-validation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Tap
from ..data.dataset import require_memory
from ..data.preprocess import batch_size
from ..inference.features import embeddings
from ..inference.run import on_device
from ..output.progress import progress
from ..weights.provenance import origin_of
from . import ridge
from .adapt import levels, make_adapter
from .batches import warp
from .job import Job
from .outputs import Outputs

# What a head may read, beside the weights' own embedding.
TAP_SETS = (
    (Tap(2, 1), Tap(3, 1), Tap(4, 1, 1.4)),  # Shapes, such as letters.
    (Tap(0, 1), Tap(1, 1), Tap(2, 1)),  # Textures.
    (Tap(0, 1), Tap(1, 1), Tap(2, 1), Tap(4, 1)),  # Both.
    (Tap(0, 6), Tap(1, 6), Tap(2, 3)),  # Centred objects, where place matters.
    (Tap(0, 1), Tap(0, 6), Tap(1, 1), Tap(1, 3), Tap(2, 1), Tap(2, 3), Tap(4, 1)),  # All round.
)
PENALTIES = (ridge.USUAL_PENALTY, 0.03, 0.7)
# Few images each get slightly warped copies, or views, up to so many rows in all.
VIEWED_ROWS, MOST_VIEWS, WARP = 800, 4, 0.1
MOST_SEARCHED, MOST_SEARCHED_CLASSES = 1200, 200
# Even with equal weight, a class with fewer images scores lower on new ones. This, by their logarithm, makes up for it.
TILT = 0.07


@dataclass(frozen=True)
class Head:
    """`scale` turns the ridge regression's scores into logits."""

    taps: tuple[Tap, ...]
    penalty: float = ridge.USUAL_PENALTY
    scale: float = ridge.USUAL_SCALE


@dataclass(frozen=True)
class FittedHead:
    taps: Sequence[Tap]
    weight: Tensor
    bias: Tensor

    def on(self, backbone: Any, size: tuple[int, int]) -> Any:
        """A classifier made of a copy of the backbone and this head."""
        taps, depth = [astuple(tap) for tap in self.taps], max(tap.level for tap in self.taps)
        model = make_adapter(backbone, len(self.weight), size, size=size, depth=depth, taps=taps, frozen=False)
        model.head.load_state_dict({"weight": self.weight, "bias": self.bias})
        return model


def _features(backbone: Any, job: Job, taps: Sequence[Tap], views: int, flip: bool) -> dict[Tap, Tensor]:
    """For each tap, views × images × width. The first view is the image itself; `flip` mirrors the odd ones."""
    images, own = job.parts["train"][0], origin_of(backbone).contract.preprocessing
    widths = [levels(backbone)[tap.level]["num_chs"] * tap.pool**2 for tap in taps]
    require_memory(4 * views * len(images) * sum(widths), "The features")
    features, model = torch.empty(views, len(images), sum(widths)), on_device(backbone, job.device)
    generator, step = torch.Generator().manual_seed(job.seed), batch_size(images.shape[1:])
    with progress("embedding", views * len(images)) as advance:
        for view, start in product(range(views), range(0, len(images), step)):
            batch = warp(images[start : start + step], WARP, generator) if view else images[start : start + step]
            if flip and view % 2:
                batch = batch.flip(3)
            features[view, start : start + step] = embeddings(model, batch, own, taps)
            advance(len(batch))
    return dict(zip(taps, features.split(widths, dim=2), strict=True))


def _searched(targets: np.ndarray, seed: int) -> np.ndarray:
    """The positions of a sample to search on: every class's first image, then every class's second, and so on."""
    random = np.random.RandomState(seed)
    order = random.permutation(len(targets))
    order = order[np.isin(targets[order], random.permutation(targets.max() + 1)[:MOST_SEARCHED_CLASSES])]
    order = order[targets[order].argsort(kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return np.sort(order[turn.argsort(kind="stable")[:MOST_SEARCHED]])


class HeadSearch:
    """Every candidate head, on one pass of the training images through the backbone.

    `folds` has each image's fold. `usual` are the taps to read where nothing can be held out to choose others.
    """

    def __init__(self, backbone: Any, job: Job, folds: np.ndarray, usual: tuple[Tap, ...], flip: bool) -> None:
        self.job, self.folds, self.targets = job, folds, job.parts["train"][1]
        self.tap_sets = [usual, *(TAP_SETS if folds.max() >= 0 else ())]
        self.views = max(1, min(MOST_VIEWS, VIEWED_ROWS // len(folds)))
        plain = dict.fromkeys(Tap(tap.level, tap.pool) for taps in self.tap_sets for tap in taps)
        self.features = _features(backbone, job, list(plain), self.views, flip)
        self.spreads = {
            tap: (float(own.flatten(0, 1).var(0).sum()) + 1e-6) ** 0.5 for tap, own in self.features.items()
        }

    def _weighted(self, taps: Sequence[Tap]) -> list[Tap]:
        """With weights relative to each tap's spread over these images, so that none drowns the others."""
        return [Tap(tap.level, tap.pool, round(tap.weight / self.spreads[Tap(tap.level, tap.pool)], 4)) for tap in taps]

    def _joined(self, taps: Sequence[Tap], positions: np.ndarray) -> Tensor:
        parts = [tap.weight * self.features[Tap(tap.level, tap.pool)][:, positions] for tap in self._weighted(taps)]
        return torch.cat(parts, dim=2).flatten(0, 1)

    def _tilt(self, targets: Tensor) -> Tensor:
        logs = targets.bincount().log()
        return TILT * (logs.mean() - logs) if self.job.balanced else torch.zeros(len(logs))

    def _nested(
        self, left_out: ridge.LeftOut, targets: Tensor, folds: np.ndarray
    ) -> Iterator[tuple[int | None, Outputs]]:
        """Under None, cross-validation on all images; under each fold, on the images of the others alone."""
        present, tilt = np.unique(folds[folds >= 0]).tolist(), self._tilt(targets)

        def outputs(omitted: Sequence[int]) -> list[Outputs]:
            held = np.isin(folds, omitted)
            scores = left_out.scores(np.flatnonzero(np.tile(held, self.views)))[: held.sum()] + tilt
            return [Outputs.of(scores[folds[held] == fold], targets[folds == fold]) for fold in omitted]

        yield None, Outputs.join(outputs([fold])[0] for fold in present)
        inner = defaultdict(list)
        for first, second in combinations(present, 2) if len(present) > 2 and "val" not in self.job.parts else ():
            for unseen, part in zip((second, first), outputs((first, second)), strict=True):
                inner[unseen].append(part)
        yield from ((unseen, Outputs.join(parts)) for unseen, parts in inner.items())

    def choose(self) -> Mapping[int | None, Head]:
        """The best head, under None; and under each fold, the best that is found without that fold's labels."""
        chosen: dict[int | None, Head] = defaultdict(lambda: Head(self.tap_sets[0]))
        positions = _searched(self.targets.numpy(), self.job.seed)
        targets, folds = self.targets[positions].unique(return_inverse=True)[1], self.folds[positions]
        merits: dict[int | None, float] = {}
        for taps in self.tap_sets if folds.max() >= 0 else ():
            features = self._joined(taps, positions)
            features -= features.mean(0)
            kernel = features @ features.T
            for penalty in PENALTIES:
                left_out = ridge.LeftOut(kernel, targets.repeat(self.views), penalty, self.job.balanced, self.views)
                for unseen, outputs in self._nested(left_out, targets, folds):
                    # Accuracy alone is too coarse on few images.
                    temperature, brier = outputs.calibrate(self.job.balanced)
                    if (merit := outputs.accuracy(self.job.balanced) - brier) > merits.get(unseen, -np.inf):
                        merits[unseen], chosen[unseen] = merit, Head(taps, penalty, 1 / temperature)
        return chosen

    def fit(self, head: Head, positions: np.ndarray) -> FittedHead:
        """The head that these training images give."""
        features, targets = self._joined(head.taps, positions), self.targets[positions]
        weight, bias = ridge.solve(features, targets.repeat(self.views), head.penalty, self.job.balanced, self.views)
        return FittedHead(self._weighted(head.taps), head.scale * weight, head.scale * (bias + self._tilt(targets)))

    def run(self, head: Head, fitted: FittedHead, positions: np.ndarray) -> Outputs:
        """What a head makes of these training images."""
        return Outputs.join(
            Outputs.of(
                F.linear(self._joined(head.taps, part)[: len(part)], fitted.weight, fitted.bias), self.targets[part]
            )
            for part in np.array_split(positions, len(positions) // 1000 + 1)
        )
