"""Several pictures of one part, among good images that name no groups.

A part that was taken again, in other light, lends its own marks to the bank. Scored against those,
it looks more familiar than any new part will, and the threshold comes out too low. Such pictures
are no copies by their pixels, but they depart from the average image in the same fine detail.

Two parts in one pose are the other way round: copies by their thumbnails, but not by that detail.
Held out together, they look odder than a new part will, and the threshold comes out too high.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...features.copies import ROUNDING

# Correlations. Two pictures of one part are typically at 0.65, and two parts at 0.1.
SAME_PART = 0.5
RELATED = 0.35
# A larger family of related images is a kind of product, or a pose, and not one part.
LARGEST_SHARE = 1 / 6
# At least this share of the pairs of copies must be related.
LEAST_RELATED_COPIES = 0.8
_VALUES_AT_ONCE = 2**24


def _bank_correlations(grids: Tensor, images: np.ndarray) -> Tensor:
    """Between images, of what is fine in their features and is not in those of the average."""
    products = torch.zeros(len(images), len(images))
    step = max(1, _VALUES_AT_ONCE // grids[:, 0].numel())
    for part in grids.split(step, dim=1):
        features = part[images].float()
        fine = features - F.avg_pool2d(features, 3, stride=1, padding=1, count_include_pad=False)
        departures = (fine - fine.mean(0)).flatten(1)
        products += departures @ departures.T
    lengths = products.diagonal().sqrt().clamp(min=1e-12)
    return products / lengths / lengths[:, None]


def _correlations(grids: Sequence[Tensor], images: np.ndarray) -> np.ndarray:
    # The banks count by their cells, since on a coarse grid two parts in one pose look the same.
    cells = [grid[0, 0].numel() for grid in grids]
    by_bank = [_bank_correlations(grid, images).numpy() for grid in grids]
    return np.average(by_bank, axis=0, weights=cells)


def confirmed_radius(grids: Sequence[Tensor], sketches: Tensor, radius: float) -> float:
    """A radius of copies, no wider than this one, that the fine detail of these images bears out."""
    distances = torch.cdist(sketches, sketches).fill_diagonal_(torch.inf).numpy()
    if distances.min() > radius:
        return radius
    related = _correlations(grids, np.arange(len(sketches))) > RELATED
    while radius > ROUNDING and distances.min() <= radius:
        if related[distances <= radius].mean() >= LEAST_RELATED_COPIES:
            break
        radius /= math.sqrt(2)
    return max(radius, ROUNDING)


def _families(linked: np.ndarray) -> np.ndarray:
    from scipy.sparse.csgraph import connected_components

    return connected_components(linked, directed=False)[1]


def with_retakes(grids: Sequence[Tensor], images: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The groups of all images of `grids`, with those joined that show one part among `images`."""
    correlations = _correlations(grids, images)
    families = _families(correlations > RELATED)
    is_small = np.bincount(families)[families] <= max(2, LARGEST_SHARE * len(images))
    linked = groups[:, None] == groups
    linked[np.ix_(images, images)] |= (correlations > SAME_PART) & is_small
    return _families(linked)
