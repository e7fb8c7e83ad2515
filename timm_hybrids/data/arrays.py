"""Arrays of images as a Dataset, whichever file they came from."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import HybridsError, first_line, some
from .dataset import MAX_PIXELS, Dataset, require_rows
from .images import ImageFiles, flatten, require_unit_range, to_bytes
from .labels import as_groups, as_texts, with_class_names


@dataclass
class Part:
    """Some of a data set's images: an array, or encoded files. `split` is one name for all, or one for each."""

    images: np.ndarray | list[bytes]
    labels: Any = None
    split: str | Sequence[str] | None = None
    groups: Any = None
    class_names: Any = None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Around a library's parser, which may raise anything on a damaged file."""
    try:
        yield
    except HybridsError:
        raise
    except MemoryError as error:
        raise HybridsError(f"Cannot read {path}: it is damaged, or too large for the memory that is free.") from error
    except Exception as error:
        # numpy's own message would advise unpickling.
        reason = "it holds Python objects or is no array file" if "pickle" in str(error) else first_line(error)
        raise HybridsError(f"Cannot read {path}: {reason}; get it again, or save it as plain arrays.") from error


def _channels_last(images: np.ndarray, what: str) -> np.ndarray:
    shape = "×".join(map(str, images.shape))
    if images.ndim not in (3, 4) or not images.size:
        raise HybridsError(f"{what} has shape {shape}; expected N×H×W, N×C×H×W or N×H×W×C, with N above 0.")
    if images.ndim == 3:
        if images.shape[2] <= 4:
            raise HybridsError(f"{what} has shape {shape}, which looks like one H×W×C image; add a first axis.")
        return images[..., None]
    first, last = images.shape[1] <= 4, images.shape[3] <= 4
    if first == last:
        raise HybridsError(f"{what} has shape {shape}; exactly one of axes 1 and 3 must be the 1 to 4 channels.")
    return images.transpose(0, 2, 3, 1) if first else images


def _white(arrays: Sequence[np.ndarray], what: str) -> float:
    """The value that stands for white."""
    dtype = arrays[0].dtype
    kinds = {(array.dtype.kind, array.dtype.kind == "u" and array.itemsize == 2) for array in arrays}
    if dtype.kind not in "buif" or len(kinds) > 1:
        raise HybridsError(f"{what} holds {some({array.dtype for array in arrays})}; use one integer or float type.")
    low, high = float(np.min([array.min() for array in arrays])), float(np.max([array.max() for array in arrays]))
    if dtype.kind == "f":
        require_unit_range(low, high, what)
    if dtype.kind == "f" or (low >= 0 and high <= 1):
        return 1
    sixteen_bit = dtype.kind == "u" and dtype.itemsize == 2
    if low < 0 or (high > 255) != sixteen_bit:
        raise HybridsError(
            f"{what} holds {dtype} from {low:.0f} to {high:.0f}, so white is ambiguous; save it as uint8 (white 255), "
            "uint16 (white 65535) or floats in 0..1."
        )
    return 65535 if sixteen_bit else 255


@dataclass(frozen=True)
class ArrayImages:
    """The images of a Dataset, from N×H×W×C arrays that begin at the rows `starts`."""

    arrays: Sequence[np.ndarray]
    starts: Sequence[int]
    white: float

    def _bytes(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self.white == 255 and pixels.dtype == np.uint8 else to_bytes(pixels, self.white)

    def __call__(self, index: int, background: str) -> Image.Image:
        part = bisect_right(self.starts, index) - 1
        pixels = self._bytes(self.arrays[part][index - self.starts[part]])
        return flatten(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), background)

    def shape(self) -> tuple[int, ...] | None:
        """H×W×C, if all images share it."""
        shapes = {array.shape[1:] for array in self.arrays}
        return shapes.pop() if len(shapes) == 1 else None

    def take(self, rows: np.ndarray) -> np.ndarray:
        """N×H×W×C bytes, of images that share one shape."""
        pixels = np.empty((len(rows), *self.arrays[0].shape[1:]), np.uint8)
        parts = np.searchsorted(self.starts, rows, side="right") - 1
        for part in np.unique(parts):
            pixels[parts == part] = self._bytes(self.arrays[part][rows[parts == part] - self.starts[part]])
        return pixels


def square_images(rows: np.ndarray, what: str) -> np.ndarray:
    """Flat rows of square grey images as N×H×W."""
    side = math.isqrt(rows.shape[1])
    if side * side != rows.shape[1] or side <= 4:
        raise HybridsError(
            f"{what} has rows of {rows.shape[1]} values, which are no square grey images; "
            "expected N×H×W, N×C×H×W or N×H×W×C."
        )
    return rows.reshape(len(rows), side, side)


def unflattened(images: np.ndarray, what: str, labelled: bool) -> np.ndarray:
    """In a file, two axes are flat rows."""
    if not images.ndim:
        raise HybridsError(f"{what} holds one value; expected N×H×W images.")
    if images.ndim != 2:
        return images
    squares = square_images(images, what)
    if not labelled and images.shape[0] == images.shape[1]:
        message = f"{what} is read as {len(images)} flat rows; if it is one image, save it as array[None]."
        warnings.warn(message, stacklevel=2)
    return squares


def _images(title: str, parts: Sequence[Part], names: Sequence[str]) -> ArrayImages | ImageFiles:
    arrays = [_channels_last(part.images, title) for part in parts if isinstance(part.images, np.ndarray)]
    if not arrays:
        return ImageFiles([file for part in parts for file in part.images], names)
    if any(array.shape[1] * array.shape[2] > MAX_PIXELS for array in arrays):
        raise HybridsError(f"The images of {title} are over the limit of {MAX_PIXELS:,} pixels; shrink them.")
    return ArrayImages(arrays, [0, *accumulate(map(len, arrays))], _white(arrays, title))


def from_arrays(title: str, parts: Sequence[Part], class_names: Sequence[str] | None = None) -> Dataset:
    """The parts one after another. An image's name is its position."""
    total = sum(len(part.images) for part in parts)
    require_rows(total, title)
    names = [str(index) for index in range(total)]
    image = _images(title, parts, names)
    labels: list[str | None] = []
    splits: list[str | None] = []
    groups: list[str] = []
    types, order = set(), []
    for part in parts:
        count, start = len(part.images), len(splits)
        splits += [part.split] * count if part.split is None or isinstance(part.split, str) else part.split
        if part.groups is None:
            groups += (f"image {name}" for name in names[start : start + count])
        else:
            groups += as_groups(part.groups, count, f"The groups of {title}")
        texts, label_type = as_texts(
            [None] * count if part.labels is None else part.labels, count, f"The labels of {title}"
        )
        if (listed := part.class_names if class_names is None else class_names) is not None:
            texts, label_type, classes = with_class_names(texts, label_type, listed, title)
            order += classes
        labels += texts
        if any(texts):
            types.add(label_type)
    return Dataset(
        title,
        names,
        image,
        labels,
        splits,
        groups=groups if any(part.groups is not None for part in parts) else None,
        class_order=list(dict.fromkeys([*order, *filter(None, labels)])) if order else None,
        label_type="integer" if types == {"integer"} else "text",
    )
