"""The data's images, in a form that a browser shows."""

import io
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..data.dataset import Dataset
from ..data.levels import on_unit_scale
from ..data.pixels import RawImages, to_bytes, to_picture
from ..data.spec import ImageSpec, measure_spec
from ..errors import HybridsError

THUMBNAIL_SIDE = 448
# Smaller thumbnails are sent without loss, since the browser enlarges them.
LARGEST_LOSSLESS = 160
THUMBNAILS_KEPT = 600
# Until all images have been measured, so many stand for them.
SAMPLE = 12


class Encoded(NamedTuple):
    content: bytes
    media_type: str


def _encode(picture: Image.Image, lossless: bool) -> Encoded:
    file = io.BytesIO()
    picture.info.clear()
    if lossless:
        picture.save(file, "PNG", compress_level=1)
    else:
        picture.save(file, "JPEG", quality=88)
    return Encoded(file.getvalue(), "image/png" if lossless else "image/jpeg")


class Pictures:
    """Deep images share the data's black and white, so that a dark one still looks dark.

    Args:
        data: The images.
        shuffled: Their rows, in random order.
        background: As for `fit`.
    """

    def __init__(self, data: Dataset, shuffled: np.ndarray, background: str | None) -> None:
        self._data = data
        self._sample = shuffled[:SAMPLE]
        self._background = background
        self._spec: ImageSpec | None = None
        self._measuring = threading.Lock()
        self._thumbnails = lru_cache(THUMBNAILS_KEPT)(self._thumbnail)
        self.version = 0  # It grows when pictures that were sent would now look different.

    def use(self, spec: ImageSpec) -> None:
        """Takes the spec of all the images, in place of the sample's."""
        with self._measuring:
            before = self._spec
            self._spec = spec
        if before and (before.levels, before.background) != (spec.levels, spec.background):
            self.version += 1

    def _spec_so_far(self, row: int) -> ImageSpec:
        with self._measuring:
            if self._spec is None:
                try:
                    self._spec = measure_spec(self._data, self._sample, self._background)
                except HybridsError:  # Another image is at fault, and the learner will name it.
                    return measure_spec(self._data, np.array([row]), self._background)
            return self._spec

    def _picture(self, row: int) -> Image.Image:
        image = next(self._data.image.pictures_or_blocks(np.array([row])))
        if not isinstance(image, RawImages):
            return image
        values = image.values[0]
        if image.pixel_type == "8-bit" and image.alpha is None:
            return to_picture(values)
        spec = self._spec_so_far(row)
        if image.pixel_type == "8-bit" or image.pixel_type != spec.pixel_type or not spec.levels:
            return self._data.image(row, spec.background)
        pixels = to_bytes(on_unit_scale(values, 1, spec.levels), white=1)
        return to_picture(pixels, None if image.alpha is None else image.alpha[0], spec.background)

    def _thumbnail(self, row: int, version: int) -> Encoded:
        picture = self._picture(row)
        picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        return _encode(picture, lossless=max(picture.size) <= LARGEST_LOSSLESS)

    def thumbnail(self, row: int) -> Encoded:
        return self._thumbnails(row, self.version)

    def full_size(self, row: int) -> Encoded:
        return _encode(self._picture(row), lossless=True)
