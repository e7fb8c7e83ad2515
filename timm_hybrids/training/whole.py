"""Training all of a model that the user chose, from random weights or from its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..contracts import Contract
from ..inference.features import embeddings
from ..inference.run import on_device
from . import ridge
from .assess import Trained
from .job import Job
from .loop import History, Recipe, train

# Up to this many training images, pretrained weights get the defaults for few labels.
FEW_IMAGES, FEWEST_STEPS = 1000, 200


@dataclass(frozen=True)
class Fitted:
    trained: Trained
    method: str
    reason: str
    history: History = field(default_factory=History)


def recipe_note(images: int, recipe: Recipe, history: History) -> str:
    stopped = f", interrupted after {len(history.epochs)}" if history.interrupted else ""
    validated = history.epochs[0]["val_accuracy"] is not None
    chosen = f"; epoch {history.best_epoch} was chosen on validation" if validated else ""
    return (
        f"Trained on {images} images for {recipe.epochs} epochs{stopped}{chosen}. Optimiser {recipe.optimizer}, "
        f"learning rate {recipe.lr:g}, batch {recipe.batch_size}, shifts of up to {recipe.shift} px, "
        f"{'with' if recipe.flip else 'no'} flips."
    )


@torch.no_grad()
def _start_from_a_fitted_head(job: Job, model: Any) -> None:
    """A random head's first gradients would wreck good features (Kumar et al., 2022)."""
    head, (images, targets) = model.get_classifier(), job.parts["train"]
    if isinstance(head, nn.Linear) and head.bias is not None:
        features = embeddings(on_device(model, job.device), images, job.preprocessing)
        weight, bias = ridge.solve(features, targets, ridge.USUAL_PENALTY, job.balanced)
        head.weight.copy_(weight * ridge.USUAL_SCALE)
        head.bias.copy_(bias * ridge.USUAL_SCALE)


def train_model(job: Job, model: nn.Module, parent: Contract | None, stated: Mapping[str, Any]) -> Fitted:
    """`stated` holds the fields of the recipe that the user set."""
    images = len(job.parts["train"][0])
    recipe, few = (
        Recipe(**stated).for_job(images, min(job.preprocessing.size), model),
        bool(parent) and images <= FEW_IMAGES,
    )
    if parent and few:
        epochs = max(recipe.epochs, math.ceil(FEWEST_STEPS / (images // recipe.batch_size)))
        recipe = replace(recipe, epochs=stated.get("epochs", epochs), lr=stated.get("lr", recipe.lr / 3))
        if parent.labels != job.splits.classes:
            _start_from_a_fitted_head(job, model)
    start = f"the weights of {parent.name}" if parent else "random weights"
    job.log("training on {}×{}×{} images from {}".format(*job.preprocessing.input_size, start))
    history = train(
        model,
        job.parts["train"],
        job.parts.get("val"),
        job.preprocessing,
        recipe,
        job.seed,
        balanced=job.balanced,
        device=job.device,
        log=job.log,
    )
    trained = Trained(model, parent, recipe_note(images, recipe, history))
    return Fitted(
        trained, "fine-tune" if parent else "scratch", f"The model that was named was trained from {start}.", history
    )
