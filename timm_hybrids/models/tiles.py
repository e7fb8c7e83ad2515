"""Large images in overlapping tiles, whose grids of features are joined again."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbone import Backbone, FeatureMap, Resize

# Neighbouring tiles share at least so many cells, so that each cell is seen with its surroundings.
OVERLAP = 4


class Span(NamedTuple):
    """Along one side, in cells: where a tile starts, and which of its own cells are used."""

    start: int
    used: slice


def _tile_count(cells: int, tile: int) -> int:
    if cells <= tile:
        return 1
    return math.ceil((cells - OVERLAP) / max(1, tile - OVERLAP))


def tile_side(cells: int, longest: int) -> int:
    """The shortest side with which the fewest tiles, of at most `longest`, cover so many cells."""
    count = _tile_count(cells, longest)
    return math.ceil((cells + (count - 1) * OVERLAP) / count)


def _spans(cells: int, tile: int) -> list[Span]:
    count = _tile_count(cells, tile)
    starts = [index * (cells - tile) // max(1, count - 1) for index in range(count)]
    seams = [(first + tile + second) // 2 for first, second in pairwise(starts)]
    bounds = pairwise([0, *seams, cells])
    return [
        Span(start, slice(first - start, end - start))
        for start, (first, end) in zip(starts, bounds, strict=True)
    ]


class Tiling:
    """For images of one size. `size` and `tile` are in pixels, and are multiples of `cell`."""

    def __init__(self, size: Sequence[int], tile: Sequence[int], cell: int) -> None:
        self.tile = tuple(tile)
        self.cell = cell
        self.rows = _spans(size[0] // cell, tile[0] // cell)
        self.columns = _spans(size[1] // cell, tile[1] // cell)

    def cut(self, images: Tensor) -> list[Tensor]:
        """The tiles, row by row."""
        height, width = self.tile
        tops = [span.start * self.cell for span in self.rows]
        lefts = [span.start * self.cell for span in self.columns]
        return [
            images[:, :, top : top + height, left : left + width] for top in tops for left in lefts
        ]

    def join(self, grids: Sequence[Tensor]) -> Tensor:
        """One N×D×H×W grid of cells from that of each tile."""
        if len(grids) == 1:
            return grids[0]
        remaining = iter(grids)
        strips = []
        for row in self.rows:
            parts = [next(remaining)[:, :, row.used, column.used] for column in self.columns]
            strips.append(torch.cat(parts, dim=3))
        return torch.cat(strips, dim=2)


class TiledBackbone(Backbone):
    """A backbone that sees an image of any size in tiles, and gives every level on one grid.

    Args:
        img_size: The size of the images, in 0..1, that it is given.
        size: What they are resized to.
        tile: The size of one pass.
        cell: The side of the grid's cells, in pixels. Finer levels are averaged to it.
        **settings: The other arguments of a `Backbone`.
    """

    def __init__(
        self,
        img_size: Sequence[int],
        size: Sequence[int],
        tile: Sequence[int],
        cell: int,
        **settings: Any,
    ) -> None:
        super().__init__(tile, size=tile, **settings)
        self.tiling = Tiling(size, tile, cell)
        self.cells = (tile[0] // cell, tile[1] // cell)
        self.to_size = nn.Identity() if tuple(size) == tuple(img_size) else Resize(img_size, size)

    def _on_cells(self, grid: Tensor) -> Tensor:
        if grid.shape[2:] == self.cells:
            return grid
        factor = grid.shape[2] // self.cells[0]
        if grid.shape[2:] == (factor * self.cells[0], factor * self.cells[1]):
            return F.avg_pool2d(grid, factor)
        return F.interpolate(grid, self.cells, mode="bilinear")

    def _one_pass(self, tiles: Tensor, levels: list[int]) -> list[Tensor]:
        return [self._on_cells(level.grid) for level in super().maps(tiles, levels)]

    def maps(self, x: Tensor, levels: list[int]) -> list[FeatureMap]:
        tiles = self.tiling.cut(self.to_size(x))
        if torch.compiler.is_compiling() and len(tiles) > 1:
            # As one batch, so that a graph holds the backbone once.
            stacked = self._one_pass(torch.stack(tiles, dim=1).flatten(0, 1), levels)
            by_level = [grids.unflatten(0, (-1, len(tiles))).unbind(1) for grids in stacked]
        else:
            by_level = list(zip(*(self._one_pass(tile, levels) for tile in tiles), strict=True))
        return [FeatureMap(self.tiling.join(grids), None) for grids in by_level]


def backbone_of(img_size: Sequence[int], **settings: Any) -> Backbone:
    """The backbone of these settings, which is tiled if they name a tile."""
    kind = TiledBackbone if "tile" in settings else Backbone
    return kind(img_size, **settings)
