"""The mask of what is not inspected."""

import hashlib
import os
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ...data.memory import Images
from ...errors import HybridsError, first_line, option
from ...features.images import DecodedImages
from ...features.table import Features
from ...features.training_data import TrainingData
from ...models.detector import BLANK

# A mask's shape may differ from the frames' by this factor, as frames do from each other.
SHAPE_TOLERANCE = 1.05
# Soft edges are grey, but an image with more grey than this is no mask.
MOST_GREY = 0.2
# Bicubic resizing carries a pixel so far.
RESIZING_REACH = 2


def _shades_of_picture(picture: Image.Image) -> np.ndarray:
    picture = ImageOps.exif_transpose(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(
            Image.new("RGBA", picture.size, "black"), picture.convert("RGBA")
        )
    return np.asarray(picture if picture.mode.startswith(("I", "F")) else picture.convert("L"))


def _shades(mask: Images) -> np.ndarray:
    if isinstance(mask, str | os.PathLike):
        try:
            with Image.open(mask) as picture:
                return _shades_of_picture(picture)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            cause = first_line(error).rstrip(".")
            raise HybridsError(f"{option('ignore')} must name an image: {cause}.") from error
    if isinstance(mask, Image.Image):
        return _shades_of_picture(mask)
    values = np.asarray(mask.detach().cpu() if isinstance(mask, Tensor) else mask)
    is_numeric = values.dtype.kind in "buif" and values.size > 0 and np.isfinite(values).all()
    if is_numeric and values.ndim == 3 and values.shape[2] in (1, 3):
        values = values.mean(2)
    if not is_numeric or values.ndim != 2:
        raise HybridsError(f"{option('ignore')} takes a file, a Pillow image or an H×W array.")
    return values


def read_mask(mask: Images) -> np.ndarray:
    """H×W booleans, which are true where the mask is white."""
    shades = _shades(mask).astype(np.float32)
    if shades.max() <= 0:
        raise HybridsError(f"{option('ignore')} is all black; paint white what is not inspected.")
    shades /= shades.max()
    if (np.abs(shades - 0.5) < 0.35).mean() > MOST_GREY:
        raise HybridsError(
            f"{option('ignore')} is no black and white mask; paint white what is not inspected, "
            "and all else black."
        )
    return shades > 0.5


def inspected_pixels(ignored: np.ndarray, frame: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """1×1×H×W: for the model's input, 0 wherever an ignored pixel of a frame can reach."""
    height, width = ignored.shape
    stretch = (height / width) / (frame[0] / frame[1])
    if not 1 / SHAPE_TOLERANCE <= stretch <= SHAPE_TOLERANCE:
        raise HybridsError(
            f"{option('ignore')} is {height}×{width} pixels, but the images are "
            f"{frame[0]}×{frame[1]}; draw the mask on one of them."
        )
    covered = F.adaptive_max_pool2d(torch.from_numpy(ignored)[None].float(), size)
    if frame != size:
        covered = F.max_pool2d(covered, 2 * RESIZING_REACH + 1, stride=1, padding=RESIZING_REACH)
    if covered.all():
        raise HybridsError(
            f"{option('ignore')} leaves nothing to inspect; white is what is left out."
        )
    return 1 - covered[None]


class _BlankedImages:
    """Images as a detector's backbones see them, with the part that is not inspected made blank."""

    def __init__(self, images: DecodedImages, inspected: Tensor) -> None:
        self.preprocessing = images.preprocessing
        self._images = images
        self._ignored = inspected == 0
        self._mask_digest = hashlib.sha256(self._ignored.numpy().tobytes()).digest()

    def pixels(self, rows: np.ndarray) -> Tensor:
        pixels = self._images.pixels(rows)
        return pixels.masked_fill(
            self._ignored, BLANK / 255 if pixels.is_floating_point() else BLANK
        )

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """Others than those of the whole images, whose features may be in the cache too."""
        digests = self._images.digests(rows)
        return digests ^ np.frombuffer(self._mask_digest, np.uint8, digests.shape[1])


def blanked(data: TrainingData, inspected: Tensor | None) -> TrainingData:
    """The data, with a table of the features of what is inspected."""
    if inspected is None:
        return data
    images = _BlankedImages(data.images, inspected)
    return replace(data, features=Features(images, data.settings.device))
