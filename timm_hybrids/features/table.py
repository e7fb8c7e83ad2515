"""The table of features: a column for each view, and a row for each image.

Only its filling runs a frozen backbone. Heads, folds, references and suggestions read it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..contracts import Preprocessing
from ..data.dataset import require_memory
from ..output.progress import progress
from .cache import FeatureCache
from .extraction import Extractor
from .views import View, by_branch

# Some columns of the table, for some images.
FeatureColumns = dict[View, Tensor]
# So many pixels go through the backbones together, and into one file of the cache.
PIXELS_AT_ONCE = 3_300_000
MOST_IMAGES_AT_ONCE = 512


class TableImages(Protocol):
    """What the table needs of `DecodedImages`."""

    preprocessing: Preprocessing

    def pixels(self, rows: np.ndarray) -> Tensor: ...

    def digests(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class _Kept:
    """Columns in memory. `order` sorts their `rows`."""

    rows: np.ndarray
    order: np.ndarray
    columns: FeatureColumns

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions of those rows that are here, and their positions in the columns."""
        nearest = np.searchsorted(self.rows, rows, sorter=self.order)
        here = self.order[nearest.clip(max=len(self.rows) - 1)]
        present = np.flatnonzero(self.rows[here] == rows)
        return present, here[present]


class _Filling:
    """The views of one branch for a few images, while they are gathered from several places."""

    def __init__(self, views: Sequence[View], count: int) -> None:
        self.views = views
        self.lacking = np.ones(count, bool)
        self.columns: FeatureColumns = {}

    def put(self, positions: np.ndarray, features: FeatureColumns) -> None:
        for view, values in features.items():
            if len(positions) == len(self.lacking) and (np.diff(positions) > 0).all():
                self.columns[view] = values
                continue
            if view not in self.columns:
                self.columns[view] = values.new_empty(len(self.lacking), *values.shape[1:])
            self.columns[view][positions] = values
        self.lacking[positions] = False


class Features:
    """Gives any views of any rows: from memory, from the cache, or by running the backbones."""

    def __init__(self, images: TableImages, device: torch.device) -> None:
        self.images = images
        self._device = device
        self._cache = FeatureCache(images.preprocessing, device)
        self._kept: list[_Kept] = []

    def read(self, views: Sequence[View], rows: np.ndarray, keep: bool = True) -> FeatureColumns:
        """With `keep`, the columns stay in memory for later calls, and must not be changed."""
        columns: FeatureColumns = {}
        for place, part in self.stream(views, rows):
            if not columns:
                size = len(rows) * sum(values[0].nbytes for values in part.values())
                require_memory(size, "The features")
                for view, values in part.items():
                    columns[view] = values.new_empty(len(rows), *values.shape[1:])
            for view, values in part.items():
                columns[view][place] = values
        if keep and columns:
            self._kept.append(_Kept(rows, np.argsort(rows, kind="stable"), columns))
        return dict(columns)

    def stream(
        self, views: Sequence[View], rows: np.ndarray
    ) -> Iterator[tuple[slice, FeatureColumns]]:
        """The same, a few rows at a time, each with its place among `rows`. Nothing stays."""
        pixels = math.prod(self.images.preprocessing.size)
        step = max(1, min(MOST_IMAGES_AT_ONCE, PIXELS_AT_ONCE // pixels))
        extractors: dict[View, Extractor] = {}
        with progress("extracting features", len(rows)) as advance:
            for start in range(0, len(rows), step):
                place = slice(start, start + step)
                fillings = [self._look_up(one, rows[place]) for one in by_branch(views).values()]
                self._compute(fillings, rows[place], extractors)
                columns = {view: one.columns[view] for one in fillings for view in one.views}
                advance(len(rows[place]))
                yield place, {view: columns[view] for view in views}

    def _look_up(self, views: Sequence[View], rows: np.ndarray) -> _Filling:
        filling = _Filling(views, len(rows))
        for kept in self._kept:
            if all(view in kept.columns for view in views):
                lacking = np.flatnonzero(filling.lacking)
                present, there = kept.find(rows[lacking])
                filling.put(lacking[present], {view: kept.columns[view][there] for view in views})
        lacking = np.flatnonzero(filling.lacking)
        if len(lacking):
            for present, features in self._cache.load(views, self.images.digests(rows[lacking])):
                filling.put(lacking[present], features)
        return filling

    def _compute(
        self, fillings: Sequence[_Filling], rows: np.ndarray, extractors: dict[View, Extractor]
    ) -> None:
        """`extractors` has one for each branch that has run so far, under its first view."""
        wanted = np.logical_or.reduce([filling.lacking for filling in fillings])
        if not wanted.any():
            return
        pixels = self.images.pixels(rows[wanted])
        for filling in fillings:
            lacking = np.flatnonzero(filling.lacking)
            if not len(lacking):
                continue
            first = filling.views[0]
            if first not in extractors:
                extractors[first] = Extractor(filling.views, pixels.shape[1:], self._device)
            features = extractors[first](pixels[filling.lacking[wanted]])
            self._cache.store(self.images.digests(rows[lacking]), features)
            filling.put(lacking, features)
        self._cache.trim()
