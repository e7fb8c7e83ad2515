"""Cross-validated linear heads on a backbone's features, over size, depth, pooling and polarity."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor

from ..data.preprocess import batch_size, unit
from ..data.splits import make_folds
from ..deploy.optimize import optimize
from ..inference.costs import count_macs
from ..inference.run import Device, pick_device
from ..models.adapter import Pool, has_tokens, pool_features
from ..output.progress import progress
from ..weights.provenance import origin_of
from .adapt import SMALL, levels, make_adapter, patch_stride
from .outputs import Outputs

MOST_FEATURES, MOST_DEPTHS, FOLDS = 5000, 6, 5


@dataclass(frozen=True)
class Setting:
    size: int
    depth: int
    pool: Pool
    invert: bool = False


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One candidate of `probe`, and how it scored in cross-validation.

    Args:
        size: What the images were resized to. Like the next three, None for raw pixels.
        depth: The feature level.
        pool: The side of the grid that it was averaged to, "token" or "model".
        invert: Whether the images were inverted.
        cv_accuracy: The accuracy; None, like the next two, if no image could be held out.
        cv_balanced_accuracy: The mean recall of the classes.
        standard_error: That of the score that chose: the balanced one if the result is `balanced`.
        macs: Multiply-accumulates for one image.
        features: The width of the head's input.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> probe(digits.images[:3] / 16, digits.target[:3], model="hybrid_vit_nano_24").pixels.features
        576
    """

    size: int | None = None
    depth: int | None = None
    pool: Pool | None = None
    invert: bool | None = None
    cv_accuracy: float | None = None
    cv_balanced_accuracy: float | None = None
    standard_error: float | None = None
    macs: int
    features: int
    _guesses: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def setting(self) -> Setting:
        assert self.size is not None and self.depth is not None and self.pool is not None
        return Setting(self.size, self.depth, self.pool, bool(self.invert))

    def merit(self, balanced: bool) -> float:
        return (self.cv_balanced_accuracy if balanced else self.cv_accuracy) or 0.0


@contextmanager
def _solving() -> Iterator[None]:
    # NumPy and SciPy each bring a BLAS whose idle threads spin; taking turns, they are many times slower than one.
    with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")  # Few labels a class are no mistake here.
        yield


def _logistic(features: Tensor, targets: Tensor, balanced: bool) -> Pipeline:
    linear = LogisticRegression(
        C=20 / features.shape[1], max_iter=200, tol=1e-3, class_weight="balanced" if balanced else None
    )
    return make_pipeline(StandardScaler(), linear).fit(features.numpy(), targets.numpy())


def fit_head(features: Tensor, targets: Tensor, balanced: bool = False) -> Pipeline:
    """Logistic regression whose penalty grows with the width, so that one rule serves every candidate."""
    with _solving():
        return _logistic(features, targets, balanced)


def head_tensors(head: Pipeline) -> dict[str, Tensor]:
    """The state of a linear layer, with the features' standardisation folded in."""
    scaler, linear = head
    weight = linear.coef_ / scaler.scale_
    bias = linear.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:  # scikit-learn gives two classes one row.
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return {"weight": torch.from_numpy(weight).float(), "bias": torch.from_numpy(bias).float()}


def adapter_for(backbone: Any, setting: Setting, img_size: tuple[int, int], num_classes: int = 0) -> Any:
    return make_adapter(backbone, num_classes, img_size, **vars(setting) | {"size": (setting.size, setting.size)})


def _fast(adapter: Any, device: torch.device) -> Any:
    return optimize(adapter) if device.type == "cpu" else adapter.to(device)


@torch.no_grad()
def embed(adapter: Any, images: Tensor, device: Device = None) -> Tensor:
    place = pick_device(device)
    fast, parts = _fast(adapter, place), []
    with progress("embedding at {}×{}".format(*adapter.size), len(images)) as advance:
        for batch in images.split(batch_size((1, *adapter.size))):
            parts.append(fast.forward_features(unit(batch).to(place)).cpu())
            advance(len(batch))
    adapter.cpu()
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


def _folds(targets: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """scikit-learn's folds, which even out groups of any size, unless they would leave a class untaught."""
    spread = np.bincount(np.unique(np.stack([targets, groups]), axis=1)[0]).min()
    if spread >= 2:
        folds, splitter = (
            np.zeros(len(targets), int),
            StratifiedGroupKFold(min(FOLDS, spread), shuffle=True, random_state=seed),
        )
        for fold, (_, held) in enumerate(splitter.split(groups, targets, groups)):
            folds[held] = fold
        cells = np.unique(np.stack([targets, folds]), axis=1)
        if np.bincount(cells[0]).min() >= 2 and np.bincount(folds).all():
            return folds
    return make_folds(targets, groups, FOLDS, seed)


class Search:
    """`folds` gives each image's fold, and `held` the positions of each fold's images."""

    def __init__(
        self,
        backbone: Any,
        images: Tensor,
        targets: Tensor,
        groups: np.ndarray,
        seed: int,
        balanced: bool = False,
        device: Device = None,
    ) -> None:
        self.backbone, self.images, self.targets, self.balanced = backbone, images, targets, balanced
        self.img_size, self.device = (images.shape[2], images.shape[3]), pick_device(device)
        self.folds = _folds(targets.numpy(), groups, seed)
        self.held = [np.flatnonzero(self.folds == fold) for fold in range(self.folds.max() + 1)]

    def cross_validate(self, features: Tensor) -> list[Outputs]:
        parts = []
        with _solving():
            for fold, held in enumerate(self.held):
                learnt = torch.from_numpy(self.folds != fold)
                head = head_tensors(_logistic(features[learnt], self.targets[learnt], self.balanced))
                parts.append(Outputs.of(F.linear(features[held], **head), self.targets[held]))
        return parts

    def score(self, setting: Setting | None, features: Tensor, macs: int) -> Trial:
        known: dict[str, Any] = {**(vars(setting) if setting else {}), "macs": macs, "features": features.shape[1]}
        if not self.held:
            return Trial(**known)
        parts = self.cross_validate(features)
        whole, by_fold = Outputs.join(parts), [part.accuracy(self.balanced) for part in parts]
        return Trial(
            **known,
            cv_accuracy=whole.accuracy(False),
            cv_balanced_accuracy=whole.accuracy(True),
            standard_error=float(np.std(by_fold, ddof=len(parts) > 1) / len(parts) ** 0.5),
            _guesses=whole.predicted.numpy(),
        )

    def _macs(self, setting: Setting) -> int:
        return count_macs(adapter_for(self.backbone, setting, self.img_size), (1, *self.img_size))

    def pixels(self) -> Trial:
        return self.score(None, unit(self.images).flatten(1), 0)

    def one(self, setting: Setting) -> tuple[Trial, Tensor]:
        features = embed(adapter_for(self.backbone, setting, self.img_size), self.images, self.device)
        return self.score(setting, features, self._macs(setting)), features

    @torch.no_grad()
    def _pooled(self, size: int, invert: bool) -> dict[Setting, Tensor]:
        """Every depth and pooling at one size, from one pass through the backbone."""
        count = len(levels(self.backbone))
        depths = sorted(range(count - 1, -1, -math.ceil(count / MOST_DEPTHS)))
        adapter = _fast(adapter_for(self.backbone, Setting(size, -1, 1, invert), self.img_size), self.device)
        parts: dict[Setting, list[Tensor]] = {}
        for batch in self.images.split(batch_size((1, size, size))):
            maps = adapter.trunk.maps(adapter.backbone_input(unit(batch).to(self.device)), depths)
            for depth, (grid, prefix) in zip(depths, maps, strict=True):
                pools: list[Pool] = [
                    side for side in (1, 2, 3) if side <= grid.shape[2] and grid.shape[1] * side**2 <= MOST_FEATURES
                ]
                if prefix is not None:
                    pools.append("token")
                for pool in pools:
                    parts.setdefault(Setting(size, depth, pool, invert), []).append(
                        pool_features(grid, prefix, pool).cpu()
                    )
        return {setting: torch.cat(features) for setting, features in parts.items()}

    def _trials(self, size: int, invert: bool) -> Iterator[Trial]:
        pooled = self._pooled(size, invert)
        macs = {depth: self._macs(Setting(size, depth, 1)) for depth in {setting.depth for setting in pooled}}
        with progress(f"probing at {size} px{', inverted' if invert else ''}", len(pooled)) as advance:
            for setting, features in pooled.items():
                yield self.score(setting, features, macs[setting.depth])
                advance(1)

    def candidates(self) -> list[Trial]:
        """All sizes as they are, then inverted at the best size."""
        trials = [trial for size in _sizes(self.backbone, max(self.img_size)) for trial in self._trials(size, False)]
        best = max(trials, key=lambda trial: trial.merit(self.balanced))
        return [*trials, *self._trials(best.setting.size, True)]

    def guesses_of_a_blind_choice(self, trials: Sequence[Trial]) -> np.ndarray:
        """Each fold's guesses by the trial that did best on the other folds, which its own luck did not choose."""
        order = np.concatenate(self.held)
        targets, folds = self.targets.numpy()[order], self.folds[order]
        guesses = np.array([trial._guesses for trial in trials])
        credit = (guesses == targets) / (np.bincount(targets)[targets] if self.balanced else 1)
        best = np.array([credit[:, folds != fold].sum(1).argmax() for fold in range(len(self.held))])
        return guesses[best[folds], range(len(order))]


def cheapest_near_best(trials: Sequence[Trial], balanced: bool = False) -> Trial:
    """The one-standard-error rule; among equally cheap settings, the most accurate."""
    best = max(trials, key=lambda trial: trial.merit(balanced))
    near = [trial for trial in trials if trial.merit(balanced) >= best.merit(balanced) - (best.standard_error or 0)]
    return min(near, key=lambda trial: (trial.macs, -trial.merit(balanced)))
