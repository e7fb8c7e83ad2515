"""A Gaussian for each class of one level, with a shared covariance of low rank, and Mahalanobis distances to them.

A full covariance of few images would span each image's features. This one keeps at most one direction for every four
images, and none that a single image makes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_DIRECTIONS, MOST_VALUES, IMAGES_A_DIRECTION = 64, 2**18, 4


@dataclass(frozen=True)
class Density:
    """Features are standardised by `mean` and `scale`, then split into k `directions` (D×k) and the rest.

    `centres` holds the classes' means along the directions, and `spread` the standard deviations about them. `rest` is
    the variance in each of the other directions.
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
        along, centres = along / self.spread, self.centres / self.spread
        nearest = ((centres * centres).sum(1) - 2 * along @ centres.T).amin(1) + (
            along * along
        ).sum(1)
        return (1 + nearest.clamp(min=0) + beside / self.rest).log()


def _split(standard: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates along the directions, and the squared length of what is left."""
    along = standard @ directions
    return along, ((standard * standard).sum(1) - (along * along).sum(1)).clamp(min=0)


def _principal(features: Tensor, floor: float | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Mean, scale, principal directions, and for each image and direction whether it makes most of the variance."""
    count, width = features.shape
    mean, scale = features.mean(0), features.std(0)
    scale = scale + (floor or 0.3 * scale.mean() + 1e-6)
    # Of a wide level, half stays outside: its faintest directions hold little but rounding.
    rank = min(
        MOST_DIRECTIONS,
        MOST_VALUES // width,
        count // IMAGES_A_DIRECTION,
        max(width // 2, min(width - 1, 8)),
    )
    rank = max(rank, 1)
    standard = (features - mean) / scale
    # A randomised SVD, as in `torch.svd_lowrank`, which would draw from the caller's generator.
    basis = torch.randn(
        width, min(rank + 8, count, width), generator=torch.Generator().manual_seed(0)
    )
    for matrix in (standard, standard.T, standard):
        basis = torch.linalg.qr(matrix @ basis).Q
    turn, _, rows = torch.linalg.svd(basis.T @ standard, full_matrices=False)
    shares, directions = basis @ turn, rows.T
    return mean, scale, directions[:, :rank], shares[:, :rank].square() > 0.5


def fit_density(features: Tensor, classes: Tensor, floor: float | None = None) -> Density:
    """Fits N×D features. Images of class -1 get no centre of their own, but the mean of all.

    `floor` is added to each feature's standard deviation; by default a share of the mean one.
    """
    mean, scale, directions, own = _principal(features, floor)
    if own.any():  # An outlier would show in the scale as well, so it is left out altogether.
        features, classes = features[~own.any(1)], classes[~own.any(1)]
        mean, scale, directions, own = _principal(features, floor)
        directions = directions * ~own.any(0)
    standard = (features - mean) / scale
    along, beside = _split(standard, directions)
    rest = beside.mean() / max(1, features.shape[1] - directions.shape[1]) + 1e-3
    present, classes = classes.unique(return_inverse=True)
    members = F.one_hot(classes).float()
    centres = members.T @ along / members.sum(0)[:, None] * (present >= 0)[:, None]
    within = (along - centres[classes]).double()
    variances, rotation = torch.linalg.eigh(within.T @ within / max(1, len(within) - len(centres)))
    spread = (variances.float().clamp(min=0) + rest / 2).sqrt()
    return Density(
        mean,
        scale,
        (directions @ rotation.float()).half(),
        centres @ rotation.float(),
        spread,
        rest,
    )
