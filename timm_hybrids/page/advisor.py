"""The page's one use of `suggest`'s parts, on vectors that stay in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from ..data.dataset import require_memory
from ..data.pixels import Header, ImageSource, RawImages
from ..data.spec import ImageSpec
from ..features.images import DecodedImages
from ..features.table import Features
from ..features.training_data import RunSettings, TrainingData
from ..hub.backbones import listed, open_backbones
from ..inference.run import pick_device
from ..tasks.base import LearningOptions
from ..tasks.classes.task import Classes
from ..training.advice import (
    VECTOR_WIDTH,
    Pool,
    ShortVectors,
    doubted_labels,
    head_on_vectors,
    next_to_label,
    quick_views,
)
from .messages import NO_GUESS, Doubt, Guesses, Similar, Situation, Start

# So many images show how each feature is spread. The first guesses wait for them.
SAMPLE = 96
MOST_SIMILAR = 48
VECTORS_AT_ONCE = 2048


@dataclass
class _Counted(ImageSource):
    """Image files that tell how many of them have been read."""

    source: ImageSource
    tell: Callable[[int], None] | None
    count: int = 0

    def blocks(self, rows: np.ndarray) -> Iterator[RawImages]:
        return self._counting(self.source.blocks(rows))

    def pictures_or_blocks(self, rows: np.ndarray) -> Iterator[Image.Image | RawImages]:
        return self._counting(self.source.pictures_or_blocks(rows))

    def headers(self, rows: np.ndarray) -> list[Header | None]:
        return self.source.headers(rows)

    def _counting(self, images: Iterator) -> Iterator:
        for image in images:
            self.count += 1
            if self.tell:
                self.tell(self.count)
            yield image


class Advisor:
    """Advises on the images that are `ready`, while one thread makes more of them so.

    Args:
        start: The data.
        spec: As `suggest` measures it.
        tell_read: Is given the number of images that have been read, as it grows.
    """

    def __init__(self, start: Start, spec: ImageSpec, tell_read: Callable[[int], None]) -> None:
        count = len(start.data)
        require_memory(2 * VECTOR_WIDTH * count, "The features")
        self._task = Classes()
        self._data = start.data
        self._settings = RunSettings(seed=0, device=pick_device(start.options.device))
        self._usable = np.isin(np.arange(count), start.shuffled)

        options = LearningOptions()
        from_hub = self._task.hub_backbones(spec, options)
        self._backbones = open_backbones(listed(start.options.backbones), spec, {}, from_hub).opened
        preprocessing = self._task.preprocessing(spec, options)
        counted = _Counted(start.data.image, tell_read)
        data = replace(start.data, image=counted)
        self._images = DecodedImages(data, np.arange(count), preprocessing)
        counted.tell = None
        self._copies = self._images.copies(self._images.rows)
        self._features = Features(self._images, self._settings.device)

        self._sample = start.shuffled[:SAMPLE]
        self._short_vectors: ShortVectors | None = None
        self._vectors = torch.zeros(count, VECTOR_WIDTH, dtype=torch.float16)
        self.ready = np.zeros(count, bool)

    def compute(self, rows: np.ndarray) -> None:
        """Makes these images ready."""
        if self._short_vectors is None:
            views = quick_views(self._backbones, self._images.preprocessing.input_size)
            self._short_vectors = ShortVectors(self._features, views, self._sample)
        self._vectors[rows] = self._short_vectors.of(rows)
        self.ready[rows] = True

    def labelled(self, situation: Situation) -> np.ndarray:
        return self._usable & np.array([label is not None for label in situation.labels])

    def _training_data(self, situation: Situation, among: np.ndarray) -> TrainingData | None:
        """None until two classes have labels."""
        data = replace(self._data, labels=situation.labels, label_type="text")
        splits = self._task.splits_for_advice(
            data, np.flatnonzero(self.labelled(situation) & among)
        )
        if splits is None:
            return None
        # A table of its own, which finds in the cache whatever has been computed by now.
        features = Features(self._images, self._settings.device)
        return TrainingData(
            splits=splits, settings=self._settings, images=self._images, features=features
        )

    def guesses(self, situation: Situation) -> Guesses:
        ready = self.ready.copy()
        data = self._training_data(situation, among=ready)
        numbers = np.full(len(ready), NO_GUESS)
        if data:
            head = head_on_vectors(self._task, data, self._vectors)
            parts = self._vectors.split(VECTORS_AT_ONCE)
            outputs = torch.cat([head(part.float()) for part in parts])
            numbers[ready] = outputs.argmax(1).numpy()[ready]
        return Guesses(
            version=situation.version,
            classes=data.splits.classes if data else (),
            numbers=numbers,
            is_copy=np.isin(self._copies, self._copies[self.labelled(situation)]),
        )

    def suggestions(self, situation: Situation, count: int) -> list[int]:
        ready = self.ready.copy()
        rows = np.arange(len(ready))
        pool = Pool(
            usable=self._usable & ready & ~np.isin(rows, situation.skipped),
            labelled=self.labelled(situation),
            asked=np.isin(rows, situation.shown),
        )
        if not len(pool.without(pool.labelled, self._copies)):
            return []
        data = self._training_data(situation, among=ready)
        picked = next_to_label(
            self._task, data, self._images, self._vectors, pool, count=count, seed=0
        )
        return picked.tolist()

    def similar(self, row: int) -> Similar:
        """The image itself must be ready."""
        ready = np.flatnonzero(self.ready)
        vector = self._vectors[row].float()
        parts = self._vectors.split(VECTORS_AT_ONCE)
        likeness = torch.cat([part.float() @ vector for part in parts]).numpy()
        others = ready[ready != row]
        nearest = others[np.argsort(-likeness[others], kind="stable")[: MOST_SIMILAR - 1]]
        return Similar(row=row, rows=[row, *nearest.tolist()], searched=len(ready))

    def doubts(self, situation: Situation) -> list[Doubt]:
        data = self._training_data(situation, among=self._usable)
        if data is None:
            return []
        rows, likelier = doubted_labels(self._task, data, self._backbones)
        return [
            Doubt(row=row, label=str(situation.labels[row]), likelier=str(name))
            for row, name in zip(rows.tolist(), likelier, strict=True)
        ]
