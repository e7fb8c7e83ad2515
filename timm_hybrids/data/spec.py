"""How a user's pixels become a tensor, decided once from all the training images."""

from dataclasses import dataclass, replace

import numpy as np

from ..contracts import PixelType, Preprocessing
from ..errors import HybridsError, some
from .dataset import Dataset
from .pixels import Block, in_unit_range

# Images that span less of their type's range than this get levels of their own.
_FAIR_SHARE = 0.25
_HEADROOM = 0.1
_USUAL_WHITES = (1, 16, 255, 1023, 4095, 16383, 65535)
_BACKGROUNDS = {"white": 1.0, "black": 0.0, "#808080": 0.5}


@dataclass(frozen=True)
class ImageSpec:
    """What the training images are.

    Args:
        channels: 1 if every image is grey, whatever its file's mode; else 3.
        size: The median height and width.
        levels: The values of black and white; None for 8 bits, or floats in 0..1, that use a fair part of their range.
        pixel_type: What the values are, and so what `levels` counts in.
        background: The colour behind transparent pixels.
    """

    channels: int
    size: tuple[int, int]
    levels: tuple[float, float] | None
    pixel_type: PixelType
    background: str

    def onto(self, preprocessing: Preprocessing) -> Preprocessing:
        """A model's preprocessing, reading pixel values as these images need. Its channels and size stay."""
        return replace(
            preprocessing,
            levels=self.levels,
            pixel_type=self.pixel_type,
            background=self.background,
        )


def _has_colour(block: Block) -> bool:
    if block.values.shape[3] == 1:
        return False
    differs = block.values[..., 1:] != block.values[..., :1]
    return bool((differs if block.alpha is None else differs & (block.alpha > 0)).any())


def _erased_on(block: Block, alpha: np.ndarray) -> np.ndarray:
    """For each background, how many of the images all but vanish on it."""
    values, opacity = block.values / (block.white or 1), alpha / 255
    shown = [values * opacity + shade * (1 - opacity) for shade in _BACKGROUNDS.values()]
    contrast = np.array([np.ptp(images, axis=(1, 2)).max(1) for images in shown])
    return (contrast < 0.15 * contrast.max(0)).sum(1)


def _ranges(block: Block) -> np.ndarray:
    """N×4: each image's lowest value, its lowest and highest but for a few dead or hot pixels, and its highest."""
    if block.alpha is not None and block.pixel_type == "8-bit":  # The background may be any shade.
        return np.tile([0.0, 0, 255, 255], (len(block.values), 1))
    values = block.values.reshape(len(block.values), -1)
    pixels = values.shape[1] // block.values.shape[3]
    few = min(max(5, pixels // 500), pixels // 16) * block.values.shape[3]
    ordered = np.sort(
        values, kind="stable" if values.itemsize == 1 else None
    )  # For bytes, that is a radix sort.
    places = np.tile([0, few, -1 - few, -1], (len(ordered), 1))
    if (
        block.pixel_type == "integer" and block.white
    ):  # Stuck pixels sit at the ends of the range, and may be many.
        stuck = np.stack([(ordered == end).sum(1) for end in (0, block.white)], 1)
        places[:, 1:3] += np.where(stuck <= ordered.shape[1] // 16, stuck, 0) * [1, -1]
    return np.take_along_axis(ordered, places, 1).astype(float)


def _used_range(ranges: np.ndarray) -> tuple[float, float]:
    """The range of the values, less what lies far out in a few pixels or in one image of fifty."""
    lowest, highest = ranges[:, 0].min(), ranges[:, 3].max()
    varied = ranges[ranges[:, 1] < ranges[:, 2]]  # A dropped frame is all zeros.
    if 2 * len(varied) <= len(ranges):
        return float(lowest), float(highest)
    odd = len(varied) // 50
    low, high = np.sort(varied[:, 1])[odd], np.sort(varied[:, 2])[-1 - odd]
    near = ranges[(ranges >= 2 * low - high) & (ranges <= 2 * high - low)]
    return float(near.min()), float(near.max())


def _with_headroom(low: float, high: float) -> tuple[float, float]:
    """Room for new images, but not past zero or past the white of a usual bit depth."""
    room = _HEADROOM * (high - low) or 1
    if not 0 <= low <= room:
        return low - room, high + room
    return 0.0, float(
        min(high + room, *(white for white in (*_USUAL_WHITES, np.inf) if white >= high))
    )


def _levels(
    ranges: np.ndarray, pixel_type: PixelType, white: float | None
) -> tuple[PixelType, tuple[float, float] | None]:
    lowest, highest = ranges[:, 0].min(), ranges[:, 3].max()
    if white is None and lowest >= 0 and highest <= 255:  # NumPy's default integers, holding bytes.
        pixel_type, white = "8-bit", 255
    if pixel_type == "float" and not in_unit_range(lowest, highest):
        white = None
    low, high = _used_range(ranges)
    if white and (high - low >= _FAIR_SHARE * white or high == low):
        return pixel_type, (0.0, float(white)) if pixel_type == "integer" else None
    return pixel_type, _with_headroom(low, high)


def measure_spec(data: Dataset, rows: np.ndarray, background: str | None = None) -> ImageSpec:
    """Reads each of these images once. Without `background`, it is white unless that erases images."""
    if not len(rows):
        raise HybridsError(f"{data.title} has no images to learn from.")
    colour, erased, sizes, start = (
        False,
        np.zeros(len(_BACKGROUNDS), int),
        np.empty((len(rows), 2), np.int32),
        0,
    )
    ranges, kinds = np.empty((len(rows), 4)), np.empty(len(rows), np.int8)
    types: dict[tuple[PixelType, float | None], int] = {}
    for block in data.image.blocks(np.asarray(rows)):
        part = slice(start, start := start + len(block.values))
        colour = colour or _has_colour(block)
        sizes[part], ranges[part] = block.values.shape[1:3], _ranges(block)
        from_file = (
            block.white is None and block.from_file
        )  # Such integers are never taken for bytes.
        kinds[part] = types.setdefault(
            (block.pixel_type, 0 if from_file else block.white), len(types)
        )
        if block.alpha is not None:
            erased += _erased_on(block, block.alpha)
    if len(broken := np.asarray(rows)[~np.isfinite(ranges).all(1)]):
        names = some([data.names[row] for row in broken[:100]])
        raise HybridsError(
            f"Images of {data.title} hold NaN or infinity ({names}); fill those pixels in."
        )
    found = {
        _levels(ranges[kinds == kind] if len(types) > 1 else ranges, *key)
        for key, kind in types.items()
    }
    if len(found) > 1 and all(levels in (None, (0, 65535)) for _, levels in found):
        found = {("8-bit", None)}  # Each type fills its range, so they can be told in one.
    if len(found) > 1:
        examples = some(data.names[rows[np.argmax(kinds == kind)]] for kind in types.values())
        raise HybridsError(
            f"{data.title} mixes pixel types whose ranges differ (as in {examples}); save all alike."
        )
    (pixel_type, levels), (height, width) = (
        found.pop(),
        np.median(sizes, axis=0).round().astype(int).tolist(),
    )
    if data.levels:
        usual = data.levels == (0, {"8-bit": 255, "float": 1}.get(pixel_type))
        levels = None if usual else (float(data.levels[0]), float(data.levels[1]))
    background = background or list(_BACKGROUNDS)[erased.argmin()]
    return ImageSpec(3 if colour else 1, (height, width), levels, pixel_type, background)
