"""Where in an image the evidence for a linear head's output lies.

Pooling is a weighted sum of cells, so a weighted sum of pooled features splits exactly into one
term for each cell.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .backbone import FeatureMap
from .pooling import Pool, pool_features

MAP_SIDE = 32
# A cell's evidence is spread with a standard deviation of so many of its own sides, since it sees
# past its edges, and of this share of the image, since single edges are mostly noise.
SPREAD_IN_CELLS = 0.35
LEAST_SPREAD = 0.03
FEWEST_CELLS_WITH_EDGES = 8


def _relative(values: Tensor) -> Tensor:
    """Values of 0 or more, scaled to a mean of 1 over the last two axes."""
    values = values + 1e-12
    return values / values.mean((-2, -1), keepdim=True)


def _departures(grid: Tensor) -> Tensor:
    """Each cell less the median one. Padding marks the edges, so each has a median of its own."""
    departures = grid - grid.flatten(2).median(2).values[..., None, None]
    if min(grid.shape[2:]) >= FEWEST_CELLS_WITH_EDGES:
        for end in (0, -1):
            for edge in (departures[:, :, end], departures[:, :, :, end]):
                edge -= edge.median(2, keepdim=True).values
    return departures


def cell_evidence(level: FeatureMap, pool: Pool, weights: Tensor, centre: Tensor) -> Tensor:
    """N×H×W, whose mean is the sum of `weights * (pooled - centre)`. Both are N×D.

    Each cell gets its own term, counted from the image's median cell, so an empty background gets
    none. What has no place, such as a class token's part or a feature that is absent, is shared
    among the cells by how far they stand out.
    """
    grid = level.grid
    excess = pool_features(grid, level.prefix, pool) - centre
    departures = _departures(grid)
    if pool == "token":
        terms = torch.zeros_like(grid[:, 0])
    elif pool == "max":
        # Which cell is the very highest is partly luck, so those near it share the term.
        shares = _relative(departures.relu().square())
        terms = torch.einsum("nc,nchw->nhw", weights * excess.relu(), shares)
    else:
        # The gradient of a pooled feature is the share that each cell has in it.
        to_cells = torch.func.vjp(lambda cells: pool_features(cells, None, pool), grid)[1]
        terms = (to_cells(weights)[0] * departures).sum(1) * grid.shape[2] * grid.shape[3]
    placeless = (weights * excess).sum(1) - terms.mean((1, 2))
    return terms + placeless[:, None, None] * _relative(departures.square().sum(1))


def _spreading(cells: int, like: Tensor) -> Tensor:
    """MAP_SIDE×cells: from one axis of a map to that of the common grid, keeping the mean."""
    old_centres = (torch.arange(cells) + 0.5) / cells
    new_centres = (torch.arange(MAP_SIDE) + 0.5) / MAP_SIDE
    variance = LEAST_SPREAD**2 + (SPREAD_IN_CELLS / cells) ** 2
    # What would fall off an edge is mirrored back, so that an even map stays even.
    sources = torch.stack([old_centres, -old_centres, 2 - old_centres])
    distances = new_centres[:, None, None] - sources
    shares = (-distances.square() / (2 * variance)).exp().sum(1)
    return (shares / shares.sum(0) * MAP_SIDE / cells).to(like)


def on_one_grid(maps: Sequence[Tensor]) -> Tensor:
    """The sum of N×H×W maps of any sizes, smoothed. Each keeps its mean."""
    total = maps[0].new_zeros(len(maps[0]), MAP_SIDE, MAP_SIDE)
    for one in maps:
        down = _spreading(one.shape[1], one)
        across = _spreading(one.shape[2], one)
        total += down @ one @ across.T
    return total


def outputs_to_explain(output: Tensor, tag_thresholds: Sequence[float]) -> Tensor:
    """N×K zeros and ones: the tags that an image was given, or else its largest output."""
    largest = F.one_hot(output.argmax(1), output.shape[1]).to(output)
    if not tag_thresholds:
        return largest
    given = output.sigmoid() >= output.new_tensor(tag_thresholds)
    return torch.where(given.any(1, keepdim=True), given.to(output), largest)
