"""The model that training starts from, with a head for the user's classes."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ..contracts import Contract, Preprocessing
from ..errors import HybridsError, option, quiet_loading, some
from ..inference.run import require_input
from ..models.folding import is_fused
from ..models.seeding import seeded
from ..weights.provenance import bare
from ..weights.timm_types import TimmModel
from .resolve import contract, is_ours, open_model, pretrained_cfg_of, require_weights, timm_name

_RESERVED_ARGS = ("num_classes", "in_chans", "img_size", "pretrained")


def _on_whole_images(preprocessing: Preprocessing) -> Preprocessing:
    """The same normalisation, on images that are padded and never cropped."""
    return replace(preprocessing, crop_pct=1.0, crop_mode="border", assumed=False)


@dataclass(frozen=True)
class ModelChoice:
    """A model by name, and the input that the user wants for it where that is not its own.

    Unless `pretrained` says otherwise, a model that has weights starts from them.
    """

    name: str
    pretrained: bool | None = None
    args: Mapping[str, object] = field(default_factory=dict)
    channels: int | None = None
    size: tuple[int, int] | None = None
    background: str | None = None

    def __post_init__(self) -> None:
        reserved = [name for name in _RESERVED_ARGS if name in self.args]
        if reserved:
            raise HybridsError(
                f"{some(reserved)} comes from the data or has its own option; "
                f"take it out of {option('model_args')}."
            )

    def starts_from_weights(self) -> bool:
        if self.pretrained is not None:
            return self.pretrained
        return contract(self.name).status != "untrained"

    def preprocessing(self) -> Preprocessing:
        usual = contract(self.name).preprocessing
        return _on_whole_images(usual.for_input(self.channels, self.size))

    def constructor_args(self) -> dict[str, object]:
        cfg = pretrained_cfg_of(timm_name(self.name))
        takes_size = cfg.get("fixed_input_size") or is_ours(cfg["architecture"])
        args = dict(self.args)
        if self.size and takes_size:
            args["img_size"] = self.size
        if self.channels:
            args["in_chans"] = self.channels
        return args

    def build(self, classes: tuple[str, ...], seed: int) -> tuple[TimmModel, Contract | None]:
        """The model with a head for these classes, and the contract of its first weights."""
        args = self.constructor_args()
        parent = None
        # Training is the remedy for what loading would warn of.
        with seeded(seed), quiet_loading():
            if self.starts_from_weights():
                model, parent = self._open_pretrained(args)
                if parent.labels != classes:
                    model.reset_classifier(len(classes))
            else:
                model = open_model(self.name, pretrained=False, num_classes=len(classes), **args)
        require_input(self.name, model, self.preprocessing().input_size)
        return model, parent

    def _open_pretrained(self, args: Mapping[str, object]) -> tuple[TimmModel, Contract]:
        try:
            model = open_model(self.name, pretrained=True, **args)
            return model, require_weights(model)
        except HybridsError as error:
            raise HybridsError(
                f"{error} To train from random weights, pass {option('pretrained', False)}."
            ) from error


@dataclass(frozen=True)
class LiveModel:
    """As `ModelChoice`, for a model that the caller built. Training starts from a copy of it."""

    model: nn.Module
    size: tuple[int, int] | None = None

    def preprocessing(self) -> Preprocessing:
        usual = contract(self.model).preprocessing
        return _on_whole_images(usual.for_input(size=self.size))

    def build(self, classes: tuple[str, ...], seed: int) -> tuple[TimmModel, Contract | None]:
        if is_fused(self.model) or not hasattr(self.model, "reset_classifier"):
            raise HybridsError(
                "An optimized or features_only model cannot be trained; "
                "pass the whole, original model."
            )
        parent = contract(self.model)
        model = deepcopy(bare(self.model)).to("cpu", torch.float32).eval()
        if parent.labels != classes:
            with seeded(seed):
                model.reset_classifier(len(classes))
        require_input(parent.name, model, self.preprocessing().input_size)
        return model, None if parent.status == "untrained" else parent
