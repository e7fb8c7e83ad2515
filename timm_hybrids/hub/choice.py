"""The model that training starts from, with a head for the user's classes."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..contracts import Contract, Preprocessing
from ..errors import HybridsError, option, quiet_loading, some
from ..inference.run import require_input
from ..models.folding import is_fused
from ..models.seeding import seeded
from .resolve import contract, is_ours, open_model, pretrained_cfg_of, require_weights, timm_name


def _whole_images(own: Preprocessing) -> Preprocessing:
    """A model's own normalisation, on whole images: padded, never cropped."""
    return replace(own, crop_pct=1.0, crop_mode="border", assumed=False)


@dataclass(frozen=True)
class ModelChoice:
    """A model by name, and the input that the user wants for it where that is not its own.

    Unless `pretrained` says otherwise, a model that has weights starts from them.
    """

    name: str
    pretrained: bool | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    channels: int | None = None
    size: tuple[int, int] | None = None
    background: str | None = None

    def __post_init__(self) -> None:
        if own := {"num_classes", "in_chans", "img_size", "pretrained"} & set(self.args):
            raise HybridsError(
                f"{some(own)} comes from the data or has its own option; take it out of {option('model_args')}."
            )

    def starts_from_weights(self) -> bool:
        return (
            contract(self.name).status != "untrained"
            if self.pretrained is None
            else self.pretrained
        )

    def preprocessing(self) -> Preprocessing:
        return _whole_images(contract(self.name).preprocessing.for_input(self.channels, self.size))

    def constructor_args(self) -> dict[str, Any]:
        cfg = pretrained_cfg_of(timm_name(self.name))
        sized = self.size and (cfg.get("fixed_input_size") or is_ours(cfg["architecture"]))
        return {
            **self.args,
            **({"img_size": self.size} if sized else {}),
            **({"in_chans": self.channels} if self.channels else {}),
        }

    def build(self, classes: tuple[str, ...], seed: int) -> tuple[nn.Module, Contract | None]:
        """The model with a head for these classes, and the contract of the weights that it starts from."""
        args, parent = self.constructor_args(), None
        with (
            seeded(seed),
            quiet_loading(),
        ):  # Training is the remedy for what loading would warn of.
            if self.starts_from_weights():
                try:
                    model = open_model(self.name, **args)
                    parent = require_weights(model)
                except HybridsError as error:
                    remedy = f"To train from random weights, pass {option('pretrained', False)}."
                    raise HybridsError(f"{error} {remedy}") from error
                if parent.labels != classes:
                    model.reset_classifier(len(classes))
            else:
                model = open_model(self.name, False, num_classes=len(classes), **args)
        require_input(self.name, model, self.preprocessing().input_size)
        return model, parent


@dataclass(frozen=True)
class LiveModel:
    """As `ModelChoice`, for a model that the caller built: training starts from a copy of it as it stands."""

    model: Any
    size: tuple[int, int] | None = None

    def preprocessing(self) -> Preprocessing:
        return _whole_images(contract(self.model).preprocessing.for_input(size=self.size))

    def build(self, classes: tuple[str, ...], seed: int) -> tuple[nn.Module, Contract | None]:
        if is_fused(self.model) or not hasattr(self.model, "reset_classifier"):
            raise HybridsError(
                "An optimized or features_only model cannot be trained; pass the whole, original model."
            )
        known, model = contract(self.model), deepcopy(self.model).to("cpu", torch.float32).eval()
        if known.labels != classes:
            with seeded(seed):
                model.reset_classifier(len(classes))
        require_input(known.name, model, self.preprocessing().input_size)
        return model, None if known.status == "untrained" else known
