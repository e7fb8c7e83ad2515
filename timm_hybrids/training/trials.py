"""`probe`'s search: each size, depth, pooling and polarity of one backbone, scored alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from torch import Tensor

from ..data.preprocess import to_floats
from ..features.branches import cost
from ..features.candidates import (
    LARGEST_INPUT,
    SMALLEST_INPUT,
    WIDEST_BLOCK,
    is_for_small_images,
    spread_levels,
    takes_any_size,
)
from ..features.extraction import extract
from ..features.views import Block, Pretrained, Source
from ..inference.scores import score
from ..models.adapter import has_tokens
from ..models.branched import IMAGE, INVERTED, PIXELS
from ..models.pooling import Pool, average_to
from .frozen import as_trained, held_out_by_folds
from .heads import Solver, cross_validate, searched_rows
from .job import Job
from .mixing import Mix
from .outputs import Outputs
from .trained import Trained

MOST_SEARCHED, PENALTIES = 3000, (0.1, 1.0)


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

    def merit(self, balanced: bool) -> float:
        return (self.cv_balanced_accuracy if balanced else self.cv_accuracy) or 0.0


@dataclass(frozen=True)
class Probed:
    trained: Trained
    chosen: Trial
    pixels: Trial
    usual_recipe: Trial
    candidates: list[Trial]


def cheapest_near_best(trials: Sequence[Trial], balanced: bool = False) -> Trial:
    """The one-standard-error rule; among equally cheap settings, the most accurate."""
    best = max(trials, key=lambda trial: trial.merit(balanced))
    near = [
        trial
        for trial in trials
        if trial.merit(balanced) >= best.merit(balanced) - (best.standard_error or 0)
    ]
    return min(near, key=lambda trial: (trial.macs, -trial.merit(balanced)))


def _sizes(backbone: Pretrained, side: int) -> list[int]:
    if is_for_small_images(backbone) or not takes_any_size(backbone):
        return [backbone.contract.preprocessing.size[0]]
    if has_tokens(backbone.model):
        return [cells * backbone.levels[-1]["reduction"] for cells in (3, 6)]
    return sorted({min(LARGEST_INPUT, factor * max(side, SMALLEST_INPUT)) for factor in (1, 2, 3)})


def _blocks(backbone: Pretrained, size: int, view: str) -> list[Block]:
    source, blocks = Source(backbone, (size, size)), []
    for level in spread_levels(backbone) if backbone.levels else ():
        info = backbone.levels[level]
        pools: list[Pool] = [side for side in (2, 3) if side * info["reduction"] <= size]
        pools = [1, *(side for side in pools if info["num_chs"] * int(side) ** 2 <= WIDEST_BLOCK)]
        pools += ["token"] if getattr(backbone.model, "num_prefix_tokens", 0) else []
        blocks += [Block(source, view, level, pool) for pool in pools]
    return blocks


class _Trials:
    def __init__(self, job: Job, rows: np.ndarray, folds: np.ndarray) -> None:
        self.job, self.images, self.labels, self.folds = (
            job,
            job.images(rows),
            job.labels(rows),
            folds,
        )
        self.cost = cache(cost)
        self.tried: dict[Block, tuple[Trial, Mix, Outputs | None]] = {}

    def score(self, block: Block, values: Tensor) -> Trial:
        trial, mix, outputs = Trial(macs=0, features=values.shape[1]), Mix({block: 1.0}), None
        if source := block.source:
            trial = replace(trial, size=source.size[0], depth=block.level, pool=block.pool)
            trial = replace(
                trial, invert=block.view == INVERTED, macs=self.cost(source, block.level)[1]
            )
        if self.folds.max() >= 0:
            # More images bear a firmer penalty, and in a narrow block they need it.
            mix = replace(mix, penalty=PENALTIES[len(values) > 300])
            _, outputs = cross_validate(
                Solver({block: values}, self.labels, mix), self.labels.targets, self.folds
            )
            accuracy, balanced = outputs.accuracy(False), outputs.accuracy(True)
            error = outputs.standard_error(self.labels.balanced)
            trial = replace(
                trial, cv_accuracy=accuracy, cv_balanced_accuracy=balanced, standard_error=error
            )
        self.tried[block] = trial, mix, outputs
        return trial

    def run(self, blocks: Sequence[Block]) -> list[Trial]:
        features = extract(blocks, self.images, self.job.conditions.device) if blocks else {}
        return [self.score(block, values) for block, values in features.items()]

    def blind_floor(self) -> float:
        """The interval's lower end if each fold is guessed by the trial that did best on the others."""
        scored = [
            outputs for block, (_, _, outputs) in self.tried.items() if block.source and outputs
        ]
        targets, folds = scored[0].targets.numpy(), np.sort(self.folds[self.folds >= 0])
        guesses = np.array([outputs.predicted.numpy() for outputs in scored])
        credit = (guesses == targets) / (
            np.bincount(targets)[targets] if self.labels.balanced else 1
        )
        best = np.array(
            [credit[:, folds != fold].sum(1).argmax() for fold in range(folds.max() + 1)]
        )
        return score(
            targets, guesses[best[folds], range(len(folds))], self.job.splits.classes
        ).interval[0]


def search(job: Job, backbone: Pretrained, usual_cut: tuple[int, int]) -> Probed:
    """`usual_cut` is the size and depth to take where no image can be held out to choose by."""
    rows, folds = job.folds()
    labels, balanced = job.labels(rows), job.balanced
    sample = searched_rows(labels.targets.numpy(), job.conditions.seed, MOST_SEARCHED)
    trials = _Trials(job, rows[sample], folds[sample])
    thumbnails = average_to(to_floats(trials.images), min(32, *trials.images.shape[2:])).flatten(1)
    pixels = trials.score(Block(None, PIXELS), thumbnails)
    side = min(LARGEST_INPUT, *backbone.contract.preprocessing.size)
    (usual,) = trials.run([Block(Source(backbone, (side, side), whole=True), IMAGE, -1, "model")])
    if folds.max() < 0:
        candidates = trials.run(
            [Block(Source(backbone, (usual_cut[0],) * 2), IMAGE, usual_cut[1], 3)]
        )
    else:
        sizes = _sizes(backbone, max(job.preprocessing.size))
        candidates = [
            trial for size in sizes for trial in trials.run(_blocks(backbone, size, IMAGE))
        ]
        best = max(
            [*candidates, usual], key=lambda trial: (trial is not usual, trial.merit(balanced))
        )
        candidates += trials.run(_blocks(backbone, best.size or side, INVERTED))
    chosen = (
        cheapest_near_best([*candidates, usual], balanced) if folds.max() >= 0 else candidates[0]
    )
    mix, outputs = next(
        (mix, outputs) for trial, mix, outputs in trials.tried.values() if trial is chosen
    )
    held_out = (
        held_out_by_folds(job, rows[sample], folds[sample], trials.labels, outputs)
        if outputs
        else None
    )
    reason = f"Size {chosen.size}, depth {chosen.depth}, pool {chosen.pool}{', inverted' if chosen.invert else ''}."
    if held_out:
        held_out = replace(held_out, floor=trials.blind_floor())
        reason += " The cross-validated score chose this setting, so it is a little optimistic;"
        reason += f" raw pixels scored {pixels.cv_accuracy:.1%}."
    head = Solver(
        extract(list(mix.weights), job.images(rows), job.conditions.device), labels, mix
    ).head()
    return Probed(
        as_trained(job, head, reason, rows, held_out, frozen=True),
        chosen,
        pixels,
        usual,
        [*candidates, usual],
    )
