"""From each bank's distances to one map of an image, and to one number."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Stored detectors rely on this value.
ODDEST_SHARE = 0.01
# One cell is less sure a sign than many, and one bank than all, so each counts for less.
PEAK_WEIGHT = 0.85
SHARPEST_PEAK_WEIGHT = 0.8
# The novelty of an image whose average patch is as far from the usual as that of any good image.
# It is low, so that only a gross change counts.
AVERAGE_WEIGHT = 0.4
# Distances under this are rounding, and must not decide a product.
_DISTANCE_FLOOR = 1e-4


def _on_finest_grid(distances: Sequence[Tensor]) -> list[Tensor]:
    size = tuple(max(grid.shape[axis] for grid in distances) for axis in (2, 3))
    return [
        grid if grid.shape[2:] == size else F.interpolate(grid, size, mode="bilinear")
        for grid in distances
    ]


def _mean(grids: Sequence[Tensor]) -> Tensor:
    return sum(grids[1:], grids[0]) / len(grids)


def peak(grid: Tensor) -> Tensor:
    """N×1×1×1."""
    return grid.amax((2, 3), keepdim=True)


def _oddest_mean(grid: Tensor) -> Tensor:
    """N×1×1×1."""
    cells = grid.flatten(1)
    count = max(1, round(ODDEST_SHARE * cells.shape[1]))
    return cells.topk(count).values.mean(1, keepdim=True).view(-1, 1, 1, 1)


def with_peak(grid: Tensor, height: Tensor) -> Tensor:
    """Each map, scaled so that its highest value is exactly that one."""
    return grid / peak(grid).clamp(min=1e-12) * height


class MeanScoring(nn.Module):
    """That of the detectors in folders of format 3: the mean of the banks, in its oddest cells."""

    def forward(self, distances: Sequence[Tensor], averages: Tensor) -> tuple[Tensor, Tensor]:
        grid = _mean(_on_finest_grid(distances))
        return grid, _oddest_mean(grid).flatten(1)


class JointScoring(nn.Module):
    """An image is as odd as the strongest of four signs, each on the scale of the good images.

    The banks' distances are joined by their geometric mean, so that a cell counts where all find it
    odd. The signs are the mean of the oddest cells, for broad faults; the oddest cell, for small
    ones; the oddest cell of the first bank alone, for specks that the others cannot see; and the
    average patch, for an empty or blinded frame, in which each patch alone may be familiar.

    Each sign has a stored unit: the value of it that gives a novelty of 1.
    """

    broad_unit: Tensor
    peak_unit: Tensor
    speck_unit: Tensor
    average_unit: Tensor
    centre: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name in ("broad_unit", "peak_unit", "speck_unit", "average_unit"):
            self.register_buffer(name, torch.ones(()))
        self.register_buffer("centre", torch.zeros(width))

    def _off_centre(self, averages: Tensor) -> Tensor:
        gaps = averages - self.centre
        return (gaps * gaps).sum(1).sqrt().view(-1, 1, 1, 1)

    def joined(self, distances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The map of all banks, and that of the first, on one grid."""
        grids = [grid.clamp(min=_DISTANCE_FLOOR) for grid in _on_finest_grid(distances)]
        if len(grids) == 1:
            return grids[0], grids[0]
        return _mean([grid.log() for grid in grids]).exp(), grids[0]

    def calibrate(self, distances: Sequence[Tensor], averages: Tensor) -> None:
        """On the distances of good images to the patches of others."""
        joint, sharpest = self.joined(distances)
        self.broad_unit.copy_(_oddest_mean(joint).median())
        self.peak_unit.copy_(peak(joint).median() / PEAK_WEIGHT)
        self.speck_unit.copy_(peak(sharpest).median() / SHARPEST_PEAK_WEIGHT)
        self.centre.copy_(averages.mean(0))
        farthest = self._off_centre(averages).max().clamp(min=_DISTANCE_FLOOR**0.5)
        self.average_unit.copy_(farthest / AVERAGE_WEIGHT)

    def forward(self, distances: Sequence[Tensor], averages: Tensor) -> tuple[Tensor, Tensor]:
        """The N×1×H×W map, and the N×1 novelty, which is its peak. `averages` is N×D."""
        joint, sharpest = self.joined(distances)
        broad = _oddest_mean(joint) / self.broad_unit
        small = peak(joint) / self.peak_unit
        specks = sharpest / self.speck_unit
        gross = self._off_centre(averages) / self.average_unit
        grid = with_peak(joint, broad.maximum(small).maximum(gross)).maximum(specks)
        return grid, peak(grid).flatten(1)
