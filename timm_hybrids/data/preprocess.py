"""The one preprocessing path: black and white level, timm's own resize and crop, normalisation."""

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

from ..contracts import PixelType, Preprocessing
from ..errors import HybridsError, some
from .dataset import DamagedImageError, Dataset, require_memory
from .levels import (
    as_bytes,
    factors_or_refusal,
    on_unit_scale,
    require_within_levels,
    share_far_outside,
)
from .pixels import RawImages, to_picture

Rows = Sequence[int] | np.ndarray

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# An image is named if more of it than this lies far outside the levels.
_NOTABLE_SHARE = 0.1
# Images that span no more of the 255 levels than this are nearly flat.
_NEARLY_FLAT = 16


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
    mode = "L" if preprocessing.channels == 1 else "RGB"
    return _resized(image if image.mode == mode else image.convert(mode), preprocessing)


def _resized_floats(values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """H×W×C in 0..1 as C×H×W. Pillow resizes floats a channel at a time."""
    planes = []
    for channel, mean in enumerate(preprocessing.mean):
        one_channel = replace(preprocessing, channels=1, mean=(mean,), std=(1.0,))
        plane = values[..., min(channel, values.shape[2] - 1)]
        # timm pads on the scale of bytes.
        planes.append(_resized(Image.fromarray(255 * plane), one_channel))
    return (np.concatenate(planes) / 255).clip(0, 1)


def _resizes_bytes(preprocessing: Preprocessing) -> bool:
    """As timm's transform does. Otherwise the levels come first, and floats are resized."""
    return not preprocessing.levels or preprocessing.levels_last


def _are_blank(values: np.ndarray) -> np.ndarray:
    """For each of N×H×W×C images, whether it has one colour."""
    corner = values[:, :1, :1]
    middle_row = values[:, values.shape[1] // 2, None]
    blank = (middle_row == corner).all((1, 2, 3))
    if blank.any():  # One row settles it for most images.
        blank &= (values == corner).all((1, 2, 3))
    return blank


@dataclass
class _Decoder:
    """Decodes batches of one data set, and keeps what is odd about them for the end."""

    data: Dataset
    preprocessing: Preprocessing
    refuse_clipped: bool
    blank_rows: list[int] = field(default_factory=list)
    outlying_rows: list[int] = field(default_factory=list)
    darkest: float = math.inf
    brightest: float = -math.inf
    pixel_types: set[PixelType] = field(default_factory=set)
    decoded: int = 0

    def __call__(self, rows: Rows) -> Tensor:
        how = self.preprocessing
        rows = np.asarray(rows, int)
        if how.channels not in (1, 3):
            raise HybridsError(
                f"Images are read with 1 or 3 channels, but the model takes {how.channels}."
            )
        shape = (len(rows), *how.input_size)
        require_memory(math.prod(shape) * (4 if how.levels else 1), f"{len(rows)} decoded images")
        pixels = np.empty(shape, np.float32 if how.levels else np.uint8)
        done = 0
        for images in self._read(rows):
            count = len(images.values) if isinstance(images, RawImages) else 1
            part = slice(done, done + count)
            self._fill(pixels[part], images, rows[part])
            done += count
        self.decoded += len(rows)
        if len(rows):
            scale = 255 if how.levels else 1
            self.darkest = min(self.darkest, scale * float(pixels.min()))
            self.brightest = max(self.brightest, scale * float(pixels.max()))
        return torch.from_numpy(pixels)

    def _read(self, rows: np.ndarray) -> Iterator[Image.Image | RawImages]:
        if _resizes_bytes(self.preprocessing):
            return self.data.image.pictures_or_blocks(rows)
        return self.data.image.blocks(rows)

    def _fill(self, pixels: np.ndarray, images: Image.Image | RawImages, rows: np.ndarray) -> None:
        """Writes the images into their part of the batch."""
        how = self.preprocessing
        if isinstance(images, RawImages):
            self.pixel_types.add(images.pixel_type)
            values = self._values(images, rows)
            are_blank = _are_blank(images.values if images.alpha is None else values)
            self.blank_rows += rows[are_blank].tolist()
            self._resize_into(pixels, values, rows)
        else:
            self.pixel_types.add("8-bit")
            if images.getcolors(maxcolors=1):
                self.blank_rows.append(int(rows[0]))
            pixels[0] = self._resize(images, rows[0])
        if how.levels and _resizes_bytes(how):
            pixels[:] = on_unit_scale(pixels, 1, how.levels)
            self._note_outlying(pixels, rows)
            if how.clips:
                pixels.clip(0, 1, out=pixels)

    def _values(self, images: RawImages, rows: np.ndarray) -> np.ndarray:
        """N×H×W×C, ready to be resized."""
        factor = factors_or_refusal(self.data, rows, images, self.preprocessing)
        if _resizes_bytes(self.preprocessing):
            return self._as_bytes(images, factor)
        return self._as_floats(images, factor, rows)

    def _as_bytes(self, images: RawImages, factor: np.ndarray) -> np.ndarray:
        """N×H×W×C bytes, on the background."""
        values = as_bytes(images, factor)
        if images.alpha is None:
            return values
        pictures = zip(values, images.alpha, strict=True)
        background = self.preprocessing.background
        return np.array([to_picture(colours, alpha, background) for colours, alpha in pictures])

    def _as_floats(self, images: RawImages, factor: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """N×H×W×C in 0..1 between the levels, on the background."""
        how = self.preprocessing
        assert how.levels
        values = on_unit_scale(images.values, factor, how.levels)
        self._note_outlying(values, rows)
        values.clip(0, 1, out=values)
        if images.alpha is not None:
            behind = np.array(ImageColor.getrgb(how.background)[:3], np.float32) / 255
            values = behind + (values - behind) * (images.alpha / np.float32(255))
        if values.shape[3] > how.channels:
            values = (values * _LUMA).sum(3, keepdims=True)
        return values

    def _note_outlying(self, values: np.ndarray, rows: np.ndarray) -> None:
        shares = share_far_outside(values)
        if self.refuse_clipped:
            require_within_levels(self.data, rows, shares, self.preprocessing)
        self.outlying_rows += rows[shares > _NOTABLE_SHARE].tolist()

    def _resize_into(self, pixels: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
        how = self.preprocessing
        if how.crop_pct == 1 and values.shape[1:3] == how.size and values.shape[3] <= how.channels:
            pixels[:] = values.transpose(0, 3, 1, 2)
            return
        for index, image in enumerate(values):
            is_bytes = image.dtype == np.uint8
            pixels[index] = self._resize(to_picture(image) if is_bytes else image, rows[index])

    def _resize(self, image: Image.Image | np.ndarray, row: int) -> np.ndarray:
        """A picture, or H×W×C floats, as C×H×W of the model's size."""
        try:
            if isinstance(image, Image.Image):
                return to_pixels(image, self.preprocessing)
            return _resized_floats(image, self.preprocessing)
        except DamagedImageError as error:
            name = self.data.names[row]
            raise DamagedImageError(f"{name}: {error}", name) from None

    def _are_wiped_out(self, span: float) -> bool:
        """Whether the white that is usual for their type has left next to nothing of the images."""
        if self.preprocessing.pixel_type is not None or len(self.blank_rows) == self.decoded:
            return False
        if self.pixel_types == {"integer"}:
            return span <= _NEARLY_FLAT
        # Floats that were divided by 255 twice, which `check` reports and the others refuse.
        return self.refuse_clipped and self.pixel_types == {"float"} and span <= 1

    def report(self) -> None:
        """Refuses images that a guessed white has wiped out, and names those that are only odd."""
        title = self.data.title
        span = self.brightest - self.darkest
        if self._are_wiped_out(span):
            raise HybridsError(
                f"Images of {title} use too little of their type's range, so their white is "
                "ambiguous to this model; stretch them to 0..1, or fit a model on them."
            )
        for rows, what in (
            (self.blank_rows, "are blank (one colour)"),
            (self.outlying_rows, "lie far outside the training images' range"),
        ):
            if rows:
                names = some(self.data.names[row] for row in rows)
                warnings.warn(f"{len(rows)} image(s) of {title} {what}: {names}.", stacklevel=3)
        if 0 < span <= _NEARLY_FLAT:
            warnings.warn(
                f"Images of {title} are nearly black or flat: "
                f"all lie within {_NEARLY_FLAT} of this model's 255 levels.",
                stacklevel=3,
            )


def decode(
    data: Dataset,
    rows: Rows,
    preprocessing: Preprocessing,
    *,
    warn: bool = True,
    refuse_clipped: bool = False,
) -> Tensor:
    """The chosen images as N×C×H×W: bytes, or with levels float32 from 0 for black to 1 for white.

    Args:
        data: The images.
        rows: Which of them.
        preprocessing: How the model takes them.
        warn: False for images that another call names if they are odd.
        refuse_clipped: Refuse an image that lies mostly far outside the levels, and floats that
            all round to one level. A detector or `check` should report those, but a classifier
            has nothing left to go by.
    """
    decoder = _Decoder(data, preprocessing, refuse_clipped)
    pixels = decoder(rows)
    if warn:
        decoder.report()
    return pixels


def batch_size(input_size: Sequence[int]) -> int:
    """An inference batch whose maps stay in the processor's cache, whatever the image size."""
    return max(4, min(256, 150_000 // math.prod(input_size[1:])))


def stream(
    data: Dataset, rows: Rows, preprocessing: Preprocessing, *, refuse_clipped: bool = False
) -> Iterator[Tensor]:
    """`decode`, a batch at a time, with one warning for all batches."""
    step = batch_size(preprocessing.input_size)
    decoder = _Decoder(data, preprocessing, refuse_clipped)
    for start in range(0, len(rows), step):
        pixels = decoder(rows[start : start + step])
        # Before the last batch is given, since a caller may not ask for one more.
        if start + step >= len(rows):
            decoder.report()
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
    mean = images.new_tensor(preprocessing.mean).view(-1, 1, 1)
    std = images.new_tensor(preprocessing.std).view(-1, 1, 1)
    return (images - mean) / std
