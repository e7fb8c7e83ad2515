"""From a trained model to a result: its temperature, scores, warnings, contract and shift reference."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..contracts import Contract, derive, parent_terms
from ..data.splits import group_ids
from ..hub.metrics import metric_of
from ..inference.run import on_device
from ..inference.scores import Scores, cautions, for_all_classes, score
from ..inference.shift.reference import make_reference
from ..inference.shift.statistics import image_hashes
from ..models.guard import InputGuard
from ..weights.configs import sync_cfg
from ..weights.provenance import stamp
from .job import Job
from .outputs import Outputs, fold_temperature, run_model
from .result import CROSS_VALIDATION, TrainingResult, main_split

# The shift reference draws on the test split only where the validation split is smaller than this.
ENOUGH_HELD_OUT = 200
BALANCED = (
    "The classes are uneven, so each was given the same weight: a probability now assumes that every class is "
    "equally common."
)


@dataclass(frozen=True)
class OutOfFold:
    """Cross-validation's outputs for some training images, each by a model that did not learn from its fold.

    `folds` has an entry for every training image, and `positions` are those of the scored ones. `floor` is a lower
    end for the interval, where the scores also chose the model.
    """

    folds: np.ndarray
    positions: np.ndarray
    outputs: Outputs
    floor: float = 1.0


@dataclass(frozen=True)
class Trained:
    """`frozen` says that only the head learnt. `fold_models` are cross-validation's, in order, where more did."""

    model: Any
    parent: Contract | None
    note: str
    frozen: bool = False
    out_of_fold: OutOfFold | None = None
    fold_models: Sequence[nn.Module] = ()


def independent_units(job: Job, split: str) -> np.ndarray:
    """A number for each image, shared by those of one group or, without groups, by copies of one image."""
    if job.splits.data.groups:
        return group_ids(job.splits.data, job.splits.rows[split])
    _, first, which = np.unique(image_hashes(job.parts[split][0]).numpy(), return_index=True, return_inverse=True)
    return first[which]


def _copies(job: Job, out_of_fold: OutOfFold | None) -> list[str]:
    learnt, messages = image_hashes(job.parts["train"][0]).tolist(), []
    seen = set(learnt)
    for name, (images, _) in job.parts.items():
        if name != "train" and (count := sum(digest in seen for digest in image_hashes(images).tolist())):
            messages.append(
                f"{count} of the {len(images)} {name} images are copies of training images, which inflates that score; "
                "remove the duplicates."
            )
    if out_of_fold and len(seen) < len(learnt):
        apart = len(set(zip(learnt, out_of_fold.folds, strict=True))) > len(seen)
        effect = "which inflates the scores" if apart else "so each was held out together with its copies"
        messages.append(
            f"{len(learnt) - len(seen)} training images are copies of others, {effect}; remove the duplicates."
        )
    return messages


def _scores(job: Job, trained: Trained, outputs: dict[str, Outputs]) -> dict[str, Scores]:
    scores = {}
    for name, own in outputs.items():
        folded = trained.out_of_fold if name == CROSS_VALIDATION else None
        units = independent_units(job, "train")[folded.positions] if folded else independent_units(job, name)
        scores[name] = for_all_classes(score(own.targets, own.predicted, job.splits.classes, units))
        if folded:
            low, high = scores[name].interval
            scores[name] = replace(scores[name], interval=(min(low, folded.floor), high))
    return scores


def _calibrate(job: Job, model: nn.Module, outputs: Outputs | None) -> str:
    """Folds the temperature into the head, and returns a note for the card."""
    if outputs is None:
        return "No validation image was there to calibrate its probabilities on."
    temperature, _ = outputs.calibrate(job.balanced)
    if fold_temperature(model, temperature, job.preprocessing):
        return f"A temperature of {temperature:.3g}, fitted on held-out images, is folded into the head."
    warnings.warn("This model's head cannot take a temperature, so its probabilities are not calibrated.", stacklevel=4)
    return "Its probabilities are not calibrated."


def _contract(job: Job, trained: Trained, scores: dict[str, Scores], notes: list[str]) -> Contract:
    data, parent = job.splits.data, trained.parent
    kind = "grey" if job.preprocessing.channels == 1 else "RGB"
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
        metrics=tuple(metric_of(own, f"{data.title}, {name} ({own.images} images)") for name, own in scores.items()),
        notes=tuple(notes),
    )
    if not parent:
        return contract
    return replace(
        contract, parent=derive(parent).parent, license=parent.license, notes=(*notes, *parent_terms(parent))
    )


def _reference(job: Job, trained: Trained) -> dict[str, Tensor]:
    rows, folded = job.splits.rows, trained.out_of_fold
    folds = [
        (model, rows["train"][folded.folds == fold])
        for fold, model in enumerate(trained.fold_models)
        # A fold that chose to cut the backbone elsewhere has other features.
        if folded and model.state_dict().keys() == trained.model.state_dict().keys()
    ]
    held_out = rows.get("val", np.empty(0, int))
    if len(held_out) < ENOUGH_HELD_OUT:
        held_out = np.concatenate([held_out, rows.get("test", held_out[:0])])
    return make_reference(
        trained.model,
        job.splits.data,
        job.preprocessing,
        learnt=rows["train"],
        held_out=held_out,
        folds=folds,
        frozen=trained.frozen,
    )


def assess(
    job: Job, trained: Trained, inputs: Sequence[Path], license: str | None, command: str | None
) -> TrainingResult:
    """Finishes `trained.model` in place, so that it knows its classes, preprocessing and scores."""
    model, running = trained.model, on_device(trained.model, job.device)
    outputs = {CROSS_VALIDATION: trained.out_of_fold.outputs} if trained.out_of_fold else {}
    outputs |= {
        name: run_model(running, *part, job.preprocessing) for name, part in job.parts.items() if name != "train"
    }
    validation = CROSS_VALIDATION if trained.out_of_fold else "val"
    notes = [trained.note, _calibrate(job, model, outputs.get(validation))]
    if job.balanced:
        notes.append(BALANCED)

    scores = _scores(job, trained, outputs)
    split = main_split(scores)
    doubts = (
        cautions(scores[split], split)
        if split
        else ["There is no score: that takes two images, or groups, of two classes."]
    )
    for doubt in (doubts := doubts + _copies(job, trained.out_of_fold)):
        warnings.warn(doubt, stacklevel=3)

    contract = _contract(job, trained, scores, notes + doubts)
    contract = replace(contract, license=license or contract.license, command=command)
    sync_cfg(model.pretrained_cfg, contract)
    stamp(model, contract, _reference(job, trained))
    if guard := next((module for module in model.modules() if isinstance(module, InputGuard)), None):
        guard.watch(job.preprocessing)
    accuracies = {name: own.accuracy for name, own in scores.items()}
    return TrainingResult(
        model=model,
        val_accuracy=accuracies.get(validation),
        test_accuracy=accuracies.get("test"),
        accuracy_by_split=accuracies,
        images_by_split=job.splits.sizes(),
        labels=job.splits.classes,
        scores=scores,
        balanced=job.balanced,
        _guesses=(outputs[split].targets.numpy(), outputs[split].predicted.numpy()) if split else None,
        _inputs=tuple(path.absolute() for path in inputs),
    )
