"""How odd one image is, and the threshold at which familiar images are flagged at a given rate."""

import math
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
    detail = torch.where(statistics["contrast"] > 0, (statistics["detail"] + 1e-3).log(), -50)
    return torch.stack(list({**statistics, "detail": detail}.values()), dim=1)


def distances(densities: Mapping[str, Density], levels: Levels) -> Tensor:
    """N×L, in the order of the levels' names."""
    return torch.stack([densities[name].distance(levels[name]) for name in sorted(densities)], dim=1)


@dataclass(frozen=True)
class Detector:
    """The part of a reference that judges single images.

    `median` and `unit` put the levels' distances on one scale. `held_out` is the sorted novelty of images that neither
    the model nor the densities learnt from, and `independent` the number of their groups.
    """

    densities: Mapping[str, Density]
    median: Tensor
    unit: Tensor
    held_out: Tensor
    independent: int

    @classmethod
    def calibrated(cls, densities: Mapping[str, Density], held_out: Tensor, independent: int) -> Self:
        """From the N×L distances of held-out images."""
        median, high = held_out.quantile(torch.tensor([0.5, 0.9]), dim=0)
        unit = (high - median).clamp(min=0.05)
        return cls(densities, median, unit, ((held_out - median) / unit).amax(1).sort().values, independent)

    def novelty(self, levels: Levels) -> Tensor:
        """The distance at the oddest level, where 0 is that level's held-out median and 1 its 90th percentile."""
        return ((distances(self.densities, levels) - self.median) / self.unit).amax(1)

    def rate_that_holds(self, rate: float) -> float:
        """A new image is the oddest of n + 1 with a chance of 1 / (n + 1), so no lower rate can be promised."""
        return max(rate, 1 / (self.independent + 1))

    def _rank(self, rate: float) -> int:
        return min(len(self.held_out), math.floor(self.rate_that_holds(rate) * (len(self.held_out) + 1) + 1e-9))

    def unfamiliar(self, novelty: Tensor, rate: float) -> Tensor:
        return novelty > self.held_out[-self._rank(rate)]

    def chance_of(self, flagged: int, images: int, rate: float) -> float:
        """That at least so many of these independent, familiar images are flagged.

        The threshold is itself drawn from a sample, which makes the count beta-binomial.
        """
        from scipy.stats import betabinom

        share, size = self._rank(rate) / (len(self.held_out) + 1), self.independent + 1
        return float(betabinom.pmf(range(flagged, images + 1), images, share * size, (1 - share) * size).sum())

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {f"novelty/{name}": torch.as_tensor(getattr(self, name)) for name in _OWN_FIELDS}
        for level, density in self.densities.items():
            tensors |= {f"level/{level}/{part.name}": getattr(density, part.name) for part in fields(Density)}
        return tensors

    @classmethod
    def stored_in(cls, reference: Levels | None) -> Self | None:
        """None for a reference of format 1, and for one of too few images."""
        levels = {key.split("/")[1] for key in reference or () if key.startswith("level/")}
        if not reference or not levels:
            return None
        try:
            densities = {
                level: Density(*(reference[f"level/{level}/{part.name}"] for part in fields(Density)))
                for level in levels
            }
            median, unit, held_out, independent = (reference[f"novelty/{name}"] for name in _OWN_FIELDS)
        except KeyError as error:
            raise HybridsError(f"The model's reference lacks {error}; {how_to_get_a_reference()}.") from error
        return cls(densities, median, unit, held_out, int(independent))


_OWN_FIELDS = ("median", "unit", "held_out", "independent")
