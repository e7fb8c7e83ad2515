"""The one preprocessing path: black and white level, timm's own resize and crop, then normalisation."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageColor
from timm.data import create_transform, str_to_pil_interp
from torch import Tensor

from ..contracts import Preprocessing
from ..errors import HybridsError, some
from .dataset import DamagedImageError, Dataset, require_memory
from .pixels import Block, factors, to_bytes, to_picture

Rows = Sequence[int] | np.ndarray

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@cache
def _transform(preprocessing: Preprocessing) -> Callable[[Image.Image], Tensor]:
    return create_transform(**preprocessing.to_cfg(), normalize=False)


def _resized(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    height, width = preprocessing.size
    if preprocessing.crop_pct == 1 and image.height * width == image.width * height:
        # Nothing to crop or pad: the same pixels as timm's transform, several times sooner.
        image = image.resize((width, height), str_to_pil_interp(preprocessing.interpolation))
        return np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
    if min(image.size) * max(height, width) < max(image.size):
        raise DamagedImageError(
            f"An image of {image.height}×{image.width} is too thin to resize to {height}×{width}."
        )
    return _transform(preprocessing)(image).numpy()


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """An 8-bit picture as C×H×W bytes of the model's size. Levels are not applied."""
    return _resized(image.convert("L" if preprocessing.channels == 1 else "RGB"), preprocessing)


def _resized_floats(values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """H×W×C in 0..1 as C×H×W. Pillow resizes floats a channel at a time, and timm pads them on the scale of bytes."""
    planes = []
    for channel, mean in enumerate(preprocessing.mean):
        plane = Image.fromarray(255 * values[..., min(channel, values.shape[2] - 1)])
        planes.append(_resized(plane, replace(preprocessing, channels=1, mean=(mean,), std=(1.0,))))
    return (np.concatenate(planes) / 255).clip(0, 1)


def _ambiguous(block: Block, index: int, name: str, preprocessing: Preprocessing) -> HybridsError:
    low, high = (extreme[index] for extreme in block.extremes())
    if not np.isfinite(high - low):
        return DamagedImageError(
            f"The image {name} holds NaN or infinity; fill those pixels in.", name
        )
    fix = "scale them to 0..1 as floats, or to 0..255 as uint8"
    if levels := preprocessing.levels:
        fix = f"give them as in training: {preprocessing.pixel_type} values from about {levels[0]:g} to {levels[1]:g}"
    return HybridsError(
        f"The image {name} has {block.values.dtype.name} values from {low:g} to {high:g}, so its white is ambiguous "
        f"to this model; {fix}."
    )


@dataclass
class _Decoder:
    """Decodes batches of one data set, and keeps what is odd about them for one warning at the end."""

    data: Dataset
    preprocessing: Preprocessing
    blank: list[int] = field(default_factory=list)
    clipped: list[int] = field(default_factory=list)
    darkest: float = math.inf
    brightest: float = -math.inf

    def __call__(self, rows: Rows) -> Tensor:
        how, rows, start = self.preprocessing, np.asarray(rows, int), 0
        if how.channels not in (1, 3):
            raise HybridsError(
                f"Images are read with 1 or 3 channels, but the model takes {how.channels}."
            )
        dtype = np.dtype(np.float32 if how.levels else np.uint8)
        require_memory(
            len(rows) * math.prod(how.input_size) * dtype.itemsize, f"{len(rows)} decoded images"
        )
        pixels = np.empty((len(rows), *how.input_size), dtype)
        for block in self.data.image.blocks(rows):
            part = slice(start, start := start + len(block.values))
            self._fill(pixels[part], self._values(block, rows[part]), rows[part])
        if len(rows):
            scale = 255 if how.levels else 1
            self.darkest = min(self.darkest, scale * float(pixels.min()))
            self.brightest = max(self.brightest, scale * float(pixels.max()))
        return torch.from_numpy(pixels)

    def _values(self, block: Block, rows: np.ndarray) -> np.ndarray:
        """N×H×W×C on the background: floats in 0..1 if the model has levels, else bytes."""
        how = self.preprocessing
        factor = factors(block, how, stated=self.data.levels == how.levels).reshape(-1, 1, 1, 1)
        for index in np.flatnonzero(np.isnan(factor)).tolist():
            raise _ambiguous(block, index, self.data.names[rows[index]], how)
        if not how.levels:
            as_they_are = block.pixel_type == "8-bit" and (factor == 1).all()
            values = block.values if as_they_are else to_bytes(block.values, 255 / factor)
            if block.alpha is None:
                return values
            return np.array(
                [to_picture(*one, how.background) for one in zip(values, block.alpha, strict=True)]
            )
        values = ((block.values * factor - how.levels[0]) / (how.levels[1] - how.levels[0])).astype(
            np.float32
        )
        self.clipped += rows[(np.abs(values - 0.5) > 1).mean((1, 2, 3)) > 0.1].tolist()
        values = values.clip(0, 1)
        if block.alpha is not None:
            behind = np.array(ImageColor.getrgb(how.background)[:3], np.float32) / 255
            values = behind + (values - behind) * (block.alpha / np.float32(255))
        return (
            (values * _LUMA.T).sum(3, keepdims=True) if values.shape[3] > how.channels else values
        )

    def _fill(self, pixels: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
        how, flat = self.preprocessing, values.reshape(len(values), -1)
        self.blank += rows[
            (flat[:, values.shape[3] :] == flat[:, : -values.shape[3]]).all(1)
        ].tolist()
        if how.crop_pct == 1 and values.shape[1:3] == how.size and values.shape[3] <= how.channels:
            pixels[:] = values.transpose(0, 3, 1, 2)
            return
        for index, image in enumerate(values):
            try:
                pixels[index] = (
                    _resized_floats(image, how) if how.levels else to_pixels(to_picture(image), how)
                )
            except DamagedImageError as error:
                name = self.data.names[rows[index]]
                raise DamagedImageError(f"{name}: {error}", name) from None

    def warn(self) -> None:
        for rows, what in (
            (self.blank, "are blank (one colour)"),
            (self.clipped, "lie far outside the training images' range, and are clipped"),
        ):
            if rows:
                names = some(self.data.names[row] for row in rows)
                warnings.warn(
                    f"{len(rows)} image(s) of {self.data.title} {what}: {names}.", stacklevel=3
                )
        if 0 < self.brightest - self.darkest <= 16:
            warnings.warn(
                f"Images of {self.data.title} are nearly black or flat to this model (all within 16 of 255 levels); "
                "if they use only part of their bit depth, rescale them, or fit a model on them.",
                stacklevel=3,
            )


def decode(data: Dataset, rows: Rows, preprocessing: Preprocessing, *, warn: bool = True) -> Tensor:
    """The chosen images as N×C×H×W: float32 in 0..1 if `preprocessing` has levels, else bytes.

    `warn=False` is for images that another call names if they are blank.
    """
    decoder = _Decoder(data, preprocessing)
    pixels = decoder(rows)
    if warn:
        decoder.warn()
    return pixels


def batch_size(input_size: Sequence[int]) -> int:
    """An inference batch whose maps stay in the processor's cache, whatever the image size."""
    return max(4, min(256, 150_000 // math.prod(input_size[1:])))


def stream(data: Dataset, rows: Rows, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """`decode`, a batch at a time, with one warning for all batches."""
    step, decoder = batch_size(preprocessing.input_size), _Decoder(data, preprocessing)
    for start in range(0, len(rows), step):
        pixels = decoder(rows[start : start + step])
        if start + step >= len(
            rows
        ):  # Before the last batch, since a caller may not ask for one more.
            decoder.warn()
        yield pixels


def to_floats(images: Tensor) -> Tensor:
    """Bytes to floats in 0..1; floats pass."""
    return images.float() / 255 if images.dtype == torch.uint8 else images


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Bytes, or floats in 0..1, to the model's input."""
    images = to_floats(images)
    low, high = preprocessing.value_range
    if (low, high) != (0, 1):
        images = images * (high - low) + low
    mean, std = (
        images.new_tensor(values).view(-1, 1, 1)
        for values in (preprocessing.mean, preprocessing.std)
    )
    return (images - mean) / std
