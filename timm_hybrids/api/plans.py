"""Which way `fit` takes: a head, fine-tuning, a model that was named, or a detector."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from ..contracts import Preprocessing
from ..data.spec import ImageSpec
from ..data.splits import Splits, for_epochs, spare_test
from ..errors import HybridsError, option
from ..features.candidates import candidates, input_size, is_tiny_grey, patch_blocks
from ..features.views import raw_input
from ..hub.backbones import FOUNDATION, open_backbones
from ..hub.choice import LiveModel, ModelChoice
from ..hub.resolve import ModelLike, as_model
from ..training.frozen import learn_head
from ..training.job import Conditions, Job
from ..training.one_class import learn_detector
from ..training.trained import Trained
from ..training.tuning import Stated, train_named, tune_from_head, tune_on_many

# From so many labels, with so many in a typical class, fine-tuning the foundation model beats a head on it.
MANY_LABELS, MANY_IN_A_CLASS = 10_000, 50


@dataclass(frozen=True)
class Request:
    """What the user asked `fit` for."""

    model: ModelLike | None
    pretrained: bool | None
    model_args: Mapping[str, Any]
    method: str
    backbones: Sequence[ModelLike] | None
    max_parameters: int | None
    size: tuple[int, int] | None
    channels: int | None
    recipe: Stated

    def __post_init__(self) -> None:
        default_only = {
            "method": self.method != "auto",
            "backbones": self.backbones,
            "max_parameters": self.max_parameters,
        }
        for name in filter(default_only.get, default_only) if self.model is not None else ():
            advice = (
                f"for a head on that model, use {option('backbones')} in place of {option('model')}"
            )
            raise HybridsError(f"{option(name)} does not go with {option('model')}; {advice}.")
        if isinstance(self.model, nn.Module) and (
            self.model_args or self.channels not in (None, getattr(self.model, "in_chans", None))
        ):
            raise HybridsError(
                "model_args= and in_chans= cannot change a live model; give them to timm.create_model."
            )


@dataclass(frozen=True)
class Plan:
    """`splits` are those to make if the data lacks them."""

    preprocessing: Preprocessing
    splits: Sequence[str]
    learn: Callable[[Job], Trained]


def _named(request: Request, model: ModelLike, spec: ImageSpec) -> ModelChoice | LiveModel:
    if not isinstance(model, str | os.PathLike):
        live = LiveModel(as_model(model), request.size)
        if spec.channels > live.preprocessing().channels:
            raise HybridsError(
                "The images have colour, which this model would not see; build it with in_chans=3, or pass "
                "in_chans=1 here to read them in grey."
            )
        return live
    # A path is a folder even where a model has the same name.
    name = model if isinstance(model, str) else f"local-dir:{os.fspath(model)}"
    choice = partial(ModelChoice, name, request.pretrained, request.model_args, size=request.size)
    keeps_colour = not request.channels and spec.channels > choice().preprocessing().channels
    return choice(channels=spec.channels if keeps_colour else request.channels)


def _has_many_labels(splits: Splits, max_labels: int | None) -> bool:
    counts = splits.targets(splits.rows["train"]).bincount()
    labels = min(int(counts.sum()), max_labels or len(splits.data))
    return labels >= MANY_LABELS and bool(
        labels * counts.median() / counts.sum() >= MANY_IN_A_CLASS
    )


def _on_branches(request: Request, splits: Splits, spec: ImageSpec, conditions: Conditions) -> Plan:
    preprocessing = spec.onto(raw_input(spec.channels, request.size or input_size(spec.size)))
    backbones, limit = (
        open_backbones(request.backbones, spec, request.model_args),
        request.max_parameters,
    )
    shape = backbones.opened, preprocessing.input_size, limit is None
    reason = {
        "auto": "A linear head on frozen features, since fine-tuning would gain little here.",
        "head": "A head was asked for.",
        "fine-tune": "Fine-tuning was asked for, and started from a head.",
        "one-class": "Each patch of an image is compared with patches of the good images.",
    }[request.method]
    reason = f"{reason} {backbones.lacking}".strip()
    if request.method == "one-class":
        detect = partial(
            learn_detector, blocks=patch_blocks(*shape), reason=reason, max_parameters=limit
        )
        # Stretched and not padded, so that a map covers its image exactly.
        return Plan(replace(preprocessing, crop_mode="squash"), (), detect)

    def learn(job: Job) -> Trained:
        frozen, heads = learn_head(job, candidates(*shape), reason, limit, request.recipe["flip"])
        return (
            tune_from_head(job, frozen, heads, request.recipe)
            if request.method == "fine-tune"
            else frozen
        )

    return Plan(preprocessing, spare_test(splits, conditions.max_labels), learn)


def choose_plan(request: Request, splits: Splits, spec: ImageSpec, conditions: Conditions) -> Plan:
    spec = replace(spec, channels=request.channels or spec.channels)
    plain = request.backbones is None and not request.max_parameters and is_tiny_grey(spec)
    if request.model is not None:
        choice, train, wanted = (
            _named(request, request.model, spec),
            train_named,
            for_epochs(splits),
        )
    elif (
        plain
        and request.method in ("auto", "fine-tune")
        and _has_many_labels(splits, conditions.max_labels)
    ):
        choice, train = (
            ModelChoice(FOUNDATION, True, request.model_args, size=request.size),
            tune_on_many,
        )
        wanted = ("val", *spare_test(splits, conditions.max_labels))
    else:
        return _on_branches(request, splits, spec, conditions)
    model, parent = choice.build(splits.classes, conditions.seed)
    return Plan(
        spec.onto(choice.preprocessing()),
        wanted,
        lambda job: train(job, model, parent, request.recipe),
    )
