"""How a user's pixels become a tensor, decided once from all the training images."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..contracts import PixelType, Preprocessing
from ..errors import HybridsError, some
from .dataset import Dataset
from .pixels import RawImages, in_unit_range

Levels = tuple[float, float]

# Images that span less of their type's range than this get levels of their own.
_FAIR_SHARE = 0.25
_HEADROOM = 0.1
# One image in this many may lie far out without moving the levels.
_ONE_ODD_IN = 50
_USUAL_WHITES = (1, 16, 255, 1023, 4095, 16383, 65535)
_BACKGROUNDS = {"white": 1.0, "black": 0.0, "#808080": 0.5}
# An image vanishes on a background that leaves less than this of its best contrast.
_FAINT = 0.15
_SIZE_SAMPLE = 200
# Bytes with fewer levels than this, such as masks, would lose thin lines if shrunk as bytes.
_FEWEST_TO_SHRINK = 4

# The columns of a table of ranges. The inner two leave out a few dead or hot pixels.
_LOWEST, _LOW, _HIGH, _HIGHEST = range(4)
_ALL_BYTES = (0.0, 0.0, 255.0, 255.0)


@dataclass(frozen=True)
class ImageSpec:
    """What the training images are.

    Args:
        channels: 1 if every image is grey, whatever its file's mode; else 3.
        size: The median height and width.
        levels: The values of black and white. None for 8 bits, or floats in 0..1, that use a fair
            part of their range.
        pixel_type: What the values are, and so what `levels` counts in.
        background: The colour behind transparent pixels.
    """

    channels: int
    size: tuple[int, int]
    levels: Levels | None
    pixel_type: PixelType
    background: str

    def onto(self, preprocessing: Preprocessing) -> Preprocessing:
        """A model's preprocessing, reading values as these images need. Its input size stays."""
        return replace(
            preprocessing,
            levels=self.levels,
            levels_last=self._suits_timm(preprocessing.size),
            pixel_type=self.pixel_type,
            background=self.background,
        )

    def _suits_timm(self, input_size: tuple[int, int]) -> bool:
        """Whether the levels can wait until the bytes are resized, as in timm's transform."""
        if self.levels is None or self.pixel_type != "8-bit":
            return False
        black, white = self.levels
        are_shrunk = any(side > wanted for side, wanted in zip(self.size, input_size, strict=True))
        return white - black >= _FEWEST_TO_SHRINK or not are_shrunk


class _Storage(NamedTuple):
    """How an image's values are stored. NumPy's default integers `may_be_bytes`."""

    pixel_type: PixelType
    white: float | None
    may_be_bytes: bool = False


_BYTES = _Storage("8-bit", 255)


def _storage_of(images: RawImages) -> _Storage:
    may_be_bytes = images.white is None and not images.from_file
    return _Storage(images.pixel_type, images.white, may_be_bytes)


def _has_colour(images: RawImages) -> bool:
    if images.values.shape[3] == 1:
        return False
    red, green, blue = np.moveaxis(images.values, 3, 0)
    differs = (red != green) | (red != blue)
    if images.alpha is not None:
        differs &= images.alpha[..., 0] > 0
    return bool(differs.any())


def _erased_on(images: RawImages, alpha: np.ndarray) -> np.ndarray:
    """For each background, how many of the images all but vanish on it."""
    opacity = alpha / np.float32(255)
    ink = images.values * (opacity / np.float32(images.white or 1))
    contrasts = []
    for shade in _BACKGROUNDS.values():
        shown = ink + shade * (1 - opacity)
        contrasts.append(np.ptp(shown, axis=(1, 2)).max(1))
    contrast = np.array(contrasts)
    return (contrast < _FAINT * contrast.max(0)).sum(1)


def _ranges(images: RawImages) -> np.ndarray:
    """N×4: each image's lowest, low, high and highest value."""
    count, height, width, channels = images.values.shape
    are_bytes = images.pixel_type == "8-bit"
    if are_bytes and images.alpha is not None:  # The background may be any shade.
        return np.tile(_ALL_BYTES, (count, 1))
    values = images.values.reshape(count, -1)
    pixels = height * width
    few = min(max(5, pixels // 500), pixels // 16) * channels
    last = values.shape[1] - 1
    ranks = np.tile([0, few, last - few, last], (count, 1))
    if are_bytes and count == 1:  # Counting a large image's values is sooner than sorting them.
        up_to = np.cumsum(Image.fromarray(values.reshape(height, -1)).histogram())
        return np.searchsorted(up_to, ranks, side="right").astype(float)
    ordered = np.sort(values, kind="stable" if are_bytes else None)  # A radix sort for bytes.
    if images.pixel_type == "integer" and images.white:
        # Stuck pixels sit at the ends of the range, and may be many.
        most_stuck = values.shape[1] // 16
        dead = (ordered == 0).sum(1)
        hot = (ordered == images.white).sum(1)
        ranks[:, _LOW] += np.where(dead <= most_stuck, dead, 0)
        ranks[:, _HIGH] -= np.where(hot <= most_stuck, hot, 0)
    return np.take_along_axis(ordered, ranks, 1).astype(float)


def _varied(ranges: np.ndarray) -> np.ndarray:
    """Without flat images, such as a dropped frame of zeros."""
    return ranges[ranges[:, _LOW] < ranges[:, _HIGH]]


def _common_range(ranges: np.ndarray, odd: int) -> Levels:
    """How low and how high the images reach, but for the `odd` furthest on each side."""
    return np.sort(ranges[:, _LOW])[odd], np.sort(ranges[:, _HIGH])[-1 - odd]


def _used_range(ranges: np.ndarray) -> Levels:
    """The range of the values, less what lies far out in a few pixels or in a few images."""
    varied = _varied(ranges)
    if 2 * len(varied) <= len(ranges):
        return float(ranges.min()), float(ranges.max())
    low, high = _common_range(varied, odd=len(varied) // _ONE_ODD_IN)
    near = ranges[(ranges >= 2 * low - high) & (ranges <= 2 * high - low)]
    return float(near.min()), float(near.max())


def _with_headroom(low: float, high: float) -> Levels:
    """Room for new images, but not past zero or past the white of a usual bit depth."""
    room = _HEADROOM * (high - low) or 1
    if not 0 <= low <= room:
        return low - room, high + room
    usual_white = min((white for white in _USUAL_WHITES if white >= high), default=np.inf)
    return 0.0, float(min(high + room, usual_white))


def _type_and_levels(ranges: np.ndarray, storage: _Storage) -> tuple[PixelType, Levels | None]:
    lowest = ranges.min()
    highest = ranges.max()
    if storage.may_be_bytes and lowest >= 0 and highest <= 255:
        storage = _BYTES
    white = storage.white
    if storage.pixel_type == "float" and not in_unit_range(lowest, highest):
        white = None
    low, high = _used_range(ranges)
    if not white or 0 < high - low < _FAIR_SHARE * white:
        return storage.pixel_type, _with_headroom(low, high)
    return storage.pixel_type, (0.0, float(white)) if storage.pixel_type == "integer" else None


def _median_size(sizes: np.ndarray) -> tuple[int, int]:
    height, width = np.median(sizes, axis=0).round().astype(int).tolist()
    return height, width


class _Survey:
    """The size, range and storage of each image. It decodes only those that may change the spec."""

    def __init__(self, data: Dataset, rows: np.ndarray) -> None:
        self.data = data
        self.rows = rows
        self.has_colour = False
        self.erased = np.zeros(len(_BACKGROUNDS), int)
        self.sizes = np.empty((len(rows), 2), np.int32)
        # An image that need not be measured counts as bytes that fill their range.
        self.ranges = np.tile(_ALL_BYTES, (len(rows), 1))
        self.storage_numbers = np.zeros(len(rows), int)
        self.storages = {_BYTES: 0}
        self._bytes_fill_range = False

        step = len(rows) // _ONE_ODD_IN + 4
        for start in range(0, len(rows), step):
            places = np.arange(start, min(start + step, len(rows)))
            if self._bytes_fill_range:
                self._measure(self._beyond_headers(places))
            else:
                self._measure(places)
                self._bytes_fill_range = self._is_settled(measured=start + step)

    def _is_settled(self, measured: int) -> bool:
        """Whether the bytes so far need no levels, whatever the other images hold."""
        are_bytes = self.storage_numbers[:measured] == self.storages[_BYTES]
        varied = _varied(self.ranges[:measured][are_bytes])
        odd = len(self.rows) // _ONE_ODD_IN
        if len(varied) <= odd:
            return False
        low, high = _common_range(varied, odd)
        return high - low >= _FAIR_SHARE * 255

    def _beyond_headers(self, places: np.ndarray) -> np.ndarray:
        """Takes what headers tell, and returns the places of the images that must be decoded."""
        harmless_channels = (1, 3) if self.has_colour else (1,)
        unknown = np.ones(len(places), bool)
        for index, header in enumerate(self.data.image.headers(self.rows[places])):
            if header and header.plain_channels in harmless_channels:
                self.sizes[places[index]] = header.size
                unknown[index] = False
        return places[unknown]

    def _measure(self, places: np.ndarray) -> None:
        done = 0
        for images in self.data.image.blocks(self.rows[places]):
            these = places[done : done + len(images.values)]
            done += len(these)
            storage = _storage_of(images)
            self.storage_numbers[these] = self.storages.setdefault(storage, len(self.storages))
            self.sizes[these] = images.values.shape[1:3]
            self.has_colour = self.has_colour or _has_colour(images)
            if storage != _BYTES or not self._bytes_fill_range:
                self.ranges[these] = _ranges(images)
            if images.alpha is not None:
                self.erased += _erased_on(images, images.alpha)

    def require_finite(self) -> None:
        broken = self.rows[~np.isfinite(self.ranges).all(1)]
        if len(broken):
            names = some([self.data.names[row] for row in broken[:100]])
            raise HybridsError(
                f"Images of {self.data.title} hold NaN or infinity ({names}); fill those pixels in."
            )

    def type_and_levels(self) -> tuple[PixelType, Levels | None]:
        """One reading that suits all the images, however they are stored."""
        readings = set()
        examples = []
        all_fill_range = True
        for storage, number in self.storages.items():
            places = np.flatnonzero(self.storage_numbers == number)
            if len(places):
                pixel_type, levels = _type_and_levels(self.ranges[places], storage)
                readings.add((pixel_type, levels))
                all_fill_range &= levels in (None, (0, storage.white))
                examples.append(self.data.names[self.rows[places[0]]])
        if len(readings) == 1:
            return readings.pop()
        if all_fill_range:
            return "8-bit", None  # Each type fills its range, so they can be told in one.
        raise HybridsError(
            f"{self.data.title} mixes pixel types whose ranges differ (as in {some(examples)}); "
            "save all alike."
        )


def _require_images(data: Dataset, rows: np.ndarray) -> None:
    if not len(rows):
        raise HybridsError(f"{data.title} has no images to learn from.")


def usual_size(data: Dataset, rows: np.ndarray) -> tuple[int, int]:
    """The median height and width of a fixed sample of these images, mostly from their headers."""
    _require_images(data, rows)
    rows = np.asarray(rows)
    if len(rows) > _SIZE_SAMPLE:
        rows = np.sort(np.random.RandomState(0).choice(rows, _SIZE_SAMPLE, replace=False))
    return _median_size(data.image.sizes(rows))


def measure_spec(data: Dataset, rows: np.ndarray, background: str | None = None) -> ImageSpec:
    """The spec of these images. Without `background`, it is white unless that erases images."""
    _require_images(data, rows)
    survey = _Survey(data, np.asarray(rows))
    survey.require_finite()
    pixel_type, levels = survey.type_and_levels()
    if data.levels:
        usual_white = {"8-bit": 255, "float": 1}.get(pixel_type)
        black, white = data.levels
        levels = None if (black, white) == (0, usual_white) else (float(black), float(white))
    return ImageSpec(
        channels=3 if survey.has_colour else 1,
        size=_median_size(survey.sizes),
        levels=levels,
        pixel_type=pixel_type,
        background=background or list(_BACKGROUNDS)[survey.erased.argmin()],
    )
