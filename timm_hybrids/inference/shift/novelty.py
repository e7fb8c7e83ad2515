"""How odd an image is to a classifier: its distance from the training images, at the level where that is largest."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from ...errors import ON_COMMAND_LINE, HybridsError
from .density import Density

PIXELS = "pixel statistics"
Levels = Mapping[str, Tensor]


def how_to_get_a_reference() -> str:
    if ON_COMMAND_LINE.get():
        return "`timm-hybrids convert FOLDER --reference DATA --out DIR` makes one from held-out images"
    return "`save(model, folder, reference=images)` makes one from held-out images"


def pixel_level(statistics: Levels) -> Tensor:
    """The pixel statistics as one more level, with detail on a logarithmic scale, far down which a blank image lies."""
    detail = torch.where(statistics["contrast"] > 5e-6, (statistics["detail"] + 1e-3).log(), -50)
    return torch.stack(list({**statistics, "detail": detail}.values()), dim=1)


def distances(densities: Mapping[str, Density], levels: Levels) -> Tensor:
    """N×L, in the order of the levels' names."""
    for name, density in densities.items():
        if name not in levels or levels[name].shape[1:] != density.mean.shape:
            raise HybridsError(
                f"The reference does not fit the model at {name}; {how_to_get_a_reference()}."
            )
    return torch.stack(
        [densities[name].distance(levels[name]) for name in sorted(densities)], dim=1
    )


@dataclass(frozen=True)
class Novelty:
    """`median` and `unit` put the levels' distances on one scale."""

    densities: Mapping[str, Density]
    median: Tensor
    unit: Tensor

    @classmethod
    def calibrated(cls, densities: Mapping[str, Density], held_out: Tensor) -> Self:
        """From the N×L distances of held-out images, whose median becomes 0 and whose 90th percentile 1."""
        median, high = held_out.quantile(torch.tensor([0.5, 0.9]), dim=0)
        return cls(densities, median, (high - median).clamp(min=0.05))

    def of_distances(self, found: Tensor) -> Tensor:
        return ((found - self.median) / self.unit).amax(1)

    def __call__(self, levels: Levels) -> Tensor:
        return self.of_distances(distances(self.densities, levels))

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {"novelty/median": self.median, "novelty/unit": self.unit}
        for level, density in self.densities.items():
            tensors |= {
                f"level/{level}/{part.name}": getattr(density, part.name)
                for part in fields(Density)
            }
        return tensors

    @classmethod
    def stored_in(cls, reference: Levels) -> Self | None:
        """None for a reference of format 1, for one of too few images, and for a detector's."""
        if not (levels := {key.split("/")[1] for key in reference if key.startswith("level/")}):
            return None
        try:
            parts = {
                level: [reference[f"level/{level}/{part.name}"] for part in fields(Density)]
                for level in levels
            }
            densities = {level: Density(*tensors) for level, tensors in parts.items()}
            return cls(densities, reference["novelty/median"], reference["novelty/unit"])
        except KeyError as error:
            raise HybridsError(
                f"The model's reference lacks {error}; {how_to_get_a_reference()}."
            ) from error
