"""The one preprocessing path: timm's own resize and crop to bytes, then scaling and normalisation."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform, str_to_pil_interp
from torch import Tensor

from ..contracts import Preprocessing
from ..errors import HybridsError
from .dataset import Dataset, require_memory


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
        raise HybridsError(f"An image of {image.height}×{image.width} is too thin to resize to {height}×{width}.")
    return _transform(preprocessing)(image).numpy()


def decode(data: Dataset, rows: Sequence[int] | np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """The chosen images as N×C×H×W bytes."""
    require_memory(len(rows) * math.prod(preprocessing.input_size), f"{len(rows)} decoded images")
    pixels = np.empty((len(rows), *preprocessing.input_size), np.uint8)
    for position, row in enumerate(rows):
        image = data.image(int(row), preprocessing.background)
        try:
            pixels[position] = to_pixels(image, preprocessing)
        except HybridsError as error:
            raise HybridsError(f"{data.names[row]}: {error}") from None
    if len(rows) and pixels.max() <= 16:
        warnings.warn(
            f"Images of {data.title} are nearly black (no pixel above 16 of 255); if they use only part of "
            "their bit depth, rescale them.",
            stacklevel=2,
        )
    return torch.from_numpy(pixels)


def is_grey(data: Dataset, rows: np.ndarray) -> bool:
    """Whether a spread of these images has no colour, whatever mode the files are in."""
    sample = (np.atleast_3d(np.asarray(data.image(int(row), "white"))) for row in rows[:: len(rows) // 8 + 1])
    return all((pixels == pixels[..., :1]).all() for pixels in sample)


def batch_size(input_size: Sequence[int]) -> int:
    """An inference batch that stays small in memory, whatever the image size."""
    return max(4, min(128, 400_000 // math.prod(input_size[1:])))


def stream(data: Dataset, rows: Sequence[int] | np.ndarray, preprocessing: Preprocessing) -> Iterator[Tensor]:
    step = batch_size(preprocessing.input_size)
    return (decode(data, rows[start : start + step], preprocessing) for start in range(0, len(rows), step))


def unit(images: Tensor) -> Tensor:
    """Bytes to floats in 0..1; floats pass."""
    return images.float() / 255 if images.dtype == torch.uint8 else images


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Bytes, or floats in 0..1, to the model's input."""
    images = unit(images)
    mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    return (images - mean) / std
