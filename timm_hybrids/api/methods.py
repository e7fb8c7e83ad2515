"""Which way `fit` takes: the task's own on frozen backbones, or training a whole classifier."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from ..contracts import Preprocessing
from ..data.spec import ImageSpec
from ..data.splits import Splits, for_epochs, spare_test
from ..errors import HybridsError, option
from ..features.candidates import is_tiny_grey
from ..features.training_data import RunSettings, TrainingData
from ..hub.backbones import FOUNDATION, PHOTO_BACKBONE, open_backbones
from ..hub.choice import LiveModel, ModelChoice
from ..hub.resolve import ModelLike, as_model
from ..tasks.base import LearningOptions, Task
from ..tasks.trained import Trained
from ..training.recipe import RecipeOptions
from ..training.tuning import train_named, tune_from_head, tune_on_many

# From so many labels, with so many in a typical class, fine-tuning the foundation model beats a
# head on it.
MANY_LABELS = 10_000
MANY_IN_A_CLASS = 50


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked `fit` for."""

    model: ModelLike | None
    pretrained: bool | None
    model_args: Mapping[str, object]
    method: str
    backbones: Sequence[ModelLike] | None
    channels: int | None
    learning: LearningOptions
    recipe: RecipeOptions

    def __post_init__(self) -> None:
        if self.model is not None:
            self._check_with_model()
        elif self.pretrained is not None and not self.pretrained:
            raise HybridsError(
                f"{option('pretrained', False)} trains a named model from random weights; "
                f"give {option('model')} too."
            )

    def _check_with_model(self) -> None:
        given = {
            "method": self.method != "auto",
            "backbones": self.backbones is not None,
            "max_parameters": self.learning.max_parameters is not None,
        }
        for name in filter(given.get, given):
            raise HybridsError(
                f"{option(name)} does not go with {option('model')}; for a head on that model, "
                f"use {option('backbones')} in place of {option('model')}."
            )
        if not isinstance(self.model, nn.Module):
            return
        if self.model_args or self.channels not in (None, getattr(self.model, "in_chans", None)):
            raise HybridsError(
                "model_args= and in_chans= cannot change a live model; "
                "give them to timm.create_model."
            )
        if self.pretrained is not None and not self.pretrained:
            raise HybridsError(
                "pretrained=False cannot change a live model, which is trained as it stands; "
                "give it to timm.create_model."
            )


@dataclass(frozen=True, kw_only=True)
class Method:
    """`splits_to_make` are made only if the data lacks them."""

    preprocessing: Preprocessing
    splits_to_make: Sequence[str]
    learn: Callable[[TrainingData], Trained]


def _chosen_model(request: Request, model: ModelLike, spec: ImageSpec) -> ModelChoice | LiveModel:
    size = request.learning.size
    if not isinstance(model, str | os.PathLike):
        live = LiveModel(model=as_model(model), size=size)
        if spec.channels > live.preprocessing().channels:
            raise HybridsError(
                "The images have colour, which this model would not see; build it with "
                "in_chans=3, or pass in_chans=1 here to read them in grey."
            )
        return live
    choice = ModelChoice(
        # A path is a folder even where a model has the same name.
        name=model if isinstance(model, str) else f"local-dir:{os.fspath(model)}",
        pretrained=request.pretrained,
        args=request.model_args,
        channels=request.channels,
        size=size,
    )
    if spec.channels > choice.preprocessing().channels:
        return replace(choice, channels=spec.channels)
    return choice


def _named_model(request: Request, splits: Splits, spec: ImageSpec, seed: int) -> Method:
    assert request.model is not None
    choice = _chosen_model(request, request.model, spec)
    model, parent = choice.build(splits.classes, seed)
    return Method(
        preprocessing=spec.onto(choice.preprocessing()),
        splits_to_make=for_epochs(splits),
        learn=lambda data: train_named(data, model, parent, request.recipe),
    )


def _has_many_labels(splits: Splits, max_labels: int | None) -> bool:
    counts = splits.targets(splits.rows["train"]).bincount()
    labels = min(int(counts.sum()), max_labels or len(splits.data))
    in_a_typical_class = labels * float(counts.median() / counts.sum())
    return labels >= MANY_LABELS and in_a_typical_class >= MANY_IN_A_CLASS


def _whole_foundation(
    request: Request, splits: Splits, spec: ImageSpec, settings: RunSettings
) -> Method:
    choice = ModelChoice(
        name=FOUNDATION, pretrained=True, args=request.model_args, size=request.learning.size
    )
    model, parent = choice.build(splits.classes, settings.seed)
    return Method(
        preprocessing=spec.onto(choice.preprocessing()),
        splits_to_make=("val", *spare_test(splits, settings.max_labels)),
        learn=lambda data: tune_on_many(data, model, parent, request.recipe),
    )


def _require_no_recipe(request: Request, task: Task) -> None:
    """Without epochs, only mirroring has a use."""
    for name in request.recipe.given():
        if name == "flip":
            continue
        task.require_used({name: "fine-tune" not in task.options})
        raise HybridsError(
            f"{option(name)} is for training in epochs, but a head is solved in one step; "
            f"leave it out, or give {option('method', 'fine-tune')} or {option('model')}."
        )


def _on_frozen_backbones(
    request: Request, task: Task, splits: Splits, spec: ImageSpec, settings: RunSettings
) -> Method:
    fine_tunes = request.method == "fine-tune"
    if not fine_tunes:
        _require_no_recipe(request, task)
    preprocessing = task.preprocessing(spec, request.learning)
    # Fine-tuning the larger rivals in every fold would take hours on a CPU.
    from_hub = (PHOTO_BACKBONE,) if fine_tunes else task.hub_backbones(spec, request.learning)
    backbones = open_backbones(request.backbones, spec, request.model_args, from_hub)

    def learn(data: TrainingData) -> Trained:
        trained = task.learn(data, backbones.opened, request.learning)
        if fine_tunes:
            trained = tune_from_head(data, trained, request.recipe)
        return replace(trained, reason=f"{trained.reason} {backbones.lacking}".strip())

    return Method(
        preprocessing=preprocessing,
        splits_to_make=task.splits_to_make(splits, settings.max_labels),
        learn=learn,
    )


def choose_method(
    request: Request, task: Task, splits: Splits, spec: ImageSpec, settings: RunSettings
) -> Method:
    spec = replace(spec, channels=request.channels or spec.channels)
    if request.model is not None:
        return _named_model(request, splits, spec, settings.seed)
    may_tune_foundation = (
        "fine-tune" in task.options
        and request.method != "head"
        and request.backbones is None
        and request.learning.max_parameters is None
        and is_tiny_grey(spec)
    )
    if may_tune_foundation and _has_many_labels(splits, settings.max_labels):
        return _whole_foundation(request, splits, spec, settings)
    return _on_frozen_backbones(request, task, splits, spec, settings)
