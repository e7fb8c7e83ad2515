"""Training a whole classifier: one that the user named, the foundation model, or on from a head."""

from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..contracts import Contract
from ..features.branches import describe
from ..features.training_data import TrainingData, silent
from ..features.views import Pretrained, SizedBackbone, View
from ..heads.mixing import Mix
from ..heads.solver import Solver
from ..inference.shift.reference import FoldModel
from ..models.branched import IMAGE
from ..models.pooling import SUMMARY
from ..tasks.classes.task import Classes
from ..tasks.trained import HeldOut, History, Outcomes, Trained
from .batches import Labelled
from .loop import train
from .recipe import FEW_IMAGES, Recipe, RecipeOptions, Start, settle_recipe

_TASK = Classes()
# How far images are warped when fine-tuning goes on from a head.
WARP = 0.1


def labelled(data: TrainingData, rows: np.ndarray) -> Labelled:
    weights = None if data.settings.sample_weights is None else data.sample_weights(rows)
    return Labelled(data.images.pixels(rows), data.splits.targets(rows), weights)


def recipe_for(
    data: TrainingData, options: RecipeOptions, start: Start, model: nn.Module, images: int
) -> Recipe:
    side = min(data.preprocessing.size)
    device = data.settings.device
    return settle_recipe(options, start, images=images, side=side, model=model, device=device)


@dataclass(frozen=True, kw_only=True)
class _Tuner:
    """The one way to fine-tune. The other fields are those of `train`."""

    data: TrainingData
    recipe: Recipe
    warp: float = 0.0
    fixed_statistics: bool = False

    def train(self, model: nn.Module, rows: np.ndarray, val: np.ndarray | None = None) -> History:
        settings = self.data.settings
        return train(
            model,
            labelled(self.data, rows),
            None if val is None else labelled(self.data, val),
            self.data.preprocessing,
            self.recipe,
            settings.seed,
            balanced=_TASK.is_balanced(self.data),
            warp=self.warp,
            fixed_statistics=self.fixed_statistics,
            device=settings.device,
            log=silent if val is None else settings.log,
        )

    def validated(self, start: Trained, val: np.ndarray | None) -> Trained:
        """Trains on all that `start` may learn but `val`, and keeps the best epoch there."""
        rows = start.learnt if val is None else start.learnt[~np.isin(start.learnt, val)]
        history = self.train(start.model, rows, val)
        settings = {name.replace("_", " "): value for name, value in asdict(self.recipe).items()}
        settings["epoch kept"] = history.best_epoch
        trained = replace(start, learnt=rows, held_out=None, history=history, settings=settings)
        if val is None:
            return trained
        outcomes = _TASK.outcomes_on(self.data, trained, val)
        return replace(trained, held_out=HeldOut(name="val", rows=val, outcomes=outcomes))

    def with_every_label(self, trained: Trained) -> Trained:
        """One more gentle epoch, which the validation images join. Their score stays as it was."""
        if trained.held_out is None or trained.history.interrupted:
            return trained
        rows = np.union1d(trained.learnt, trained.held_out.rows)
        recipe = replace(self.recipe, epochs=1, lr=self.recipe.lr / 30)
        gentle = _Tuner(data=self.data, recipe=recipe, fixed_statistics=True)
        try:
            trained.history.interrupted = gentle.train(trained.model, rows).interrupted
        except KeyboardInterrupt:
            trained.history.interrupted = True
            trained.model.to("cpu", memory_format=torch.contiguous_format).eval()
        return replace(trained, learnt=rows)

    def cross_validated(self, start: Trained) -> Trained:
        """Trains on from each fold's head to get a score, and then on every label."""
        folds = _TASK.folds(self.data)
        fold_models = []
        for number, head in enumerate(start.fold_heads):
            self.data.settings.log(f"fine-tuning for fold {number + 1} of {len(start.fold_heads)}")
            model = head.model(self.data.preprocessing.input_size)
            if self.train(model, folds.rows[folds.numbers != number]).interrupted:
                raise KeyboardInterrupt
            fold_models.append(FoldModel(model, unseen=folds.held_out(number)))
        tuned = self.validated(start, val=None)
        if tuned.history.interrupted:  # The folds' scores would not be this model's.
            raise KeyboardInterrupt
        if start.held_out is None:
            return tuned
        outcomes = Outcomes.join(
            _TASK.outcomes_on(self.data, replace(tuned, model=fold.model), fold.unseen)
            for fold in fold_models
        )
        held_out = replace(start.held_out, outcomes=outcomes, expected=None)
        return replace(tuned, held_out=held_out, fold_models=fold_models)


@torch.no_grad()
def _fit_classifier(data: TrainingData, model: Any, parent: Contract, rows: np.ndarray) -> None:
    """A random head's first gradients would wreck good features (Kumar et al., 2022)."""
    classifier = model.get_classifier()
    if not isinstance(classifier, nn.Linear) or classifier.bias is None:
        return
    pretrained = Pretrained(model, replace(parent, preprocessing=data.preprocessing))
    view = View(SizedBackbone(pretrained, data.preprocessing.size, whole=True), IMAGE, 0, SUMMARY)
    columns = data.features.read([view], rows, keep=False)
    head = Solver(columns, _TASK.targets(data, rows), Mix({view: 1.0})).head()
    classifier.weight.copy_(head.layer.weight * head.gains[view])
    classifier.bias.copy_(head.layer.bias)


def train_named(
    data: TrainingData, model: nn.Module, parent: Contract | None, options: RecipeOptions
) -> Trained:
    rows = data.splits.rows["train"]
    start: Start = "any model"
    if parent and len(rows) <= FEW_IMAGES:
        start = "few labels"
        if parent.labels != data.splits.classes:
            _fit_classifier(data, model, parent, rows)
    weights = f"the weights of {parent.name}" if parent else "random weights"
    shape = "×".join(map(str, data.preprocessing.input_size))
    data.settings.log(f"training on {shape} images from {weights}")
    untrained = Trained(
        model=model,
        method="fine-tune" if parent else "scratch",
        reason=f"The model that was named was trained from {weights}.",
        learnt=rows,
        parent=parent,
    )
    tuner = _Tuner(data=data, recipe=recipe_for(data, options, start, model, len(rows)))
    return tuner.validated(untrained, data.splits.rows.get("val"))


def tune_on_many(
    data: TrainingData, model: nn.Module, parent: Contract | None, options: RecipeOptions
) -> Trained:
    rows = data.splits.rows["train"]
    val = data.splits.rows.get("val")
    labels = len(rows) + (0 if val is None else len(val))
    untrained = Trained(
        model=model,
        method="fine-tune",
        reason=f"{labels} labels are enough to train the whole model.",
        learnt=rows,
        parent=parent,
    )
    tuner = _Tuner(data=data, recipe=recipe_for(data, options, "many labels", model, len(rows)))
    return tuner.with_every_label(tuner.validated(untrained, val))


def tune_from_head(data: TrainingData, frozen: Trained, options: RecipeOptions) -> Trained:
    """Ctrl-C gives the frozen model, unless an epoch has been scored."""
    recipe = recipe_for(data, options, "head", frozen.model, len(frozen.learnt))
    tuner = _Tuner(data=data, recipe=recipe, warp=WARP, fixed_statistics=True)
    start = replace(
        frozen,
        method="fine-tune",
        reason="Fine-tuning was asked for, and started from a head.",
        frozen_views=(),
    )
    few_images = len(frozen.learnt) <= FEW_IMAGES and "val" not in data.splits.rows
    try:
        if few_images or not frozen.fold_heads:
            return tuner.cross_validated(replace(start, model=deepcopy(frozen.model)))
        # The first fold validates, so training starts from the head that has not seen it.
        head = frozen.fold_heads[0]
        start = replace(
            start,
            model=head.model(data.preprocessing.input_size),
            branches=describe(head.views, data.preprocessing.size),
        )
        return tuner.with_every_label(tuner.validated(start, _TASK.folds(data).held_out(0)))
    except KeyboardInterrupt:
        interrupted = History(interrupted=True)
        return replace(frozen, reason="Fine-tuning was interrupted.", history=interrupted)
