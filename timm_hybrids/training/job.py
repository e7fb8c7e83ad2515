"""What fit, probe, prepare and compare share: the model for a data set, scores, and the contract of the result."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..contracts import Contract, Metric, Preprocessing, derive, parent_terms
from ..data.splits import Splits
from ..errors import DomainShiftWarning
from ..hub.resolve import config_of, contract, is_ours, open_model, require_weights, timm_name
from ..inference.run import require_input
from ..progress import say


@dataclass(frozen=True)
class ModelChoice:
    """A model, and the input that the user wants for it where that is not its own."""

    name: str
    pretrained: bool = False
    args: Mapping[str, Any] = field(default_factory=dict)
    channels: int | None = None
    size: tuple[int, int] | None = None
    background: str = "white"

    def preprocessing(self) -> Preprocessing:
        """The model's own normalisation, on whole images: padded, never cropped."""
        own = contract(self.name).preprocessing.for_input(self.channels, self.size)
        return replace(own, crop_pct=1.0, crop_mode="border", background=self.background, assumed=False)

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
        with warnings.catch_warnings(action="ignore", category=DomainShiftWarning):  # Fine-tuning is the mend.
            model = open_model(self.name, self.pretrained, **head, **self.constructor_args())
        parent = require_weights(model) if self.pretrained else None
        if parent and parent.labels != classes:
            model.reset_classifier(len(classes))
        require_input(self.name, model, self.preprocessing().input_size)
        return model, parent


def announce(splits: Splits) -> None:
    sizes = [f"{count} {name}{' (held out here)' * (name in splits.made)}" for name, count in splits.sizes().items()]
    say(f"{splits.data.title}: {len(splits.classes)} classes; {', '.join(sizes)}")


def trained_contract(
    architecture: str,
    splits: Splits,
    preprocessing: Preprocessing,
    parent: Contract | None,
    scores: Mapping[str, float],
    *,
    license: str | None,
    command: str | None,
    notes: tuple[str, ...],
) -> Contract:
    data, sizes = splits.data, splits.sizes()
    kind = "grey" if preprocessing.channels == 1 else "RGB"
    metrics = [
        Metric(
            "accuracy",
            score,
            f"{data.title}, {name}" + (f" ({sizes[name]} images)" if name in sizes else ""),
            "measured",
        )
        for name, score in scores.items()
    ]
    result = Contract(
        architecture,
        preprocessing,
        len(splits.classes),
        status="trained",
        labels=splits.classes,
        training_data=data.title,
        domain="{} as {}×{} {} images".format(data.title, *preprocessing.size, kind),
        data_terms=data.terms,
        source="trained with timm_hybrids",
        metrics=tuple(metrics),
        notes=notes,
        command=command,
    )
    if parent:
        result = replace(
            result, parent=derive(parent).parent, license=parent.license, notes=notes + parent_terms(parent)
        )
    return replace(result, license=license or result.license)
