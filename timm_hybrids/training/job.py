"""What fit, probe, prepare and compare start from: a model for the classes, and the decoded images."""

import math
import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import require_memory
from ..data.preprocess import decode
from ..data.splits import Splits
from ..errors import DomainShiftWarning, HybridsError, option, some
from ..hub.resolve import config_of, contract, is_ours, open_model, require_weights, timm_name
from ..inference.run import require_input
from ..models.folding import is_fused
from .batches import Labelled
from .loop import Log

# Classes count as uneven when the commonest has over this many times the images of the rarest.
UNEVEN = 1.5


def _whole_images(own: Preprocessing, background: str) -> Preprocessing:
    """A model's own normalisation, on whole images: padded, never cropped."""
    return replace(own, crop_pct=1.0, crop_mode="border", background=background, assumed=False)


@dataclass(frozen=True)
class ModelChoice:
    """A model by name, and the input that the user wants for it where that is not its own."""

    name: str
    pretrained: bool = False
    args: Mapping[str, Any] = field(default_factory=dict)
    channels: int | None = None
    size: tuple[int, int] | None = None
    background: str = "white"

    def __post_init__(self) -> None:
        if own := {"num_classes", "in_chans", "img_size", "pretrained"} & set(self.args):
            raise HybridsError(
                f"{some(own)} comes from the data or has its own option; take it out of {option('model_args')}."
            )

    def preprocessing(self) -> Preprocessing:
        return _whole_images(contract(self.name).preprocessing.for_input(self.channels, self.size), self.background)

    def constructor_args(self) -> dict[str, Any]:
        cfg, _ = config_of(timm_name(self.name))
        sized = self.size and (cfg.get("fixed_input_size") or is_ours(cfg["architecture"]))
        return {
            **self.args,
            **({"img_size": self.size} if sized else {}),
            **({"in_chans": self.channels} if self.channels else {}),
        }

    def build(self, classes: tuple[str, ...], seed: int) -> tuple[nn.Module, Contract | None]:
        """The model with a head for these classes, and the contract of the weights that it starts from."""
        torch.manual_seed(seed)
        head = {} if self.pretrained else {"num_classes": len(classes)}
        with warnings.catch_warnings(action="ignore", category=DomainShiftWarning):  # Fine-tuning is the remedy.
            model = open_model(self.name, self.pretrained, **head, **self.constructor_args())
        parent = require_weights(model) if self.pretrained else None
        if parent and parent.labels != classes:
            model.reset_classifier(len(classes))
        require_input(self.name, model, self.preprocessing().input_size)
        return model, parent


@dataclass(frozen=True)
class LiveModel:
    """As `ModelChoice`, for a model that the caller built: training starts from a copy of it as it stands."""

    model: Any
    size: tuple[int, int] | None = None
    background: str = "white"

    def preprocessing(self) -> Preprocessing:
        return _whole_images(contract(self.model).preprocessing.for_input(size=self.size), self.background)

    def build(self, classes: tuple[str, ...], seed: int) -> tuple[nn.Module, Contract | None]:
        if is_fused(self.model) or not hasattr(self.model, "reset_classifier"):
            raise HybridsError("An optimized or features_only model cannot be trained; pass the whole, original model.")
        torch.manual_seed(seed)
        known, model = contract(self.model), deepcopy(self.model).to("cpu", torch.float32).eval()
        if known.labels != classes:
            model.reset_classifier(len(classes))
        require_input(known.name, model, self.preprocessing().input_size)
        return model, None if known.status == "untrained" else known


@dataclass(frozen=True)
class Job:
    """`parts` holds each split's images and class numbers. `balanced` says that every class weighs the same."""

    splits: Splits
    preprocessing: Preprocessing
    parts: dict[str, Labelled]
    balanced: bool
    seed: int
    device: torch.device
    log: Log

    @classmethod
    def decode(
        cls, splits: Splits, preprocessing: Preprocessing, balance: bool, seed: int, device: torch.device, log: Log
    ) -> Self:
        """The test images too, so that a damaged one stops the run before training."""
        require_memory(sum(splits.sizes().values()) * math.prod(preprocessing.input_size), "The decoded images")
        parts = {
            name: (decode(splits.data, rows, preprocessing), splits.targets(rows)) for name, rows in splits.rows.items()
        }
        counts = parts["train"][1].bincount()
        return cls(
            splits, preprocessing, parts, balance and bool(counts.max() > UNEVEN * counts.min()), seed, device, log
        )
