"""One short vector for each of very many images, whose inner products are about those of all their features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..features.extraction import Features
from .ridge import standardisation

WIDTH = 2048


class Shortener:
    """Standardises each block as in a sample, and sums the columns into WIDTH, with random signs: feature hashing."""

    def __init__(self, sample: Features) -> None:
        self.mean, scale = map(torch.cat, zip(*map(standardisation, sample.values()), strict=True))
        self.scale = scale * (
            2 * torch.randint(2, scale.shape, generator=torch.Generator().manual_seed(0)) - 1
        )

    def __call__(self, features: Features) -> Tensor:
        """Rows of length 1."""
        joined = torch.cat(list(features.values()), 1).sub_(self.mean).mul_(self.scale)
        return F.normalize(
            F.pad(joined, (0, -len(self.mean) % WIDTH)).unflatten(1, (-1, WIDTH)).sum(1), dim=1
        )
