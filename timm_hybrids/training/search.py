"""Cross-validated linear heads on a backbone's features, over size, depth, pooling and polarity."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor

from ..data.preprocess import batch_size, unit
from ..deploy.optimize import optimize
from ..errors import HybridsError
from ..inference.costs import count_macs
from ..models.adapter import Pool, has_tokens, pool_features
from ..progress import progress
from ..weights.provenance import origin_of
from .adapt import SMALL, adapt, levels, patch_stride

MOST_FEATURES, MOST_DEPTHS, FOLDS = 5000, 6, 5


@dataclass(frozen=True)
class Setting:
    size: int
    depth: int
    pool: Pool
    invert: bool = False


@dataclass(frozen=True)
class Trial:
    """`setting` is None for raw pixels."""

    setting: Setting | None
    cv_accuracy: float
    standard_error: float
    macs: int
    features: int


def linear_head(features: int) -> Pipeline:
    """Logistic regression whose penalty grows with the width, so that one rule serves every candidate."""
    return make_pipeline(StandardScaler(), LogisticRegression(C=20 / features, max_iter=200, tol=1e-3))


@contextmanager
def _solving() -> Iterator[None]:
    # NumPy and SciPy each bring a BLAS whose idle threads spin; taking turns, they are many times slower than one.
    with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield


def fit_head(features: Tensor, targets: Tensor) -> Pipeline:
    with _solving():
        return linear_head(features.shape[1]).fit(features.numpy(), targets.numpy())


def quiet_adapter(backbone: Any, setting: Setting, img_size: tuple[int, int], num_classes: int = 0) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Measuring is the mend that the warnings ask for.
        return adapt(backbone, num_classes, img_size=img_size, **vars(setting))


@torch.no_grad()
def embed(adapter: Any, images: Tensor) -> Tensor:
    fast: Any = optimize(adapter)
    batches = images.split(batch_size((1, *adapter.size)))
    with progress("embedding at {}×{}".format(*adapter.size), len(images)) as advance:
        parts = []
        for batch in batches:
            parts.append(fast.forward_features(unit(batch)))
            advance(len(batch))
    return torch.cat(parts)


def usual_recipe(backbone: Any) -> Setting:
    """224 pixels and the last layer; a backbone made for another size at or below that keeps its own."""
    return Setting(min(224, *origin_of(backbone).contract.preprocessing.size), -1, "model")


def _sizes(backbone: Any, side: int) -> list[int]:
    native = origin_of(backbone).contract.preprocessing.size[0]
    if native <= SMALL or (backbone.pretrained_cfg.get("fixed_input_size") and not hasattr(backbone, "set_input_size")):
        return [native]
    if has_tokens(backbone):
        return [cells * patch_stride(backbone) for cells in (3, 6)]
    return [factor * max(side, 24) for factor in (1, 2, 3)]


class Search:
    def __init__(self, backbone: Any, images: Tensor, targets: Tensor, groups: np.ndarray, seed: int) -> None:
        self.backbone, self.images, self.targets = backbone, images, targets
        self.img_size = images.shape[2], images.shape[3]
        spread = min(len(set(groups[targets.numpy() == label])) for label in targets.unique().tolist())
        if spread < 2:
            raise HybridsError("probe needs at least two training images, or groups, of every class.")
        folds = StratifiedGroupKFold(min(FOLDS, spread), shuffle=True, random_state=seed)
        self.folds = list(folds.split(groups, targets.numpy(), groups))

    def score(self, setting: Setting | None, features: Tensor, macs: int) -> Trial:
        with _solving():
            head = linear_head(features.shape[1])
            scores = cross_val_score(head, features.numpy(), self.targets.numpy(), cv=self.folds, error_score="raise")
        error = scores.std(ddof=1) / len(scores) ** 0.5
        return Trial(setting, float(scores.mean()), float(error), macs, features.shape[1])

    def _macs(self, setting: Setting) -> int:
        return count_macs(quiet_adapter(self.backbone, setting, self.img_size), (1, *self.img_size))

    def pixels(self) -> Trial:
        return self.score(None, unit(self.images).flatten(1), 0)

    def one(self, setting: Setting) -> tuple[Trial, Tensor]:
        features = embed(quiet_adapter(self.backbone, setting, self.img_size), self.images)
        return self.score(setting, features, self._macs(setting)), features

    @torch.no_grad()
    def _pooled(self, size: int, invert: bool) -> dict[Setting, Tensor]:
        """Every depth and pooling at one size, from one pass through the backbone."""
        count = len(levels(self.backbone))
        depths = sorted(range(count - 1, -1, -math.ceil(count / MOST_DEPTHS)))
        adapter: Any = optimize(quiet_adapter(self.backbone, Setting(size, -1, 1, invert), self.img_size))
        parts: dict[Setting, list[Tensor]] = {}
        for batch in self.images.split(batch_size((1, size, size))):
            taps = adapter.trunk.taps(adapter.backbone_input(unit(batch)), depths)
            for depth, (grid, prefix) in zip(depths, taps, strict=True):
                sides = [
                    side for side in (1, 2, 3) if side <= grid.shape[2] and grid.shape[1] * side**2 <= MOST_FEATURES
                ]
                pools: list[Pool] = [*sides, *["token"] * (prefix is not None)]
                for pool in pools:
                    parts.setdefault(Setting(size, depth, pool, invert), []).append(pool_features(grid, prefix, pool))
        return {setting: torch.cat(features) for setting, features in parts.items()}

    def _trials(self, size: int, invert: bool) -> Iterator[Trial]:
        pooled = self._pooled(size, invert)
        macs = {depth: self._macs(Setting(size, depth, 1)) for depth in {setting.depth for setting in pooled}}
        with progress(f"probing at {size} px{', inverted' * invert}", len(pooled)) as advance:
            for setting, features in pooled.items():
                yield self.score(setting, features, macs[setting.depth])
                advance(1)

    def candidates(self) -> list[Trial]:
        """All sizes as they are, then inverted at the best size."""
        trials = [trial for size in _sizes(self.backbone, max(self.img_size)) for trial in self._trials(size, False)]
        best: Any = max(trials, key=lambda trial: trial.cv_accuracy)
        return [*trials, *self._trials(best.setting.size, True)]


def cheapest_near_best(trials: list[Trial]) -> Trial:
    """The one-standard-error rule; among equally cheap settings, the most accurate."""
    best = max(trials, key=lambda trial: trial.cv_accuracy)
    near = [trial for trial in trials if trial.cv_accuracy >= best.cv_accuracy - best.standard_error]
    return min(near, key=lambda trial: (trial.macs, -trial.cv_accuracy))
