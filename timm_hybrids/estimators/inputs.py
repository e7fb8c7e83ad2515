"""From scikit-learn's X to a Dataset."""

import math
import os
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image
from scipy.sparse import issparse
from sklearn.base import (
    BaseEstimator,
)
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from ..contracts import Preprocessing
from ..data.arrays import ArrayImages
from ..data.dataset import Dataset, pixel_order
from ..data.levels import leveled
from ..data.memory import TITLE, from_memory, to_array
from ..data.spec import usual_size
from ..errors import HybridsError

Levels = tuple[float, float]


def _holds_flat_rows(X: Any) -> bool:
    """Whether X is a table as scikit-learn knows it, and not images with their own axes."""
    if hasattr(X, "__array__"):
        array = to_array(X)
        is_column_of_objects = array.dtype.kind in "OUT" and array.shape[1:] in ((), (1,))
        if not is_column_of_objects:
            return array.ndim <= 2
        X = array.ravel()[:1].tolist()
    if not isinstance(X, list | tuple):
        return issparse(X)
    if not X:
        return True
    return not isinstance(X[0], Image.Image | str | os.PathLike) and np.ndim(X[0]) < 2


class ImageEstimator(BaseEstimator):
    """Turns X into a Dataset. What its values mean is left to `ImageSpec` and the model."""

    white: float | None
    image_shape: tuple[int, ...] | None

    # Whether `fit` took flat rows, and the positions of their columns in the order of the pixels.
    _took_rows: bool
    _column_order: list[int] | None = None
    # After a fit on whole images, the length that a flat row of one would have.
    _row_length: int | None
    # The levels that `white` states.
    _stated_levels: Levels | None = None
    # Fields of a `Preprocessing`, by which images are read for a model that has learnt none.
    _reading: dict[str, Any] | None = None
    _reading_is_for_arrays = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _unflattened(self, rows: np.ndarray) -> Dataset:
        """With the axes stated, so that they cannot be mistaken however small the images are."""
        if self._column_order:
            rows = rows[:, self._column_order]
        side = math.isqrt(rows.shape[1])
        shape = (side, side) if self.image_shape is None else self.image_shape
        try:
            images = rows.reshape(len(rows), *shape)
        except (ValueError, TypeError):
            images = rows
        if images.ndim == 3:
            images = images[..., None]
        if images.ndim != 4 or images.shape[3] not in (1, 3):
            wanted = f"images of image_shape={shape}" if self.image_shape else "square images"
            raise HybridsError(
                f"Rows of {rows.shape[1]} feature(s) are no {wanted}; set image_shape."
            )
        return Dataset(
            title=TITLE,
            names=[str(row) for row in range(len(rows))],
            image=ArrayImages([images], starts=np.array([0, len(rows)])),
            labels=[None] * len(rows),
            splits=[None] * len(rows),
        )

    def _whole_images(self, X: Any, y: Any = None) -> Dataset:
        if isinstance(X, str | os.PathLike):
            raise HybridsError("X holds one image for each sample; pass a list of paths.")
        return from_memory(X, y)

    def _require_image_shape(self, size: tuple[int, int]) -> None:
        """`image_shape` cannot change images that have axes, so it must agree with them."""
        if self.image_shape is None:
            return
        stated = np.ravel(self.image_shape).tolist()
        sides = zip(stated, size, strict=False)
        if len(stated) not in (2, 3) or any(given not in (side, -1) for given, side in sides):
            raise HybridsError(
                f"image_shape={self.image_shape} is for flat rows, but X holds images of "
                f"{size[0]}×{size[1]}; leave it out."
            )

    def _training_data(self, X: Any, y: Any = None) -> Dataset:
        """The images of `fit`. Notes their form, which later X must be told by."""
        white = self.white
        if white is not None and not (isinstance(white, Real) and 0 < white < math.inf):
            raise HybridsError(f"white={white!r} must be a number above 0.")
        self._stated_levels = None if white is None else (0.0, float(white))
        self._reading = None
        self._reading_is_for_arrays = False
        self._column_order = None
        self._row_length = None
        for stale in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(stale, None)

        self._took_rows = _holds_flat_rows(X)
        if self._took_rows:
            rows = validate_data(self, X)
            if hasattr(self, "feature_names_in_"):
                self._column_order = pixel_order(self.feature_names_in_.tolist())
            data = self._unflattened(rows)
        else:
            data = self._whole_images(X, y)
            size = usual_size(data, np.arange(len(data)))
            self._require_image_shape(size)
            self._row_length = math.prod(size)
        return replace(data, levels=self._stated_levels)

    def _new_rows(self, X: Any) -> Dataset:
        if self._took_rows:
            return self._unflattened(validate_data(self, X, reset=False))
        rows = validate_data(self, to_array(X), reset=False)
        if self.image_shape is None and self._row_length not in (None, rows.shape[1]):
            raise HybridsError(
                f"X of {rows.shape[0]}×{rows.shape[1]} could be one image or flat rows; "
                "pass X[None] for one image, or reshape the rows to N×H×W."
            )
        headings = [str(heading) for heading in getattr(X, "columns", ())]
        return self._unflattened(rows[:, pixel_order(headings)] if headings else rows)

    def _new_data(self, X: Any) -> Dataset:
        """The images of any call after `fit`."""
        data = self._new_rows(X) if _holds_flat_rows(X) else self._whole_images(X)
        are_arrays = isinstance(data.image, ArrayImages)
        if self._reading_is_for_arrays and not are_arrays:
            return data
        data = replace(data, levels=self._stated_levels)
        return leveled(data, Preprocessing(**self._reading)) if self._reading else data
