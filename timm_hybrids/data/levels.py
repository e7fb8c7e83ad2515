"""Stored values between a model's black and white, or a refusal that names the image."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..contracts import Preprocessing
from ..errors import HybridsError
from .dataset import DamagedImageError, Dataset
from .pixels import ImageSource, RawImages, factors, to_bytes

# With more of an image than this far outside the levels, clipping would wipe it out.
_MOST_OUTSIDE = 0.5


def _as_in_training(preprocessing: Preprocessing) -> str:
    if not preprocessing.levels:
        return "scale them to 0..1 as floats, or to 0..255 as uint8"
    black, white = preprocessing.levels
    kind = f"{preprocessing.pixel_type} values" if preprocessing.pixel_type else "values"
    return f"give them as in training: {kind} from about {black:g} to {white:g}"


def factors_or_refusal(
    data: Dataset, rows: np.ndarray, images: RawImages, preprocessing: Preprocessing
) -> np.ndarray:
    """N×1×1×1 `factors` of the images in these rows, if none can be read in two ways."""
    factor = factors(images, preprocessing, stated=data.levels == preprocessing.levels)
    ambiguous = np.flatnonzero(np.isnan(factor))
    if not len(ambiguous):
        return factor.reshape(-1, 1, 1, 1)
    name = data.names[rows[ambiguous[0]]]
    values = images.values[ambiguous[0]]
    if not np.isfinite(values).all():
        message = f"The image {name} holds NaN or infinity; fill those pixels in."
        raise DamagedImageError(message, name)
    raise HybridsError(
        f"The image {name} has {values.dtype.name} values from {values.min():g} to "
        f"{values.max():g}, so its white is ambiguous to this model; "
        f"{_as_in_training(preprocessing)}."
    )


def as_bytes(images: RawImages, factor: np.ndarray) -> np.ndarray:
    """The values times their factor, rounded. Bytes that need none are not copied."""
    if images.pixel_type == "8-bit" and (factor == 1).all():
        return images.values
    return to_bytes(images.values, 255 / factor)


def on_unit_scale(
    values: np.ndarray, factor: np.ndarray | float, levels: tuple[float, float]
) -> np.ndarray:
    """float32, with black at 0 and white at 1. Nothing is clipped yet."""
    black, white = levels
    scaled = np.empty(values.shape, np.float32)
    # In doubles, for a narrow band far from zero, but without a copy of that size.
    np.subtract(values, black / factor, out=scaled, dtype=np.float64, casting="same_kind")
    scaled /= np.float32((white - black) / factor)
    return scaled


def share_far_outside(scaled: np.ndarray) -> np.ndarray:
    """For each image on the unit scale, how much of it is over half the range outside."""
    if scaled.min() >= -0.5 and scaled.max() <= 1.5:
        return np.zeros(len(scaled))
    return ((scaled < -0.5) | (scaled > 1.5)).mean((1, 2, 3))


def require_within_levels(
    data: Dataset, rows: np.ndarray, shares_outside: np.ndarray, preprocessing: Preprocessing
) -> None:
    wiped_out = rows[shares_outside > _MOST_OUTSIDE]
    if len(wiped_out):
        name = data.names[wiped_out[0]]
        raise DamagedImageError(
            f"Most of the image {name} lies far outside the training images' range; "
            f"{_as_in_training(preprocessing)}, or fit a model on such images.",
            name,
        )


@dataclass(frozen=True)
class _LeveledImages(ImageSource):
    """The images of `data` as bytes."""

    data: Dataset
    preprocessing: Preprocessing

    def blocks(self, rows: np.ndarray) -> Iterator[RawImages]:
        done = 0
        for images in self.data.image.blocks(rows):
            these = rows[done : done + len(images.values)]
            done += len(these)
            yield RawImages(self._bytes(images, these), 255, images.alpha, from_file=True)

    def _bytes(self, images: RawImages, rows: np.ndarray) -> np.ndarray:
        factor = factors_or_refusal(self.data, rows, images, self.preprocessing)
        if not self.preprocessing.levels:
            return as_bytes(images, factor)
        scaled = on_unit_scale(images.values, factor, self.preprocessing.levels)
        require_within_levels(self.data, rows, share_far_outside(scaled), self.preprocessing)
        return to_bytes(scaled, 1)


def leveled(data: Dataset, preprocessing: Preprocessing) -> Dataset:
    """The images as ordinary 8-bit ones, by these levels, for a model that has none of its own."""
    return replace(data, image=_LeveledImages(data, preprocessing), levels=None)
