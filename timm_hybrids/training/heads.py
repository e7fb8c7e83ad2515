"""Linear heads on a frozen backbone's levels, and the choice among them by nested cross-validation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contracts import Tap
from ..data.dataset import require_memory
from ..data.preprocess import batch_size, unit
from ..inference.features import tap_features
from ..progress import progress
from . import ridge
from .adapt import make_adapter
from .batches import warp
from .job import Job
from .outputs import Outputs

# The levels and grids that a head may read: all-round, then for shapes, for textures and for layouts.
TAP_SETS = (
    (Tap(1, 1), Tap(2, 1), Tap(2, 3), Tap(4, 1)),
    (Tap(3, 1), Tap(4, 1), Tap(4, 3)),
    (Tap(0, 1), Tap(1, 1), Tap(2, 1)),
    (Tap(1, 3), Tap(2, 3)),
)
PENALTIES = (ridge.USUAL_PENALTY, 0.05, 1.5)
# Few images each get slightly warped copies, or views, up to so many rows in all.
VIEWED_ROWS, MOST_VIEWS, WARP = 1000, 8, 0.15
MOST_SEARCHED, MOST_SEARCHED_CLASSES = 1500, 300
TILT = 0.03


@dataclass(frozen=True)
class Head:
    """`scale` turns the ridge regression's scores into logits."""

    taps: tuple[Tap, ...] = TAP_SETS[0]
    penalty: float = ridge.USUAL_PENALTY
    scale: float = ridge.USUAL_SCALE


def _adapter(backbone: Any, job: Job, taps: Sequence[Tap], classes: int) -> Any:
    size, stored = job.preprocessing.size, [(tap.level, tap.pool, tap.weight) for tap in taps]
    return make_adapter(
        backbone, classes, size, size=size, depth=max(tap.level for tap in taps), taps=stored, frozen=False
    )


@torch.no_grad()
def _features(backbone: Any, job: Job, views: int) -> dict[Tap, Tensor]:
    """For each tap, views × images × width. The first view is the image itself."""
    images, taps = job.parts["train"][0], list(dict.fromkeys(tap for taps in TAP_SETS for tap in taps))
    adapter, levels = _adapter(backbone, job, taps, 0).to(job.device), sorted({tap.level for tap in taps})
    require_memory(8 * views * len(images) * adapter.num_features, "The features")
    generator, parts = torch.Generator().manual_seed(job.seed), defaultdict(list)
    with progress("embedding", views * len(images)) as advance:
        for view, batch in product(range(views), images.split(batch_size(images.shape[1:]))):
            shown = warp(batch, WARP, generator) if view else unit(batch)
            maps = adapter.trunk.maps(adapter.backbone_input(shown.to(job.device)), levels)
            for tap in taps:
                parts[tap].append(tap_features(maps[levels.index(tap.level)][0], tap).cpu())
            advance(len(batch))
    return {tap: torch.cat(parts.pop(tap)).unflatten(0, (views, -1)) for tap in taps}


def _searched(targets: np.ndarray, most: int, seed: int) -> np.ndarray:
    """The positions of a sample to search on: every class's first image, then every class's second, and so on."""
    random = np.random.RandomState(seed)
    order = random.permutation(len(targets))
    order = order[np.isin(targets[order], random.permutation(targets.max() + 1)[:MOST_SEARCHED_CLASSES])]
    order = order[targets[order].argsort(kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return np.sort(order[turn.argsort(kind="stable")[:most]])


class HeadSearch:
    """Every candidate head on one pass of the training images through the backbone. `folds` has each image's fold."""

    def __init__(self, backbone: Any, job: Job, folds: np.ndarray) -> None:
        self.backbone, self.job, self.folds, self.targets = backbone, job, folds, job.parts["train"][1]
        self.views = max(1, min(MOST_VIEWS, VIEWED_ROWS // len(folds)))
        self.features = _features(backbone, job, self.views)
        # Each tap gets the same variance, so that none drowns the others.
        self.gains = {tap: (float(own.flatten(0, 1).var(0).sum()) + 1e-6) ** -0.5 for tap, own in self.features.items()}

    def _joined(self, taps: Sequence[Tap], positions: np.ndarray) -> Tensor:
        return torch.cat([self.gains[tap] * self.features[tap][:, positions].flatten(0, 1) for tap in taps], dim=1)

    def _tilt(self, targets: Tensor) -> Tensor:
        """Even with equal weight, a class with fewer images gets lower scores on new ones; this makes up for it."""
        logs = targets.bincount().log()
        return TILT * (logs.mean() - logs) if self.job.balanced else torch.zeros(len(logs))

    def choose(self) -> Mapping[int | None, Head]:
        """The best head, under None; and under each fold, the best that is found without that fold's images."""
        positions = _searched(self.targets.numpy(), MOST_SEARCHED, self.job.seed)
        targets, folds = self.targets[positions].unique(return_inverse=True)[1], self.folds[positions]
        present, tilt = np.unique(folds[folds >= 0]).tolist(), self._tilt(targets)
        omitted: list[tuple[int, ...]] = [(fold,) for fold in present]
        if len(present) > 2:
            omitted += combinations(present, 2)
        best: dict[int | None, tuple[float, Head]] = {}
        for taps in TAP_SETS:
            features = self._joined(taps, positions)
            features -= features.mean(0)
            kernel = features @ features.T
            for penalty in PENALTIES:
                left_out = ridge.LeftOut(kernel, targets.repeat(self.views), penalty, self.job.balanced, self.views)
                parts: dict[int | None, list[Outputs]] = defaultdict(list)
                for pair in omitted:
                    held = np.isin(folds, pair)
                    scores = (
                        left_out.scores(torch.from_numpy(np.flatnonzero(np.tile(held, self.views))))[: held.sum()]
                        + tilt
                    )
                    for scored, unseen in zip(pair, pair[::-1] if len(pair) == 2 else [None], strict=True):
                        own = torch.from_numpy(folds[held] == scored)
                        parts[unseen].append(Outputs.of(scores[own], targets[held][own]))
                for unseen, outputs in ((unseen, Outputs.join(own)) for unseen, own in parts.items()):
                    temperature, loss = outputs.calibrate(self.job.balanced)
                    merit = outputs.accuracy(self.job.balanced) - loss
                    if unseen not in best or merit > best[unseen][0]:
                        best[unseen] = merit, Head(taps, penalty, 1 / temperature)
        return defaultdict(Head, {unseen: head for unseen, (_, head) in best.items()})

    def model(self, head: Head, positions: np.ndarray) -> Any:
        """A classifier whose head learnt from these training images."""
        targets = self.targets[positions]
        features = self._joined(head.taps, positions)
        weight, bias = ridge.solve(features, targets.repeat(self.views), head.penalty, self.job.balanced, self.views)
        taps = [Tap(tap.level, tap.pool, round(self.gains[tap], 6)) for tap in head.taps]
        model = _adapter(self.backbone, self.job, taps, len(weight))
        model.head.load_state_dict({"weight": head.scale * weight, "bias": head.scale * (bias + self._tilt(targets))})
        return model
