"""Turned copies of a few good images, for parts that lie at any angle.

Eight screws show few of the angles at which the next one may lie. But a part that is fitted the
wrong way round is a fault, so a turn is learnt only where the detector would pass it anyway.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from ...features.images import DecodedImages
from ...features.table import Features
from ...features.training_data import TrainingData
from ...features.views import View
from .banks import MOST_BYTES_HELD, read_patches

# The good images and their copies are at most so many. More images show enough angles themselves.
MOST_WITH_COPIES = 48
# In quarters. What cannot lie upside down cannot lie at every right angle, so the half is first.
TURNS = (2, 1, 3)


class _TurnedImages:
    def __init__(self, images: DecodedImages, quarters: int) -> None:
        self.preprocessing = images.preprocessing
        self._images = images
        self._quarters = quarters

    def pixels(self, rows: np.ndarray) -> Tensor:
        return self._images.pixels(rows).rot90(self._quarters, (2, 3))

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """Others than those of the images as they lie, whose features may be in the cache too."""
        return self._images.digests(rows) ^ np.uint8(self._quarters)


def turned_patches(
    data: TrainingData, views: Sequence[View], rows: np.ndarray, upright: Sequence[Tensor]
) -> Iterator[list[Tensor]]:
    """For one turn after another, the patches of these rows. `upright` are those without a turn."""
    height, width = data.preprocessing.size
    turns = TURNS if height == width else TURNS[:1]
    bytes_of_a_turn = sum(grid.nbytes for grid in upright)
    room = min(MOST_WITH_COPIES // len(rows), MOST_BYTES_HELD // bytes_of_a_turn)
    for quarters in turns[: max(0, room - 1)]:
        features = Features(_TurnedImages(data.images, quarters), data.settings.device)
        yield read_patches(features, views, rows)
