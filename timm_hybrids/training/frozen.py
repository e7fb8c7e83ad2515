"""A linear head on frozen backbones, from every label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..features.branches import describe, main_parent
from ..features.views import Block
from .heads import Head, HeadSearch, cross_validate
from .job import Job
from .outputs import Outputs
from .ridge import USUAL_SCALE, Labels
from .trained import CROSS_VALIDATION, HeldOut, Trained


def _with_more_labels(outputs: Outputs, had: float, has: float, shared: float) -> Outputs:
    """What a ridge head with `has` labels a class would make of the images that one with `had` was scored on.

    With k labels whose features correlate by r, the right class leads by k r / (1 + (k - 1) r). Of the noise, a part
    `shared` times r is common to a class's labels, and the rest averages out.
    """
    lead = float(-outputs.margins.mean()) / USUAL_SCALE
    if not 0 < lead < 1:
        return outputs
    common = shared * lead / (had - (had - 1) * lead)
    gain = (has * (1 + (had - 1) * common) / (had * (1 + (has - 1) * common))) ** 0.5
    return replace(outputs, margins=gain * (outputs.margins - (gain - 1) * lead * USUAL_SCALE))


def held_out_by_folds(
    job: Job, rows: np.ndarray, folds: np.ndarray, labels: Labels, outputs: Outputs
) -> HeldOut:
    """A fold's head has fewer labels than the final one, which with two or three a class matters much."""
    scored = np.concatenate([rows[folds == fold] for fold in range(folds.max() + 1)])
    has = float(np.median(labels.units_in_class()[outputs.targets.unique()]))
    had = max(1.0, has * (1 - len(scored) / len(rows) / (folds.max() + 1)))
    likely, hopeful = (_with_more_labels(outputs, had, has, shared) for shared in (1.0, 0.3))
    headroom = replace(
        outputs, predicted=outputs.targets.where(hopeful.margins[:, 0] < 0, -1)
    ).accuracy(True)
    name = "val" if "val" in job.splits.rows else CROSS_VALIDATION
    return HeldOut(name, scored, outputs, likely, max(0.0, headroom - outputs.accuracy(True)))


def as_trained(
    job: Job, head: Head, reason: str, rows: np.ndarray, held_out: HeldOut | None, **args: bool
) -> Trained:
    blocks, model = list(head.gains), head.model(job.preprocessing.input_size, **args)
    settings: dict[str, object] = {"head": "ridge regression", "features": head.weight.shape[1]}
    branches = describe(blocks, job.preprocessing.size)
    return Trained(model, "head", reason, rows, main_parent(blocks), held_out, settings, branches)


def learn_head(
    job: Job, blocks: Sequence[Block], reason: str, max_parameters: int | None, flip: bool
) -> tuple[Trained, list[Head]]:
    """The model, and each fold's head."""
    rows, folds = job.folds()
    images, labels, repeats = (
        job.images(rows),
        job.labels(rows),
        np.tile(np.arange(len(rows)), 1 + flip),
    )
    images = torch.cat([images, images.flip(3)]) if flip else images
    search = HeadSearch(
        blocks,
        images,
        labels.part(repeats),
        job.conditions.seed,
        job.conditions.device,
        max_parameters,
    )
    heads: list[Head] = []
    held_out = None
    if folds.max() >= 0:
        heads, outputs = cross_validate(search, labels.targets, folds[repeats])
        held_out = held_out_by_folds(job, rows, folds, labels, outputs)
    return as_trained(job, search.solver.head(), reason, rows, held_out), heads
