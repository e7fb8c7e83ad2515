"""Pixel values as they are stored, and what they mean to a model. Each image is judged alone."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from ..contracts import PixelType, Preprocessing

_EACH_IMAGE = (1, 2, 3)
_TOLERANCE = 1e-3
# For each EXIF orientation: whether rows and columns swap, then the step down and the step across.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class RawImages:
    """Images of one shape and type, with the values that were stored.

    Args:
        values: N×H×W×C, with 1 or 3 channels.
        white: The top of the type's range; None for integers of no stated depth.
        alpha: N×H×W×1 bytes of opacity, if any pixel is transparent.
        from_file: Whether a file or Pillow stated the type, which is then no accident of a program.
        maybe_bytes: Whether these come from a 16-bit array in which nothing is above 255.
    """

    values: np.ndarray
    white: float | None
    alpha: np.ndarray | None = None
    from_file: bool = False
    maybe_bytes: bool = False

    @classmethod
    def of_file(
        cls, values: np.ndarray, white: float | None, alpha: np.ndarray | None = None
    ) -> Self:
        """One image, from H×W or H×W×C values and H×W bytes of opacity."""
        is_opaque = alpha is None or alpha.min() == 255
        return cls(
            values=np.atleast_3d(values)[None],
            white=white,
            alpha=None if is_opaque else np.atleast_3d(np.asarray(alpha))[None],
            from_file=True,
        )

    @property
    def pixel_type(self) -> PixelType:
        if self.values.dtype == np.uint8:
            return "8-bit"
        return "float" if self.values.dtype.kind == "f" else "integer"

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each image."""
        lowest = self.values.min(_EACH_IMAGE).astype(float)
        highest = self.values.max(_EACH_IMAGE).astype(float)
        return lowest, highest

    def upright(self, orientation: object) -> Self:
        """Turned as an EXIF or TIFF orientation says."""
        if orientation not in _TURNS:
            return self
        swap, down, across = _TURNS[orientation]

        def turned(values: np.ndarray) -> np.ndarray:
            return (values.swapaxes(1, 2) if swap else values)[:, ::down, ::across]

        alpha = None if self.alpha is None else turned(self.alpha)
        return replace(self, values=turned(self.values), alpha=alpha)


def is_turned(orientation: object) -> bool:
    return orientation in _TURNS


def upright_size(height: int, width: int, orientation: object) -> tuple[int, int]:
    """The height and width of a stored image once it is turned."""
    swaps = orientation in _TURNS and _TURNS[orientation][0]
    return (width, height) if swaps else (height, width)


@dataclass(frozen=True)
class Header:
    """What is known of an image without decoding it.

    Args:
        size: Its height and width, upright.
        plain_channels: 1 or 3 if it is known to hold opaque bytes in that many channels.
    """

    size: tuple[int, int]
    plain_channels: int | None = None


class ImageSource(ABC):
    """The images of a Dataset."""

    @abstractmethod
    def blocks(self, rows: np.ndarray) -> Iterator[RawImages]:
        """These images in their order, a few at a time."""

    def pictures_or_blocks(self, rows: np.ndarray) -> Iterator[Image.Image | RawImages]:
        """As `blocks`, but an upright L or RGB picture may stay in Pillow, which saves copies."""
        return self.blocks(rows)

    def headers(self, rows: np.ndarray) -> list[Header | None]:
        """For each of these images, None if only decoding it would tell."""
        return [None] * len(rows)

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """N×2: the upright height and width of these images, from headers where those tell."""
        sizes = np.empty((len(rows), 2), int)
        for place, header in enumerate(self.headers(rows)):
            if header:
                sizes[place] = header.size
            else:
                sizes[place] = next(self.blocks(rows[place : place + 1])).values.shape[1:3]
        return sizes

    def __call__(self, index: int, background: str) -> Image.Image:
        """An L or RGB picture to look at. Values with no usual white are stretched to fill it."""
        images = next(self.blocks(np.array([index])))
        black = 0.0
        white = _usual_white(images, was_fitted=False)[0]
        if np.isnan(white):
            black = float(images.values.min())
            white = float(images.values.max())
        pixels = images.values
        if pixels.dtype != np.uint8 or (black, white) != (0, 255):
            pixels = to_bytes(pixels - black, white - black or 1)
        return to_picture(pixels[0], None if images.alpha is None else images.alpha[0], background)


def to_bytes(values: np.ndarray, white: float | np.ndarray) -> np.ndarray:
    scaled = values.astype(np.float32)
    scaled *= np.float32(255 / white)
    np.rint(scaled, out=scaled)
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def to_picture(
    pixels: np.ndarray, alpha: np.ndarray | None = None, background: str = "white"
) -> Image.Image:
    """H×W×C bytes as an L or RGB image, with transparency composited on the background."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is None:
        return image
    image = image.convert("RGB")
    image.putalpha(Image.fromarray(alpha[..., 0]))
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def in_unit_range(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low >= -_TOLERANCE) & (high <= 1 + _TOLERANCE)


def _are_whole(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Infinity is refused by name later.
        return (np.abs(values - np.rint(values)) < _TOLERANCE).all(_EACH_IMAGE)


def _usual_white(images: RawImages, was_fitted: bool) -> np.ndarray:
    """Each image's white for a model without levels; NaN where it is ambiguous.

    A model that `was_fitted` here is known to have learnt from images that fill their range.
    """
    low, high = images.extremes()
    if images.pixel_type == "float":
        return np.where(in_unit_range(low, high), 1, np.nan)
    if images.white is None:
        are_bytes = (low >= 0) & (high <= 255) & (not images.from_file)
        white = np.where(are_bytes, 255, np.nan)
    elif was_fitted and images.white > 255:
        # Fewer bits, or a sensor's narrow band, may be stored in these.
        fill_range = high - low > images.white / 4
        white = np.where(fill_range | (high == low), images.white, np.nan)
    else:
        white = np.full(len(low), np.nan if images.maybe_bytes else images.white)
    if was_fitted or images.from_file:
        return white
    are_binary = (low >= 0) & (high <= 1)
    return np.where(are_binary, 1, white)


def _factors_to_bytes(images: RawImages, pixel_type: PixelType | None) -> np.ndarray:
    """`factors` for a model without levels."""
    factor = 255 / _usual_white(images, was_fitted=pixel_type is not None)
    if pixel_type == "8-bit" and images.pixel_type == "float" and np.isnan(factor).any():
        low, high = images.extremes()
        were_bytes = np.isnan(factor) & (low >= 0) & (high <= 255) & _are_whole(images.values)
        factor[were_bytes] = 1
    return factor


def _factors_of_integers(
    images: RawImages, pixel_type: PixelType, black: float, white: float
) -> np.ndarray | float:
    """`factors` for bytes or wider integers, and a model with levels."""
    are_bytes = images.pixel_type == "8-bit"
    if pixel_type == images.pixel_type:
        # A file that states fewer bits than the model's white needs is widened to 16.
        if images.white and 255 < images.white < min(white / 1.25, 65535):
            return 65535 / images.white
        return 1
    if are_bytes and pixel_type == "integer" and (black, white) == (0, 65535):
        return 257
    if are_bytes and pixel_type == "float" and black >= 0 and white < 1:
        return 1 / 255
    if are_bytes and white >= 512:
        return np.nan
    low, high = images.extremes()
    span = white - black
    are_near = (low >= black - span) & (high <= white + span)
    return np.where(are_near, 1, np.nan)


def _factors_of_floats(
    images: RawImages, pixel_type: PixelType, black: float, white: float
) -> np.ndarray:
    """`factors` for floats, and a model with levels."""
    are_whole = _are_whole(images.values)
    are_fractions = in_unit_range(*images.extremes()) & ~are_whole
    if pixel_type == "float":
        # Counts that were scaled to 0..1 on the way would be read as black.
        takes_counts = black == 0 and white >= 16
        return np.where(are_fractions & takes_counts, np.nan, 1)
    if pixel_type == "8-bit":
        were_bytes = are_fractions & _are_whole(255 * images.values)
        return np.where(are_whole, 1, np.where(were_bytes, 255, np.nan))
    takes_16_bits = (black, white) == (0, 65535)
    return np.where(are_fractions, 65535 if takes_16_bits else np.nan, 1)


def factors(images: RawImages, preprocessing: Preprocessing, stated: bool = False) -> np.ndarray:
    """What each image is multiplied by, to count as the model's levels do, or else from 0 to 255.

    NaN marks an image that could be read in more than one way. If the caller has `stated` the
    model's levels for these images, those of the training images' type cannot be.
    """
    pixel_type = preprocessing.pixel_type
    if not preprocessing.levels:
        return _factors_to_bytes(images, pixel_type)
    usable = np.ones(len(images.values))
    if images.pixel_type == "float":
        usable[~np.isfinite(images.extremes()).all(0)] = np.nan
    if pixel_type is None or (stated and pixel_type == images.pixel_type):
        return usable
    if images.pixel_type == "float":
        return usable * _factors_of_floats(images, pixel_type, *preprocessing.levels)
    return usable * _factors_of_integers(images, pixel_type, *preprocessing.levels)
