"""A detector from good images alone: a bank of their patches, and a threshold from images that were left out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contracts import Metric, share_of_images
from ..data.preprocess import batch_size, to_floats
from ..errors import HybridsError
from ..features.branches import describe, main_parent
from ..features.views import Block, assemble
from ..inference.detections import GOOD_CLASS, Detection, score_detection
from ..inference.run import logits, on_device
from ..inference.shift.reference import batch_reference
from ..inference.shift.statistics import blurred, pixel_statistics
from ..inference.shift.threshold import Threshold
from ..models.detector import Bank, patch_detector
from ..output.progress import progress
from .assess import contract_of, declare
from .budget import too_small
from .job import Job
from .trained import Trained

FEWEST_IMAGES, MOST_IMAGES, REPORTED_RATE = 8, 500, 0.01
# Patches in each branch's bank. With MOST_VALUES in all banks together, they take at most 10 MB.
MOST_PATCHES, MOST_VALUES = 8000, 2_500_000
# The bank is chosen from so many times its size, in so many rounds.
CANDIDATES, ROUNDS = 5, 100


def _patches(model: Any, images: Tensor, device: torch.device) -> list[Tensor]:
    """For each branch, N×D×H×W."""
    running: Any = on_device(model, device)
    parts = []
    with progress("extracting patches", len(images)) as advance:
        for batch in images.split(batch_size(images.shape[1:])):
            parts.append(
                [
                    grid.half().cpu()
                    for grid in running.forward_features(to_floats(batch).to(device))
                ]
            )
            advance(len(batch))
    return [torch.cat(grids) for grids in zip(*parts, strict=True)]


def _spread_out(patches: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """The positions of a sample that favours patches far from those already in it, so that rare good ones are kept."""
    if len(patches) <= size:
        return torch.arange(len(patches))
    points = patches @ torch.linalg.qr(torch.randn(patches.shape[1], 32, generator=generator)).Q
    lengths, taken = points.square().sum(1), torch.zeros(len(points), dtype=torch.bool)
    gaps = torch.full_like(lengths, 4.0)
    for part in torch.arange(size).tensor_split(min(size, ROUNDS)):
        new = torch.multinomial(
            (gaps.clamp(min=1e-6) ** 3).masked_fill(taken, 0), len(part), generator=generator
        )
        gaps = gaps.minimum(
            torch.addmm(lengths[new], points, points[new].T, alpha=-2).amin(1) + lengths
        )
        taken[new] = True
    return taken.nonzero()[:, 0]


def _bank(grids: Tensor, units: Tensor, size: int, seed: int) -> tuple[Bank, Tensor]:
    """A sample of the patches, and each image's map when its own unit's patches are barred."""
    (count, width, height, across), generator = grids.shape, torch.Generator().manual_seed(seed)
    chosen = torch.randperm(count * height * across, generator=generator)[: CANDIDATES * size]
    owners, cells = chosen // (height * across), chosen % (height * across)
    patches = grids[owners, :, cells // across, cells % across].float()
    kept = _spread_out(patches, size, generator)
    bank, owners = Bank(len(kept), width), owners[kept]
    bank.patches.copy_(patches[kept])
    batches = zip(grids.split(1), units, strict=True)
    return bank, torch.cat([bank(part.float(), own == units[owners]) for part, own in batches])


def _within(blocks: Sequence[Block], max_parameters: int | None) -> tuple[list[Block], int]:
    """The blocks whose backbones leave room for a bank, and the number of values that it may hold."""
    kept = list(blocks)
    while max_parameters:
        weights = sum(branch.parameters for branch in describe(kept, (0, 0)))
        if 1.25 * weights <= max_parameters:
            return kept, min(MOST_VALUES, max_parameters - weights)
        if len(kept) == 1:
            raise too_small(max_parameters, int(1.25 * weights) + 1)
        kept.pop()
    return kept, MOST_VALUES


@torch.no_grad()
def learn_detector(
    job: Job, blocks: Sequence[Block], reason: str, max_parameters: int | None
) -> Trained:
    rows, seed = job.splits.rows["train"], job.conditions.seed
    used = np.sort(np.random.RandomState(seed).permutation(rows)[:MOST_IMAGES])
    units = job.units(used)
    if len(used) < FEWEST_IMAGES or len(set(units)) < 2:
        found = (
            f"{len(used)}"
            if len(used) < FEWEST_IMAGES
            else "only copies of one image, or one group"
        )
        raise HybridsError(
            f"A detector needs {FEWEST_IMAGES} good images, and {job.splits.data.title} has {found}."
        )
    blocks, values = _within(blocks, max_parameters)
    model = assemble(blocks, job.preprocessing.input_size, patch_detector)
    patches = _patches(model, job.images(used), job.conditions.device)
    size = min(MOST_PATCHES, values // model.num_features)
    banks, maps = zip(
        *(_bank(grids, torch.from_numpy(units), size, seed) for grids in patches), strict=True
    )
    for bank, own in zip(banks, maps, strict=True):
        bank.unit.copy_(model.novelty(own).median().clamp(min=1e-4))
    novelty = model.novelty(
        model.join([own / bank.unit for bank, own in zip(banks, maps, strict=True)])
    )[:, 0]
    if not novelty.isfinite().all():
        raise HybridsError(
            "Nearly all the good images are of one group, so none can be left out; add others."
        )
    model = assemble(
        blocks,
        job.preprocessing.input_size,
        patch_detector,
        bank_sizes=[len(bank.patches) for bank in banks],
    )
    model.banks.load_state_dict(torch.nn.ModuleList(banks).state_dict())
    reference = batch_reference(pixel_statistics(job.images(used)), units, np.ones(len(used), bool))
    reference |= Threshold(blurred(novelty), len(set(units))).to_tensors()
    settings: dict[str, object] = {
        GOOD_CLASS: job.splits.classes[0],
        "patches kept": len(banks[0].patches),
    }
    branches = describe(blocks, job.preprocessing.size)
    return Trained(
        model,
        "one-class",
        reason,
        used,
        main_parent(blocks),
        None,
        settings,
        branches,
        reference=reference,
    )


def _metrics(found: Detection, data: str) -> list[Metric]:
    good, at = (
        sum(found.images.values()) - sum(found.images[name] for name in found.caught),
        found.false_alarm_rate,
    )
    shares = [(f"{name} caught", share, found.images[name]) for name, share in found.caught.items()]
    shares += [] if found.false_alarms is None else [("false alarms", found.false_alarms, good)]
    metrics = [
        share_of_images(f"{name} at a rate of {at:.1%}", own, data, "measured", count)
        for name, own, count in shares
    ]
    if found.auroc is None:
        return metrics
    return [
        Metric(
            "AUROC",
            found.auroc,
            data,
            "measured",
            found.interval,
            images=sum(found.images.values()),
        ),
        *metrics,
    ]


def assess_detector(
    job: Job, trained: Trained, license: str | None, command: str | None
) -> Detection | None:
    """Finishes `trained.model` in place. Good test images that share a unit with the training images are not scored."""
    rows, threshold = (
        job.splits.rows.get("test", np.zeros(0, int)),
        Threshold.stored_in(trained.reference),
    )
    seen = np.isin(job.units(rows), job.units(trained.learnt)) & (
        job.splits.targets(rows).numpy() == 0
    )
    found, rows = None, rows[~seen]
    if len(rows) and threshold:
        running = on_device(trained.model, job.conditions.device)
        novelty = logits(running, job.images(rows), job.preprocessing)[:, 0].numpy()
        labels, flagged = (
            [str(job.splits.data.labels[row]) for row in rows],
            novelty > threshold.at(REPORTED_RATE),
        )
        rate = threshold.rate_that_holds(REPORTED_RATE)
        found = score_detection(
            labels, job.splits.classes[0], novelty, flagged, rate, job.units(rows)
        )
    notes = (
        [f"{seen.sum()} good test images were seen in training, and are not scored."]
        if seen.any()
        else []
    )
    contract = contract_of(
        job, trained, _metrics(found, f"{job.splits.data.title}, test") if found else [], notes
    )
    stated: dict[str, Any] = {
        "license": license or contract.license,
        "command": command,
        "task": "one-class",
    }
    declare(
        job,
        trained,
        replace(contract, num_classes=1, labels=("novelty",), label_type="text", **stated),
        trained.reference,
    )
    return found
