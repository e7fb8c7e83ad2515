"""From a trained model to its temperature, scores, warnings, contract and shift reference."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ..contracts import Contract, Metric, derive, parent_terms
from ..inference.learnt import learnt_record, scored_apart
from ..inference.run import on_device
from ..inference.scores import Scores, cautions, for_all_classes, metric_of, score
from ..inference.shift.reference import SIZE, make_reference
from ..models.builder import outer_guard
from ..weights.configs import sync_cfg
from ..weights.provenance import stamp
from .job import Job
from .outputs import Outputs, fold_temperature, run_model
from .trained import CROSS_VALIDATION, HeldOut, Trained

BALANCED = (
    "The classes are uneven, so each was given the same weight: a probability now assumes that every class is "
    "equally common."
)


@dataclass(frozen=True)
class Assessment:
    """`guesses` are the true and the predicted classes of the main split."""

    scores: dict[str, Scores]
    guesses: tuple[np.ndarray, np.ndarray] | None = None


def main_split(scores: dict[str, Scores]) -> str | None:
    """The split whose scores to believe: no choice was made by the test images."""
    names = (
        "test",
        CROSS_VALIDATION,
        "val",
        *(name for name in scores if not name.endswith(scored_apart("all"))),
    )
    return next((name for name in names if name in scores), None)


def _held_out_parts(job: Job, trained: Trained) -> dict[str, HeldOut]:
    """What each split gave. Images that share a unit with what the model had learnt get a name of their own."""
    running, found = (
        on_device(trained.model, job.conditions.device),
        [trained.held_out] if trained.held_out else [],
    )
    for name, rows in job.splits.rows.items():
        if name not in ("train", "val"):
            found.append(
                HeldOut(name, rows, run_model(running, *job.labelled(rows), job.preprocessing))
            )
    parts = {}
    for own in found:
        before = np.setdiff1d(trained.learnt, own.rows)
        seen = np.isin(job.units(own.rows), job.units(before)) & (own.name != CROSS_VALIDATION)
        for name, chosen in ((own.name, ~seen), (scored_apart(own.name), seen)):
            if chosen.any():
                expected = own.expected and own.expected.part(chosen)
                parts[name] = replace(
                    own, rows=own.rows[chosen], outputs=own.outputs.part(chosen), expected=expected
                )
    return parts


def _score(job: Job, own: HeldOut) -> Scores:
    scores = for_all_classes(
        score(own.outputs.targets, own.outputs.predicted, job.splits.classes, job.units(own.rows))
    )
    low, high = scores.interval
    return replace(scores, interval=(min(low, own.floor), min(1.0, high + own.headroom)))


def _calibrate(job: Job, model: nn.Module, outputs: Outputs | None) -> str:
    """Folds the temperature into the head, and returns a note for the card."""
    if outputs is None:
        return "No validation image was there to calibrate its probabilities on."
    temperature = outputs.temperature(job.balanced)
    if fold_temperature(model, temperature, job.preprocessing):
        return f"A temperature of {temperature:.3g}, fitted on held-out images, is folded into the head."
    warnings.warn(
        "This model's head cannot take a temperature, so its probabilities are not calibrated.",
        stacklevel=4,
    )
    return "Its probabilities are not calibrated."


def contract_of(job: Job, trained: Trained, metrics: list[Metric], notes: list[str]) -> Contract:
    data, parent, kind = (
        job.splits.data,
        trained.parent,
        "grey" if job.preprocessing.channels == 1 else "RGB",
    )
    settings = {
        "method": trained.method,
        "training images": len(trained.learnt),
        "seed": job.conditions.seed,
    }
    contract = Contract(
        trained.model.pretrained_cfg["architecture"],
        job.preprocessing,
        len(job.splits.classes),
        status="trained",
        labels=job.splits.classes,
        label_type=data.label_type,
        training_data=data.title,
        domain="{} as {}×{} {} images".format(data.title, *job.preprocessing.size, kind),
        data_terms=data.terms,
        source="trained with timm_hybrids",
        metrics=tuple(metrics),
        notes=(
            trained.reason,
            *notes,
            *(parent_terms(parent) if parent and not trained.branches else ()),
        ),
        settings=tuple((name, str(value)) for name, value in (settings | trained.settings).items()),
        branches=trained.branches,
    )
    inherited = parent and derive(parent)
    return (
        replace(contract, parent=inherited.parent, parent_license=inherited.parent_license)
        if inherited
        else contract
    )


def declare(job: Job, trained: Trained, contract: Contract, reference: dict[str, Tensor]) -> None:
    """Makes the model know its classes, preprocessing, scores and training images."""
    model, rows = trained.model, trained.learnt
    sizes = [
        job.splits.data.image(int(row), "white").size[::-1] for row in rows[:: len(rows) // 4 + 1]
    ]
    reference = reference | {SIZE: torch.tensor(sizes).median(0).values}
    sync_cfg(model.pretrained_cfg, contract)
    stamp(
        model,
        contract,
        reference | learnt_record(job.splits.data, rows, job.sketches(rows), job.copy_radius),
    )
    if guard := outer_guard(model):
        guard.watch(job.preprocessing)


def _reference(job: Job, trained: Trained) -> dict[str, Tensor]:
    """Of the training and validation images alone: a test split may be shifted on purpose."""
    frozen, held_out = trained.method == "head", trained.held_out
    unseen = (
        held_out.rows if held_out and not frozen and not trained.fold_models else np.zeros(0, int)
    )
    shapes = {key: value.shape for key, value in trained.model.state_dict().items()}
    return make_reference(
        on_device(trained.model, job.conditions.device),
        job.splits.data,
        job.preprocessing,
        learnt=np.setdiff1d(trained.learnt, unseen),
        held_out=unseen,
        # A fold that chose other branches has other features.
        folds=[
            fold for fold in trained.fold_models if fold[0].state_dict().keys() == shapes.keys()
        ],
        frozen=frozen,
        decoded=job.images,
    )


def assess(job: Job, trained: Trained, license: str | None, command: str | None) -> Assessment:
    """Finishes `trained.model` in place."""
    parts = _held_out_parts(job, trained)
    validation = parts.get(trained.held_out.name) if trained.held_out else None
    notes = [
        _calibrate(
            job, trained.model, (validation.expected or validation.outputs) if validation else None
        )
    ]
    notes += [BALANCED] if job.balanced else []
    if trained.history.interrupted and trained.history.epochs:
        notes.append(f"Training was interrupted after {len(trained.history.epochs)} epoch(s).")
    scores = {name: _score(job, own) for name, own in parts.items()}
    if split := main_split(scores):
        doubts = cautions(scores[split], split)
    else:
        doubts = [
            "There is no score: that takes two images of two classes that are no copies and share no group."
        ]
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=4)
    metrics = [metric_of(own, f"{job.splits.data.title}, {name}") for name, own in scores.items()]
    contract = contract_of(job, trained, metrics, notes + doubts)
    contract = replace(contract, license=license or contract.license, command=command)
    declare(job, trained, contract, _reference(job, trained))
    outputs = parts[split].outputs if split else None
    return Assessment(
        scores, (outputs.targets.numpy(), outputs.predicted.numpy()) if outputs else None
    )
