"""How odd an image is: its distance from the training images, in the layer where that is most."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from ...errors import ON_COMMAND_LINE, HybridsError
from .density import Density
from .statistics import Statistics

PIXELS = "pixel statistics"
# An N×D summary of each layer, by its name.
Layers = Mapping[str, Tensor]


def how_to_get_a_reference() -> str:
    if ON_COMMAND_LINE.get():
        way = "timm-hybrids convert FOLDER --reference DATA --out DIR"
    else:
        way = "save(model, folder, reference=images)"
    return f"`{way}` makes one from held-out images"


def pixel_layer(statistics: Statistics) -> Tensor:
    """The pixel statistics as one more layer.

    Detail is on a logarithmic scale, far down which a blank image lies.
    """
    detail = torch.where(statistics["contrast"] > 5e-6, (statistics["detail"] + 1e-3).log(), -50)
    return torch.stack(list({**statistics, "detail": detail}.values()), dim=1)


def distances(densities: Mapping[str, Density], layers: Layers) -> Tensor:
    """N×L, in the order of the layers' names."""
    for name, density in densities.items():
        if name not in layers or layers[name].shape[1:] != density.mean.shape:
            raise HybridsError(
                f"The reference does not fit the model at {name}; {how_to_get_a_reference()}."
            )
    columns = [densities[name].distance(layers[name]) for name in sorted(densities)]
    return torch.stack(columns, dim=1)


@dataclass(frozen=True, kw_only=True)
class Novelty:
    """`median` and `spread` put the layers' distances on one scale."""

    densities: Mapping[str, Density]
    median: Tensor
    spread: Tensor

    @classmethod
    def calibrated(cls, densities: Mapping[str, Density], held_out: Tensor) -> Self:
        """From the N×L distances of held-out images.

        Their median becomes 0, and their 90th percentile 1.
        """
        # Rounded, since a quantile may be one image's own distance.
        median, high = held_out.quantile(torch.tensor([0.5, 0.9]), dim=0).round(decimals=2)
        return cls(densities=densities, median=median, spread=(high - median).clamp(min=0.05))

    def model_layers(self) -> list[str]:
        return sorted(self.densities.keys() - {PIXELS})

    def of_distances(self, by_layer: Tensor) -> Tensor:
        return ((by_layer - self.median) / self.spread).amax(1)

    def __call__(self, layers: Layers) -> Tensor:
        return self.of_distances(distances(self.densities, layers))

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {"novelty/median": self.median, "novelty/unit": self.spread}
        for layer, density in self.densities.items():
            for part in fields(Density):
                tensors[f"level/{layer}/{part.name}"] = getattr(density, part.name)
        return tensors

    @classmethod
    def stored_in(cls, reference: Mapping[str, Tensor]) -> Self | None:
        """None for format 1, for too few images, and for a model that judges novelty itself."""
        layers = sorted({key.split("/")[1] for key in reference if key.startswith("level/")})
        if not layers:
            return None
        try:
            densities = {layer: _stored_density(reference, layer) for layer in layers}
            median = reference["novelty/median"]
            return cls(densities=densities, median=median, spread=reference["novelty/unit"])
        except KeyError as error:
            raise HybridsError(
                f"The model's reference lacks {error}; {how_to_get_a_reference()}."
            ) from error


def _stored_density(reference: Mapping[str, Tensor], layer: str) -> Density:
    return Density(
        **{part.name: reference[f"level/{layer}/{part.name}"] for part in fields(Density)}
    )
