"""The one preprocessing path: timm's own resize and crop to bytes, then scaling and normalisation."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform, str_to_pil_interp
from torch import Tensor

from ..contracts import Preprocessing
from ..errors import HybridsError, some
from .arrays import ArrayImages
from .dataset import DamagedImageError, Dataset, require_memory

Rows = Sequence[int] | np.ndarray


@cache
def _transform(preprocessing: Preprocessing) -> Any:
    return create_transform(**preprocessing.to_cfg(), normalize=False)


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """C×H×W bytes."""
    if preprocessing.channels not in (1, 3):
        raise HybridsError(f"Images are read with 1 or 3 channels, but the model takes {preprocessing.channels}.")
    image = image.convert("L" if preprocessing.channels == 1 else "RGB")
    height, width = preprocessing.size
    if preprocessing.crop_pct == 1 and image.height * width == image.width * height:
        # Nothing to crop or pad: the same pixels as timm's transform, several times sooner.
        image = image.resize((width, height), str_to_pil_interp(preprocessing.interpolation))
        return np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
    if min(image.size) * max(height, width) < max(image.size):
        raise DamagedImageError(f"An image of {image.height}×{image.width} is too thin to resize to {height}×{width}.")
    return _transform(preprocessing)(image).numpy()


def _fits(images: ArrayImages, preprocessing: Preprocessing) -> bool:
    """Whether the arrays already hold the model's pixels, so that Pillow has nothing to do."""
    shapes = [(*preprocessing.size, channels) for channels in (1, preprocessing.channels)]
    return preprocessing.crop_pct == 1 and preprocessing.channels in (1, 3) and images.shape() in shapes


def _decode(data: Dataset, rows: Rows, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """The pixels, and which images are of one colour."""
    require_memory(len(rows) * math.prod(preprocessing.input_size), f"{len(rows)} decoded images")
    pixels, blank = np.empty((len(rows), *preprocessing.input_size), np.uint8), np.zeros(len(rows), bool)
    if isinstance(data.image, ArrayImages) and _fits(data.image, preprocessing):
        step = 8 * batch_size(preprocessing.input_size)
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            pixels[chunk] = data.image.take(np.asarray(rows[chunk], int)).transpose(0, 3, 1, 2)
            blank[chunk] = (pixels[chunk] == pixels[chunk, :, :1, :1]).all((1, 2, 3))
        return pixels, blank
    for position, row in enumerate(rows):
        image = data.image(int(row), preprocessing.background)
        blank[position] = image.getcolors(1) is not None if image.mode == "RGB" else len(set(image.getextrema())) == 1
        try:
            pixels[position] = to_pixels(image, preprocessing)
        except DamagedImageError as error:
            raise DamagedImageError(f"{data.names[row]}: {error}", data.names[row]) from None
    return pixels, blank


def _warn_if_empty(data: Dataset, blank: Sequence[int], brightest: int) -> None:
    if blank:
        names = some(data.names[row] for row in blank)
        warnings.warn(f"{len(blank)} image(s) of {data.title} are blank (one colour): {names}.", stacklevel=3)
    if 0 < brightest <= 16:
        warnings.warn(
            f"Images of {data.title} are nearly black (no pixel above 16 of 255); if they use only part of "
            "their bit depth, rescale them.",
            stacklevel=3,
        )


def decode(data: Dataset, rows: Rows, preprocessing: Preprocessing, *, warn: bool = True) -> Tensor:
    """The chosen images as N×C×H×W bytes. `warn=False` is for images that another call names if they are blank."""
    pixels, blank = _decode(data, rows, preprocessing)
    if warn:
        _warn_if_empty(data, list(compress(rows, blank)), pixels.max(initial=0))
    return torch.from_numpy(pixels)


def is_grey(data: Dataset, rows: np.ndarray) -> bool:
    """Whether a spread of these images has no colour, whatever mode the files are in."""
    sample = (np.atleast_3d(np.asarray(data.image(int(row), "white"))) for row in rows[:: len(rows) // 8 + 1])
    return all((pixels == pixels[..., :1]).all() for pixels in sample)


def batch_size(input_size: Sequence[int]) -> int:
    """An inference batch that stays small in memory, whatever the image size."""
    return max(4, min(128, 400_000 // math.prod(input_size[1:])))


def stream(data: Dataset, rows: Rows, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """`decode`, a batch at a time, with one warning for all batches."""
    step, brightest = batch_size(preprocessing.input_size), 0
    blanks: list[int] = []
    for start in range(0, len(rows), step):
        pixels, blank = _decode(data, rows[start : start + step], preprocessing)
        blanks += compress(rows[start : start + step], blank)
        brightest = max(brightest, pixels.max())
        if start + step >= len(rows):  # Before the last batch, since a caller may not ask for one more.
            _warn_if_empty(data, blanks, brightest)
        yield torch.from_numpy(pixels)


def unit(images: Tensor) -> Tensor:
    """Bytes to floats in 0..1; floats pass."""
    return images.float() / 255 if images.dtype == torch.uint8 else images


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Bytes, or floats in 0..1, to the model's input."""
    images = unit(images)
    low, high = preprocessing.value_range
    if (low, high) != (0, 1):
        images = images * (high - low) + low
    mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    return (images - mean) / std
