"""A Gaussian for each class in one layer, and Mahalanobis distances to them.

They share a covariance of low rank. A full covariance of few images would span each image's
features. This one keeps at most one direction for every four images, and none that a single
image makes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_DIRECTIONS = 64
MOST_VALUES = 2**18
IMAGES_A_DIRECTION = 4


@dataclass(frozen=True, kw_only=True)
class Density:
    """Standardised features are split into k directions and the rest.

    Args:
        mean: What standardises the features, with `scale`.
        scale: Their standard deviations, raised a little.
        directions: D×k.
        centres: The classes' means along the directions.
        spread: The standard deviations about those.
        rest: The variance in each of the other directions.
    """

    mean: Tensor
    scale: Tensor
    directions: Tensor
    centres: Tensor
    spread: Tensor
    rest: Tensor

    def distance(self, features: Tensor) -> Tensor:
        """The logarithm of the squared distance to the nearest class."""
        along, beside = _split((features - self.mean) / self.scale, self.directions.float())
        along = along / self.spread
        centres = self.centres / self.spread
        nearest = ((centres * centres).sum(1) - 2 * along @ centres.T).amin(1)
        nearest = nearest + (along * along).sum(1)
        return (1 + nearest.clamp(min=0) + beside / self.rest).log()


def _split(standard: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates along the directions, and the squared length of what is left."""
    along = standard @ directions
    beside = (standard * standard).sum(1) - (along * along).sum(1)
    return along, beside.clamp(min=0)


class _Components(NamedTuple):
    """`dominates` says, for each image and direction, whether it makes most of the variance."""

    mean: Tensor
    scale: Tensor
    directions: Tensor
    dominates: Tensor


def _principal_components(features: Tensor, floor: float | None) -> _Components:
    count, width = features.shape
    mean = features.mean(0)
    deviations = features.std(0)
    scale = deviations + (floor or 0.3 * deviations.mean() + 1e-6)
    # Of a wide layer, half stays outside: its faintest directions hold little but rounding.
    useful = max(width // 2, min(width - 1, 8))
    rank = max(1, min(MOST_DIRECTIONS, MOST_VALUES // width, count // IMAGES_A_DIRECTION, useful))
    standard = (features - mean) / scale
    # A randomised SVD, as in `torch.svd_lowrank`, which would draw from the caller's generator.
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(width, min(rank + 8, count, width), generator=generator)
    for matrix in (standard, standard.T, standard):
        basis = torch.linalg.qr(matrix @ basis).Q
    left, _, right = torch.linalg.svd(basis.T @ standard, full_matrices=False)
    shares = (basis @ left)[:, :rank].square()
    return _Components(mean, scale, directions=right.T[:, :rank], dominates=shares > 0.5)


def fit_density(features: Tensor, classes: Tensor, floor: float | None = None) -> Density:
    """Fits N×D features. Images of class -1 get no centre of their own, but the mean of all.

    `floor` is added to each feature's standard deviation; by default a share of the mean one.
    """
    mean, scale, directions, dominates = _principal_components(features, floor)
    if dominates.any():  # An outlier would show in the scale as well, so it is left out altogether.
        usual = ~dominates.any(1)
        features = features[usual]
        classes = classes[usual]
        mean, scale, directions, dominates = _principal_components(features, floor)
        directions = directions * ~dominates.any(0)
    along, beside = _split((features - mean) / scale, directions)
    rest = beside.mean() / max(1, features.shape[1] - directions.shape[1]) + 1e-3
    present, classes = classes.unique(return_inverse=True)
    members = F.one_hot(classes).float()
    centres = members.T @ along / members.sum(0)[:, None] * (present >= 0)[:, None]
    within = (along - centres[classes]).double()
    covariance = within.T @ within / max(1, len(within) - len(centres))
    variances, rotation = torch.linalg.eigh(covariance)
    return Density(
        mean=mean,
        scale=scale,
        directions=(directions @ rotation.float()).half(),
        centres=centres @ rotation.float(),
        spread=(variances.float().clamp(min=0) + rest / 2).sqrt(),
        rest=rest,
    )
