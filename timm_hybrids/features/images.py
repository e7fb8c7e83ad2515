"""The images of one run, as the model gets them: what each is, and which are copies."""

import hashlib
import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from ..data.feed import batches
from ..data.preprocess import decode
from .copies import SKETCH_WIDTH, can_be_copies, copy_numbers, copy_radius_of, sketch, with_groups

# Decoded images that take more are not kept, but read again when they are needed.
MOST_BYTES_KEPT = 2**29
DIGEST_BYTES = 16


def _digest(content: bytes | memoryview) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(content).digest()[:DIGEST_BYTES], np.uint8)


class DecodedImages:
    """Reads each image once at the start, so that a damaged one stops the run early.

    Every method takes rows of the data.

    Args:
        data: The images.
        rows: Those that the run uses.
        preprocessing: How they are decoded.
        typical: The rows that show how alike two images may be by chance; by default all.
            For learning these are the training rows, or a test label could change what is learnt.
    """

    def __init__(
        self,
        data: Dataset,
        rows: np.ndarray,
        preprocessing: Preprocessing,
        typical: np.ndarray | None = None,
    ) -> None:
        self.data = data
        self.rows = np.sort(rows)
        self.preprocessing = preprocessing
        self._typical = self.rows if typical is None else typical
        self._digests = np.empty((len(rows), DIGEST_BYTES), np.uint8)
        self._sketches = torch.empty(len(rows), SKETCH_WIDTH)
        self._pixels: Tensor | None = None
        with batches("reading images", data, self.rows, preprocessing) as decoded:
            for place, pixels in decoded:
                self._digests[place] = [_digest(one.data) for one in pixels.contiguous().numpy()]
                self._sketches[place] = sketch(pixels)
                self._keep(place, pixels)

    def _keep(self, place: slice, pixels: Tensor) -> None:
        shape = (len(self.rows), *pixels.shape[1:])
        if math.prod(shape) * pixels.element_size() > MOST_BYTES_KEPT:
            return
        if self._pixels is None:
            self._pixels = pixels.new_empty(shape)
        self._pixels[place] = pixels

    def _positions(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.rows, rows % len(self.data))

    def mirrored(self, rows: np.ndarray) -> np.ndarray:
        """Numbers that stand for these rows' mirror images, wherever a row may stand."""
        return rows + len(self.data)

    def pixels(self, rows: np.ndarray) -> Tensor:
        """N×C×H×W."""
        if self._pixels is None:
            pixels = decode(self.data, rows % len(self.data), self.preprocessing, warn=False)
        else:
            pixels = self._pixels[self._positions(rows)]
        mirrored = torch.from_numpy(rows >= len(self.data))
        if mirrored.any():
            pixels[mirrored] = pixels[mirrored].flip(3)
        return pixels

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """N×16 bytes, equal only for equal pixels."""
        digests = self._digests[self._positions(rows)]
        for position in np.flatnonzero(rows >= len(self.data)):
            digests[position] = _digest(b"mirrored" + digests[position].tobytes())
        return digests

    def sketches(self, rows: np.ndarray) -> Tensor:
        return self._sketches[self._positions(rows)]

    @cached_property
    def copy_radius(self) -> float:
        return copy_radius_of(self.data, self._typical, self.sketches(self._typical))

    @cached_property
    def _copies(self) -> np.ndarray:
        if not can_be_copies(self.data, self.rows):
            return np.arange(len(self.rows))
        return copy_numbers(self._sketches, self.copy_radius)

    @cached_property
    def _groups(self) -> np.ndarray:
        return with_groups(self._copies, self.data, self.rows)

    def narrow_copies(self, radius: float) -> None:
        """From here on, only closer images are copies. For a task that has seen finer detail."""
        self.copy_radius = radius
        for stale in ("_copies", "_groups"):
            vars(self).pop(stale, None)

    def copies(self, rows: np.ndarray) -> np.ndarray:
        """A number for each image, shared by its copies."""
        return self._copies[self._positions(rows)]

    def groups(self, rows: np.ndarray) -> np.ndarray:
        """A number for each image, shared by its copies and by the user's group."""
        return self._groups[self._positions(rows)]
