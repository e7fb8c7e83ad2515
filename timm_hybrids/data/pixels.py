"""Pixel values as they are stored, and what they mean to a model. Each image is judged by itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..contracts import PixelType, Preprocessing

_EACH = (1, 2, 3)


@dataclass(frozen=True)
class Block:
    """Images of one shape and type.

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

    @property
    def pixel_type(self) -> PixelType:
        return (
            "8-bit"
            if self.values.dtype == np.uint8
            else "float"
            if self.values.dtype.kind == "f"
            else "integer"
        )

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each image."""
        return self.values.min(_EACH).astype(float), self.values.max(_EACH).astype(float)


class ImageSource(ABC):
    """The images of a Dataset."""

    @abstractmethod
    def blocks(self, rows: np.ndarray) -> Iterator[Block]:
        """These images in their order, a few at a time."""

    def __call__(self, index: int, background: str) -> Image.Image:
        """An 8-bit L or RGB picture to look at. Values with no usual white are stretched to their own range."""
        block = next(self.blocks(np.array([index])))
        black, white = 0.0, _usual_white(block, typed=False)[0]
        if np.isnan(white):
            black, white = float(block.values.min()), float(block.values.max())
        pixels = to_bytes(block.values - black, white - black or 1)[0]
        return to_picture(pixels, None if block.alpha is None else block.alpha[0], background)


def to_bytes(values: np.ndarray, white: float | np.ndarray) -> np.ndarray:
    return (
        np.rint(values.astype(np.float32) * np.float32(255 / white)).clip(0, 255).astype(np.uint8)
    )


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
    return (low >= -1e-3) & (high <= 1 + 1e-3)


def _whole(values: np.ndarray) -> np.ndarray:
    return (np.abs(values - np.rint(values)) < 1e-3).all(_EACH)


def _usual_white(block: Block, typed: bool) -> np.ndarray:
    """Each image's white for a model without levels; NaN where it is ambiguous."""
    low, high = block.extremes()
    if block.pixel_type == "float":
        return np.where(in_unit_range(low, high), 1, np.nan)
    if block.white is None:
        white = np.where((low >= 0) & (high <= 255) & (not block.from_file), 255, np.nan)
    elif (
        typed and block.white > 255
    ):  # Fewer bits, or a sensor's narrow band, may be stored in these.
        white = np.where((high - low > block.white / 4) | (high == low), block.white, np.nan)
    else:
        white = np.full(len(low), np.nan if block.maybe_bytes else block.white)
    return white if typed or block.from_file else np.where((low >= 0) & (high <= 1), 1, white)


def _to_model_units(
    block: Block, pixel_type: PixelType | None, black: float, white: float
) -> np.ndarray:
    """The factor from each image's values to those that the levels count in; NaN where it is ambiguous."""
    low, high = block.extremes()
    same = np.where(np.isfinite(high - low), 1, np.nan)
    if pixel_type is None or (pixel_type == block.pixel_type != "float"):
        return same
    if pixel_type == "integer" and (black, white) == (0, 65535) and block.pixel_type == "8-bit":
        return 257 * same
    if block.pixel_type != "float":
        if pixel_type == "float" and block.pixel_type == "8-bit" and black >= 0 and white < 1:
            return same / 255
        inside = (low >= 2 * black - white) & (high <= 2 * white - black)
        return np.where(inside & (block.pixel_type != "8-bit" or white < 512), 1, np.nan)
    whole = _whole(block.values)
    fractions = in_unit_range(low, high) & ~whole
    if pixel_type == "float":  # Counts that were scaled to 0..1 on the way would be read as black.
        return np.where(fractions & (black == 0 and white >= 16), np.nan, same)
    if pixel_type == "8-bit":
        return np.where(whole, 1, np.where(fractions & _whole(255 * block.values), 255, np.nan))
    return np.where(fractions, 65535 if (black, white) == (0, 65535) else np.nan, same)


def factors(block: Block, preprocessing: Preprocessing, stated: bool = False) -> np.ndarray:
    """What each image's values are multiplied by, to count as the model's levels do, or else from 0 to 255.

    NaN marks an image that could be read in more than one way, unless the caller has `stated` the same levels.
    """
    if preprocessing.levels:
        return _to_model_units(
            block, None if stated else preprocessing.pixel_type, *preprocessing.levels
        )
    return 255 / _usual_white(block, typed=preprocessing.pixel_type is not None)
