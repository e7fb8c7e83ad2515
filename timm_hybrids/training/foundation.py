"""`fit` without a model: a head on the foundation model, fine-tuned only where validation shows a gain."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..contracts import Contract
from ..data.splits import Splits, make_folds
from ..hub.resolve import contract
from ..inference.run import on_device
from ..inference.scores import score
from .assess import OutOfFold, Trained, independent_units
from .batches import Labelled
from .heads import HeadSearch
from .job import Job
from .loop import History, Recipe, train
from .outputs import Outputs, image_weights, run_model
from .whole import Fitted, recipe_note

NAME = "hybrid_vit_micro_24.synthetic"
FOLDS = 5
# From so many labels, with so many in a typical class, fine-tuning is not put to the test against a head.
MANY_LABELS, MANY_IN_A_CLASS, TOO_MANY_FOR_A_HEAD = 10_000, 50, 30_000
# How many images training on many labels may see in all, by precision: under half an hour on two cores.
BUDGET = {"fp32": 770_000, "bf16": 1_320_000}
# With fewer images, or fewer mistakes to correct, validation could not tell a gain from luck.
FEWEST_TUNED, FEWEST_MISTAKES = 100, 4
FEW_STEPS, WARP = 80, 0.1


def starts_with_head(splits: Splits, method: str) -> bool:
    counts = splits.targets(splits.rows["train"]).bincount()
    many = counts.sum() >= TOO_MANY_FOR_A_HEAD or (counts.sum() >= MANY_LABELS and counts.median() >= MANY_IN_A_CLASS)
    return method == "head" or not many


def _part(job: Job, positions: np.ndarray) -> Labelled:
    images, targets = job.parts["train"]
    return images[positions], targets[positions]


def _folds(job: Job, most: int) -> np.ndarray:
    return make_folds(job.parts["train"][1].numpy(), independent_units(job, "train"), most, job.seed)


def _out_of_fold(folds: np.ndarray, parts: Sequence[Outputs]) -> OutOfFold:
    positions = np.concatenate([np.flatnonzero(folds == fold) for fold in range(len(parts))])
    return OutOfFold(folds, positions, Outputs.join(parts))


def _run(job: Job, model: nn.Module, part: Labelled) -> Outputs:
    return run_model(on_device(model, job.device), *part, job.preprocessing)


def _is_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # A private function, and so far the only way to ask.
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def tune_on_many(job: Job, model: nn.Module, parent: Contract | None, stated: Mapping[str, Any]) -> Fitted:
    """Without a validation split, two more models learn from half the images each, and score the other half."""
    images, validation = len(job.parts["train"][0]), job.parts.get("val")
    folds = np.full(images, -1) if validation else _folds(job, 2)
    precision = stated.get("precision", "bf16" if _is_native_bfloat16(job.device) else "fp32")
    epochs = max(2, min(30, BUDGET[precision] // (images if folds.max() < 0 else 2 * images)))
    shift = round(min(job.preprocessing.size) / 24)
    recipe = replace(Recipe(epochs, 128, 0.006, shift, precision=precision, optimizer="muon"), **stated)
    if recipe.optimizer == "adamw" and "lr" not in stated:
        recipe = replace(recipe, lr=0.002)

    def learn(own: nn.Module, part: Labelled) -> History:
        settings: dict[str, Any] = {"balanced": job.balanced, "device": job.device, "log": job.log}
        return train(own, part, validation, job.preprocessing, recipe, job.seed, **settings)

    fold_models = [deepcopy(model) for _ in range(folds.max() + 1)]
    history, parts = learn(model, job.parts["train"]), []
    try:
        for fold, own in enumerate([] if history.interrupted else fold_models):
            job.log(f"cross-validating: fold {fold + 1} of {len(fold_models)}")
            if learn(own, _part(job, np.flatnonzero(folds != fold))).interrupted:
                raise KeyboardInterrupt
            parts.append(_run(job, own, _part(job, np.flatnonzero(folds == fold))))
    except KeyboardInterrupt:
        history.interrupted = True
    reason = f"{images} labels are enough to train the whole model."
    note = f"{reason} {recipe_note(images, recipe, history)}"
    trained = Trained(
        model, parent, note, False, _out_of_fold(folds, parts) if parts else None, fold_models[: len(parts)]
    )
    return Fitted(trained, "fine-tune", reason, history)


def _few_labels_recipe(images: int, stated: Mapping[str, Any]) -> Recipe:
    batch_size = min(images, stated.get("batch_size", 32))
    epochs = max(8, math.ceil(FEW_STEPS / (images // batch_size)))
    return replace(Recipe(epochs, lr=1e-3, shift=0, weight_decay=0.01), **{**stated, "batch_size": batch_size})


def _tune(job: Job, start: nn.Module, part: Labelled, recipe: Recipe) -> tuple[nn.Module, History]:
    model, validation = deepcopy(start), job.parts.get("val")
    history = train(
        model,
        part,
        validation,
        job.preprocessing,
        recipe,
        job.seed,
        balanced=job.balanced,
        warp=WARP,
        fixed_statistics=True,
        device=job.device,
        log=job.log if validation else None,
    )
    return model, history


@dataclass(frozen=True)
class _Contest:
    """The head and its fine-tuned version on the same held-out images."""

    head: Outputs
    tuned: Outputs
    balanced: bool

    @property
    def gain(self) -> float:
        return self.tuned.accuracy(self.balanced) - self.head.accuracy(self.balanced)

    @property
    def won(self) -> bool:
        """Whether the gain is over its own standard error."""
        changed = (self.tuned.predicted == self.tuned.targets) != (self.head.predicted == self.head.targets)
        return self.gain > float(image_weights(self.head.targets, self.balanced)[changed].norm()) + 1e-6

    def describe(self, where: str) -> str:
        measure = "balanced accuracy" if self.balanced else "accuracy"
        tuned, head = self.tuned.accuracy(self.balanced), self.head.accuracy(self.balanced)
        scores = f"{tuned:.1%} {measure} against the head's {head:.1%}"
        verdict = "a clear gain" if self.won else "no clear gain"
        return f"Fine-tuning scored {scores} on {len(self.head.targets)} {where}: {verdict}."


def _why_not_tune(job: Job, outputs: Outputs | None) -> str | None:
    if outputs is None:
        return "No image could be held out to test fine-tuning on."
    if (mistakes := int((outputs.predicted != outputs.targets).sum())) < FEWEST_MISTAKES:
        return f"The head missed {mistakes} of {len(outputs.targets)} held-out images: too few for fine-tuning to help."
    if (images := len(job.parts["train"][0])) < FEWEST_TUNED:
        return f"{images} labels are too few for fine-tuning to show a gain."
    return None


def _tune_on_val(job: Job, head: Trained, outputs: Outputs, recipe: Recipe, forced: bool) -> Fitted:
    model, history = _tune(job, head.model, job.parts["train"], recipe)
    contest = _Contest(outputs, _run(job, model, job.parts["val"]), job.balanced)
    reason = contest.describe("validation images")
    if not (contest.won or forced):
        return Fitted(head, "head", reason, History(interrupted=history.interrupted))
    note = f"{head.note} Then fine-tuned. {recipe_note(len(job.parts['train'][0]), recipe, history)}"
    return Fitted(Trained(model, head.parent, note), "fine-tune", reason, history)


def _tune_in_folds(
    job: Job, head: Trained, starts: Iterable[nn.Module], head_parts: Sequence[Outputs], recipe: Recipe, forced: bool
) -> Fitted:
    """Fold by fold, for as long as fine-tuning keeps up with the head; then, if it won, on every image."""
    folded, models, parts = head.out_of_fold, [], []
    reason = "No image could be held out to test it on."
    for fold, start in enumerate(starts):
        assert folded
        model, history = _tune(job, start, _part(job, np.flatnonzero(folded.folds != fold)), recipe)
        if history.interrupted:
            raise KeyboardInterrupt
        models.append(model)
        parts.append(_run(job, model, _part(job, np.flatnonzero(folded.folds == fold))))
        contest = _Contest(Outputs.join(head_parts[: fold + 1]), Outputs.join(parts), job.balanced)
        job.log(f"fold {fold + 1}/{len(head_parts)}: fine-tuning gains {100 * contest.gain:+.1f} points so far")
        reason = contest.describe(f"images in {fold + 1} of {len(head_parts)} folds")
        # The first two folds may end level; after them it must lead, and at the end clearly.
        going = contest.won if fold + 1 == len(head_parts) else contest.gain > (1e-6 if fold else -1e-6)
        if not (going or forced):
            return Fitted(head, "head", reason)
    model, history = _tune(job, head.model, job.parts["train"], recipe)
    if history.interrupted:  # The folds' scores would not be this model's.
        raise KeyboardInterrupt
    if folded:
        # These scores also chose fine-tuning, so the interval reaches down to the head's.
        floor, _ = score(folded.outputs.targets, folded.outputs.predicted, job.splits.classes).interval
        folded = replace(_out_of_fold(folded.folds, parts), floor=1.0 if forced else floor)
    note = f"{head.note} Then fine-tuned. {recipe_note(len(job.parts['train'][0]), recipe, history)}"
    return Fitted(Trained(model, head.parent, note, False, folded, models), "fine-tune", reason, history)


def head_then_tune(job: Job, backbone: Any, parent: Contract | None, stated: Mapping[str, Any], method: str) -> Fitted:
    """Scores on the validation split or, without one, by cross-validation. Ctrl-C during fine-tuning gives the head."""
    folds, validation = _folds(job, FOLDS), job.parts.get("val")
    search = HeadSearch(backbone, job, folds, contract(NAME).embedding, stated["flip"])
    choices, scored = search.choose(), range(0 if validation else folds.max() + 1)
    starts = [search.fit(choices[fold], np.flatnonzero(folds != fold)) for fold in scored]
    parts = [search.run(choices[fold], starts[fold], np.flatnonzero(folds == fold)) for fold in scored]
    levels = ", ".join(f"{tap.level} ({tap.pool}×{tap.pool})" for tap in choices[None].taps)
    note = (
        f"A ridge head on levels {levels} of {NAME}, with penalty {choices[None].penalty:g}, from {len(folds)} images."
    )
    model = search.fit(choices[None], np.arange(len(folds))).on(backbone, job.preprocessing.size)
    head = Trained(model, parent, note, True, _out_of_fold(folds, parts) if parts else None)
    del search  # Its features are large.

    outputs = _run(job, model, validation) if validation else Outputs.join(parts) if parts else None
    forced, recipe = method == "fine-tune", _few_labels_recipe(len(folds), stated)
    if method == "head":
        fitted = Fitted(head, "head", "A head was asked for.")
    elif not forced and (reason := _why_not_tune(job, outputs)):
        fitted = Fitted(head, "head", reason)
    else:
        try:
            if validation and outputs:
                fitted = _tune_on_val(job, head, outputs, recipe, forced)
            else:
                fitted = _tune_in_folds(
                    job, head, (start.on(backbone, model.size) for start in starts), parts, recipe, forced
                )
        except KeyboardInterrupt:
            fitted = Fitted(head, "head", "Fine-tuning was interrupted.", History(interrupted=True))
    reason = f"Fine-tuning was asked for. {fitted.reason}" if forced else fitted.reason
    return replace(fitted, reason=reason, trained=replace(fitted.trained, note=f"{fitted.trained.note} {reason}"))
