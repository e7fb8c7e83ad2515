"""`probe`'s trials: each size, depth, pooling and polarity of one backbone, under a head alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..errors import HybridsError
from ..features.branches import cost
from ..features.candidates import (
    LARGEST_INPUT,
    SMALLEST_INPUT,
    WIDEST_VIEW,
    is_for_small_images,
    spread_levels,
    takes_any_size,
)
from ..features.training_data import TrainingData
from ..features.views import Pretrained, SizedBackbone, View, with_summaries
from ..heads.mixing import Mix
from ..heads.solver import Solver
from ..heads.targets import even_sample
from ..inference.scores import score
from ..models.backbone import has_tokens
from ..models.branched import IMAGE, INVERTED, PIXELS
from ..models.pooling import Pool
from ..tasks.classes.outcomes import ClassOutcomes
from ..tasks.classes.task import Classes
from ..tasks.head_task import Folds
from ..tasks.trained import HeldOut, Trained

MOST_SEARCHED = 3000
_TASK = Classes()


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
        >>> result = probe(digits.images[:3] / 16, digits.target[:3], model="hybrid_vit_nano_24")
        >>> result.pixels.features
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

    def score(self, balanced: bool) -> float:
        """The one that chooses; 0 if there is none."""
        return (self.cv_balanced_accuracy if balanced else self.cv_accuracy) or 0.0


@dataclass(frozen=True, kw_only=True)
class Probed:
    trained: Trained
    chosen: Trial
    pixels: Trial
    usual_recipe: Trial
    candidates: list[Trial]


class Cut(NamedTuple):
    """The size at which a backbone runs, and the level that is read."""

    size: tuple[int, int]
    depth: int


def usual_cut(pretrained: Pretrained, side: int) -> Cut:
    """What did well in linear probes: a small enlargement, and a level near the middle."""
    strides = [level["reduction"] for level in pretrained.levels]
    if not strides:
        kind = type(pretrained.model).__name__
        raise HybridsError(f"A {kind} lists no feature levels to cut at; pass a whole timm model.")
    if is_for_small_images(pretrained):
        return Cut(pretrained.contract.preprocessing.size, depth=len(strides) - 1)
    if has_tokens(pretrained.model):
        return Cut((6 * strides[-1], 6 * strides[-1]), depth=len(strides) // 2)
    return Cut((2 * side, 2 * side), depth=int(np.abs(np.array(strides) - 8).argmin()))


class _Tried(NamedTuple):
    trial: Trial
    mix: Mix
    held_out: HeldOut | None


def cheapest_near_best(trials: Sequence[Trial], balanced: bool = False) -> Trial:
    """The one-standard-error rule; among equally cheap settings, the most accurate."""
    best = max(trials, key=lambda trial: trial.score(balanced))
    good_enough = best.score(balanced) - (best.standard_error or 0)
    near = [trial for trial in trials if trial.score(balanced) >= good_enough]
    return min(near, key=lambda trial: (trial.macs, -trial.score(balanced)))


def _sizes(pretrained: Pretrained, side: int) -> list[int]:
    if is_for_small_images(pretrained) or not takes_any_size(pretrained):
        return [pretrained.contract.preprocessing.size[0]]
    if has_tokens(pretrained.model):
        return [cells * pretrained.levels[-1]["reduction"] for cells in (3, 6)]
    return sorted({min(LARGEST_INPUT, factor * max(side, SMALLEST_INPUT)) for factor in (1, 2, 3)})


def _views(pretrained: Pretrained, size: int, channels: str) -> list[View]:
    backbone = SizedBackbone(pretrained, (size, size))
    views = []
    for level in spread_levels(pretrained) if pretrained.levels else ():
        info = pretrained.levels[level]
        pools: list[Pool] = [1]
        for side in (2, 3):
            if side * info["reduction"] <= size and info["num_chs"] * side**2 <= WIDEST_VIEW:
                pools.append(side)
        if getattr(pretrained.model, "num_prefix_tokens", 0):
            pools.append("token")
        views += [View(backbone, channels, level, pool) for pool in pools]
    return views


class _Trials:
    """Scores views one by one, on a sample of the images."""

    def __init__(self, data: TrainingData) -> None:
        self.data = data
        self.all_folds = _TASK.folds(data)
        strata = _TASK.targets(data, self.all_folds.rows).strata()
        sample = even_sample(strata, data.settings.seed, MOST_SEARCHED)
        self.folds = Folds(self.all_folds.rows[sample], self.all_folds.numbers[sample])
        self.targets = _TASK.targets(data, self.folds.rows)
        self.can_score = self.folds.numbers.max() >= 0
        self._cost = cache(cost)

    def _tried(self, view: View, values: Tensor) -> _Tried:
        trial = Trial(macs=0, features=values.shape[1])
        if view.backbone:
            trial = replace(
                trial,
                size=view.backbone.size[0],
                depth=view.level,
                pool=view.pool,
                invert=view.channels == INVERTED,
                macs=self._cost(view.backbone, view.level).macs,
            )
        if not self.can_score:
            return _Tried(trial, Mix({view: 1.0}), held_out=None)
        # More images bear a firmer penalty, and a narrow view needs it.
        mix = Mix({view: 1.0}, penalty=1.0 if len(values) > 300 else 0.1)
        solver = Solver({view: values}, self.targets, mix)
        _, held_out = _TASK.cross_validate(self.data, solver, self.folds)
        assert held_out and isinstance(held_out.outcomes, ClassOutcomes)
        trial = replace(
            trial,
            cv_accuracy=held_out.outcomes.accuracy(balanced=False),
            cv_balanced_accuracy=held_out.outcomes.accuracy(balanced=True),
            standard_error=held_out.outcomes.standard_error(self.targets.balanced),
        )
        return _Tried(trial, mix, held_out)

    def run(self, views: Sequence[View]) -> list[_Tried]:
        columns = self.data.features.read(views, self.folds.rows, keep=False) if views else {}
        return [self._tried(view, values) for view, values in columns.items()]

    def blind_floor(self, tried: Sequence[_Tried]) -> float:
        """The interval's lower end if each fold is guessed by the trial that won on the others."""
        outcomes = [one.held_out.outcomes for one in tried if one.held_out]
        truth = outcomes[0].truth.numpy()
        folds = np.sort(self.folds.numbers[self.folds.numbers >= 0])
        guesses = np.array([one.answers.numpy() for one in outcomes])
        credit = (guesses == truth) / (np.bincount(truth)[truth] if self.targets.balanced else 1)
        winners = np.array([credit[:, folds != fold].sum(1).argmax() for fold in np.unique(folds)])
        blind = guesses[winners[folds], range(len(folds))]
        return score(truth, blind, self.data.splits.classes).interval[0]


def _candidates(trials: _Trials, pretrained: Pretrained, fallback: Cut) -> list[_Tried]:
    if not trials.can_score:
        side = fallback.size[0]
        return trials.run([View(SizedBackbone(pretrained, (side, side)), IMAGE, fallback.depth, 3)])
    sizes = _sizes(pretrained, max(trials.data.preprocessing.size))
    tried = [one for size in sizes for one in trials.run(_views(pretrained, size, IMAGE))]
    if not tried:
        return []
    best = max((one.trial for one in tried), key=lambda trial: trial.score(trials.targets.balanced))
    assert best.size is not None
    return tried + trials.run(_views(pretrained, best.size, INVERTED))


def try_views(data: TrainingData, pretrained: Pretrained, fallback: Cut) -> Probed:
    """`fallback` is taken where no image can be held out to choose by."""
    trials = _Trials(data)
    [pixels] = trials.run([View(None, PIXELS, pool=min(32, *data.preprocessing.size))])
    side = min(LARGEST_INPUT, *pretrained.contract.preprocessing.size)
    whole = SizedBackbone(pretrained, (side, side), whole=True)
    [usual] = trials.run([View(whole, IMAGE, -1, "model")])
    tried = [*_candidates(trials, pretrained, fallback), usual]
    candidates = [one.trial for one in tried]
    chosen = candidates[0]
    if trials.can_score:
        chosen = cheapest_near_best(candidates, trials.targets.balanced)
    _, mix, held_out = next(one for one in tried if one.trial is chosen)

    inverted = ", inverted" if chosen.invert else ""
    reason = f"Size {chosen.size}, depth {chosen.depth}, pool {chosen.pool}{inverted}."
    if held_out:
        held_out = replace(held_out, floor=trials.blind_floor(tried))
        reason += " The cross-validated score chose this setting, so it is a little optimistic;"
        reason += f" raw pixels scored {pixels.trial.cv_accuracy:.1%}."
    rows = trials.all_folds.rows
    columns = data.features.read(with_summaries(list(mix.weights)), rows)
    head = Solver(columns, _TASK.targets(data, rows), mix).head()
    trained = _TASK.with_head(data, head, rows, frozen=True)
    return Probed(
        trained=replace(trained, reason=reason, held_out=held_out),
        chosen=chosen,
        pixels=pixels.trial,
        usual_recipe=usual.trial,
        candidates=candidates,
    )
