"""Training in epochs: a model that the user named, the foundation model on many labels, or on from a head."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..contracts import Contract
from ..features.branches import describe
from ..inference.features import embeddings
from ..inference.run import on_device
from ..models.macs import count_parameters
from .heads import Head
from .job import Job
from .loop import History, Recipe, train
from .outputs import Outputs, run_model
from .ridge import USUAL_PENALTY, USUAL_SCALE, Ridge, standardisation
from .trained import HeldOut, Trained

# The fields of a `Recipe` that the user set.
Stated = Mapping[str, Any]
# Up to so many images, pretrained weights get the defaults for few labels, and every fold is fine-tuned.
FEW_IMAGES = 1000
# How many images training on many labels may see in all, by precision: under half an hour on two cores.
BUDGET = {"fp32": 720_000, "bf16": 1_250_000}
_FROM_A_HEAD: dict[str, Any] = {"warp": 0.1, "fixed_statistics": True}


def _train(
    job: Job,
    model: nn.Module,
    rows: np.ndarray,
    val: np.ndarray | None,
    recipe: Recipe,
    **more: Any,
) -> History:
    own, validation = job.conditions, None if val is None else job.labelled(val)
    more = {
        "balanced": job.balanced,
        "device": own.device,
        "log": own.log if validation else None,
        **more,
    }
    if own.emphasis is not None:
        more["weights"] = job.labels(rows).emphasis
        more["validation_weights"] = None if val is None else job.labels(val).emphasis
    return train(model, job.labelled(rows), validation, job.preprocessing, recipe, own.seed, **more)


def _run(job: Job, model: nn.Module, rows: np.ndarray) -> Outputs:
    return run_model(
        on_device(model, job.conditions.device), *job.labelled(rows), job.preprocessing
    )


def _settings(recipe: Recipe, history: History) -> dict[str, object]:
    settings = {name.replace("_", " "): value for name, value in vars(recipe).items()}
    return settings | {"epoch kept": history.best_epoch}


def _validated(
    job: Job, start: Trained, val: np.ndarray | None, recipe: Recipe, **more: Any
) -> Trained:
    """Trains on all that `start` may learn but `val`, and keeps the epoch that is best there."""
    rows = start.learnt if val is None else start.learnt[~np.isin(start.learnt, val)]
    history = _train(job, start.model, rows, val, recipe, **more)
    held_out = None if val is None else HeldOut("val", val, _run(job, start.model, val))
    return replace(
        start, learnt=rows, held_out=held_out, history=history, settings=_settings(recipe, history)
    )


def _with_every_label(job: Job, trained: Trained, recipe: Recipe) -> Trained:
    """One more gentle epoch, in which the validation images teach the model too. Their score stays the earlier one."""
    if trained.held_out is None or trained.history.interrupted:
        return trained
    rows = np.union1d(trained.learnt, trained.held_out.rows)
    try:
        last = replace(recipe, epochs=1, lr=recipe.lr / 30)
        trained.history.interrupted = _train(
            job, trained.model, rows, None, last, fixed_statistics=True
        ).interrupted
    except KeyboardInterrupt:
        trained.history.interrupted = True
        trained.model.to("cpu", memory_format=torch.contiguous_format).eval()
    return replace(trained, learnt=rows)


@torch.no_grad()
def _start_from_a_fitted_head(job: Job, model: Any, rows: np.ndarray) -> None:
    """A random head's first gradients would wreck good features (Kumar et al., 2022)."""
    if isinstance(head := model.get_classifier(), nn.Linear) and head.bias is not None:
        features = embeddings(
            on_device(model, job.conditions.device), job.images(rows), job.preprocessing
        )
        mean, scale = standardisation(features)
        weight, bias = Ridge((features - mean) * scale, job.labels(rows), USUAL_PENALTY).solve()
        head.weight.copy_(USUAL_SCALE * weight * scale)
        head.bias.copy_(USUAL_SCALE * (bias - weight @ (mean * scale)))


def train_named(job: Job, model: nn.Module, parent: Contract | None, stated: Stated) -> Trained:
    rows = job.splits.rows["train"]
    recipe = Recipe(**stated).for_job(len(rows), min(job.preprocessing.size), model)
    if parent and len(rows) <= FEW_IMAGES:
        epochs = max(recipe.epochs, math.ceil(200 / (len(rows) // recipe.batch_size)))
        recipe = replace(
            recipe, epochs=stated.get("epochs", epochs), lr=stated.get("lr", recipe.lr / 3)
        )
        if parent.labels != job.splits.classes:
            _start_from_a_fitted_head(job, model, rows)
    start = f"the weights of {parent.name}" if parent else "random weights"
    job.conditions.log(
        "training on {}×{}×{} images from {}".format(*job.preprocessing.input_size, start)
    )
    reason = f"The model that was named was trained from {start}."
    untrained = Trained(model, "fine-tune" if parent else "scratch", reason, rows, parent)
    return _validated(job, untrained, job.splits.rows.get("val"), recipe)


def _is_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # A private function, and so far the only way to ask.
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def tune_on_many(job: Job, model: nn.Module, parent: Contract | None, stated: Stated) -> Trained:
    rows, val = job.splits.rows["train"], job.splits.rows.get("val")
    precision = stated.get(
        "precision", "bf16" if _is_native_bfloat16(job.conditions.device) else "fp32"
    )
    epochs, shift = (
        max(2, min(30, BUDGET[precision] // len(rows))),
        round(min(job.preprocessing.size) / 24),
    )
    lr = 0.002 if stated.get("optimizer") == "adamw" else 0.006
    recipe = replace(
        Recipe(epochs, 128, lr, shift, precision=precision, optimizer="muon"), **stated
    )
    reason = f"{len(rows) + (0 if val is None else len(val))} labels are enough to train the whole model."
    return _with_every_label(
        job, _validated(job, Trained(model, "fine-tune", reason, rows, parent), val, recipe), recipe
    )


def _recipe_from_a_head(images: int, model: nn.Module, stated: Stated) -> Recipe:
    batch_size = min(images, stated.get("batch_size", 32))
    epochs = max(8, math.ceil(80 / (images // batch_size)))
    lr = 1e-3 if count_parameters(model) < 3_000_000 else 3e-4
    return replace(
        Recipe(epochs, lr=lr, shift=0, weight_decay=0.01), **{**stated, "batch_size": batch_size}
    )


def _tune_in_folds(job: Job, start: Trained, heads: Sequence[Head], recipe: Recipe) -> Trained:
    rows, folds = job.folds()
    models = []
    for fold, head in enumerate(heads):
        job.conditions.log(f"fine-tuning for fold {fold + 1} of {len(heads)}")
        models.append((head.model(job.preprocessing.input_size), rows[folds == fold]))
        if _train(
            job, models[-1][0], rows[folds != fold], None, recipe, **_FROM_A_HEAD
        ).interrupted:
            raise KeyboardInterrupt
    tuned = _validated(job, start, None, recipe, **_FROM_A_HEAD)
    if tuned.history.interrupted:  # The folds' scores would not be this model's.
        raise KeyboardInterrupt
    outputs = [_run(job, model, unseen) for model, unseen in models]
    held_out = start.held_out and replace(
        start.held_out, outputs=Outputs.join(outputs), expected=None
    )
    return replace(tuned, held_out=held_out, fold_models=models)


def tune_from_head(job: Job, frozen: Trained, heads: Sequence[Head], stated: Stated) -> Trained:
    """`heads` are the folds'. Ctrl-C gives the frozen model, unless an epoch has been scored."""
    (rows, folds), recipe = (
        job.folds(),
        _recipe_from_a_head(len(frozen.learnt), frozen.model, stated),
    )
    start = replace(frozen, method="fine-tune", model=deepcopy(frozen.model))
    try:
        if not heads or (len(rows) <= FEW_IMAGES and "val" not in job.splits.rows):
            return _tune_in_folds(job, start, heads, recipe)
        start = replace(start, model=heads[0].model(job.preprocessing.input_size))
        start = replace(start, branches=describe(list(heads[0].gains), job.preprocessing.size))
        return _with_every_label(
            job, _validated(job, start, rows[folds == 0], recipe, **_FROM_A_HEAD), recipe
        )
    except KeyboardInterrupt:
        return replace(
            frozen, reason="Fine-tuning was interrupted.", history=History(interrupted=True)
        )
