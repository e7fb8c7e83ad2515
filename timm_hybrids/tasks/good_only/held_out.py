"""Scoring each good image as if it were new, which finds the strays and sets the threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...errors import HybridsError
from ...models.detector import Bank, average_patches
from ...models.novelty_map import JointScoring
from .banks import DrawnBank, draw_banks, held_out_distances
from .retakes import with_retakes

# A stray has so many times the usual novelty, or the usual distance over its whole map. The oddest
# good images of five real products reached 2 and 1.5.
STRAY_NOVELTY = 2.5
STRAY_DISTANCE = 2.0
# Among images that vary much, it must also lie so many standard deviations out.
STRAY_DEVIATIONS = 4
# One stray can hide another that is a little like it.
STRAY_ROUNDS = 3
_DEVIATION_PER_MEDIAN_GAP = 1.4826


@dataclass(frozen=True, kw_only=True)
class Learnt:
    """`kept` are the positions of the images that are no strays, and the arrays after it theirs.

    `novelty` is each one's, scored without the patches of its group. `turns` says how many turned
    copies of each the banks were drawn from.
    """

    banks: list[Bank]
    scoring: JointScoring
    kept: np.ndarray
    groups: np.ndarray
    novelty: Tensor
    turns: int


def _far_out(values: Tensor, factor: float) -> np.ndarray:
    logs = values.flatten().log()
    gaps = logs - logs.median()
    deviation = _DEVIATION_PER_MEDIAN_GAP * float(gaps.abs().median())
    return (gaps > max(np.log(factor), STRAY_DEVIATIONS * deviation)).numpy()


def _scored(distances: Sequence[Tensor], averages: Tensor) -> tuple[JointScoring, Tensor]:
    if not all(maps.isfinite().all() for maps in distances):
        raise HybridsError(
            "Nearly all the good images are of one group, so none can be left out; add others."
        )
    scoring = JointScoring(averages.shape[1])
    scoring.calibrate(distances, averages)
    _, novelty = scoring(distances, averages)
    return scoring, novelty[:, 0]


def _no_averages(distances: Sequence[Tensor]) -> Tensor:
    """To judge by patches alone, since the scale of the average one is set by the oddest image."""
    return torch.zeros(len(distances[0]), 1)


def _are_strays(distances: Sequence[Tensor], groups: np.ndarray) -> np.ndarray:
    scoring, novelty = _scored(distances, _no_averages(distances))
    joint, _ = scoring.joined(distances)
    strays = _far_out(novelty, STRAY_NOVELTY) | _far_out(joint.mean((1, 2, 3)), STRAY_DISTANCE)
    leaves_two_groups = len(np.unique(groups[~strays])) >= 2
    return strays & leaves_two_groups


def _hold_out_retakes(
    banks: Sequence[DrawnBank], kept: np.ndarray, groups: np.ndarray, distances: Sequence[Tensor]
) -> np.ndarray:
    """Joins the groups that show one part, and brings `distances` up to date in place."""
    joined = with_retakes([bank.grids for bank in banks], kept, groups)
    has_grown = np.bincount(joined)[joined] > (groups[:, None] == groups).sum(1)
    changed = np.flatnonzero(has_grown[kept])
    if not len(changed):
        return groups
    before = [maps.clone() for maps in distances]
    for maps, new in zip(distances, held_out_distances(banks, kept[changed], joined), strict=True):
        maps[changed] = new
    # Images that are like nothing but each other are a rare kind of product, which will come again.
    is_rare = _are_strays(distances, joined[kept])
    for maps, old in zip(distances, before, strict=True):
        maps[is_rare] = old[is_rare]
    return joined


def _turns_that_pass(
    turned: Iterable[list[Tensor]],
    banks: Sequence[DrawnBank],
    kept: np.ndarray,
    groups: np.ndarray,
    distances: Sequence[Tensor],
) -> list[list[Tensor]]:
    """The first turns, as long as the usual turned image is less odd than the oddest good one."""
    scoring, novelty = _scored(distances, _no_averages(distances))
    passed = []
    for grids in turned:
        asked = [replace(bank, grids=grid) for bank, grid in zip(banks, grids, strict=True)]
        _, turned_novelty = scoring(
            held_out_distances(asked, kept, groups), _no_averages(distances)
        )
        if turned_novelty.median() >= novelty.max():
            break
        passed.append(grids)
    return passed


@torch.no_grad()
def learn_banks(
    grids: Sequence[Tensor],
    groups: np.ndarray,
    *,
    turned: Iterable[list[Tensor]],
    find_retakes: bool,
    most_values: int,
    seed: int,
) -> Learnt:
    """`grids` are the patches for each bank, and `groups` has a number for each image.

    `turned` gives such grids for each turn of the images that may be learnt too.
    """
    kept = np.arange(len(groups))
    for rounds_left in reversed(range(STRAY_ROUNDS + 1)):
        banks = draw_banks(grids, kept, most_values, seed)
        distances = held_out_distances(banks, kept, groups)
        strays = _are_strays(distances, groups[kept])
        if not rounds_left or not strays.any():
            break
        kept = kept[~strays]
    turns = _turns_that_pass(turned, banks, kept, groups, distances)
    if turns:
        # The copies follow the images, each in the group of its image.
        with_copies = np.concatenate([kept + turn * len(groups) for turn in range(len(turns) + 1)])
        groups = np.tile(groups, len(turns) + 1)
        grids = [torch.cat(parts) for parts in zip(grids, *turns, strict=True)]
        banks = draw_banks(grids, with_copies, most_values, seed)
        distances = held_out_distances(banks, kept, groups)
    if find_retakes:
        groups = _hold_out_retakes(banks, kept, groups, distances)
    averages = [average_patches([grid[image, None].float() for grid in grids]) for image in kept]
    scoring, novelty = _scored(distances, torch.cat(averages))
    return Learnt(
        banks=[drawn.bank for drawn in banks],
        scoring=scoring,
        kept=kept,
        groups=groups[kept],
        novelty=novelty,
        turns=len(turns),
    )
