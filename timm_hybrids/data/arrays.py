"""Arrays of images as a Dataset, whichever file they came from."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import HybridsError, first_line
from .dataset import MAX_PIXELS, Dataset, require_rows
from .images import ImageFiles
from .labels import as_groups, as_texts, with_class_names
from .pixels import Block, ImageSource

_BLOCK_VALUES = 2**20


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
        raise HybridsError(
            f"Cannot read {path}: it is damaged, or too large for the memory that is free."
        ) from error
    except Exception as error:
        raise HybridsError(
            f"Cannot read {path}: {first_line(error)}; get it again, or save it anew."
        ) from error


def _channels_last(images: np.ndarray, what: str) -> np.ndarray:
    shape = "×".join(map(str, images.shape))
    if images.ndim not in (3, 4) or not images.size:
        raise HybridsError(
            f"{what} has shape {shape}; expected N×H×W, N×C×H×W or N×H×W×C, with N above 0."
        )
    if images.ndim == 3:
        if images.shape[2] <= 4:
            raise HybridsError(
                f"{what} has shape {shape}, which looks like one H×W×C image; add a first axis."
            )
        return images[..., None]
    first, last = images.shape[1] <= 4 and images.shape[3] > 1, images.shape[3] <= 4
    if first == last:
        raise HybridsError(
            f"{what} has shape {shape}; exactly one of axes 1 and 3 must be the 1 to 4 channels."
        )
    return images.transpose(0, 2, 3, 1) if first else images


def _type_white(dtype: np.dtype) -> float | None:
    return (
        1
        if dtype.kind in "bf"
        else {("u", 1): 255, ("u", 2): 65535}.get((dtype.kind, dtype.itemsize))
    )


def _pictures(images: np.ndarray, what: str) -> np.ndarray:
    """N×H×W×C with 1 or 3 channels. An array does not say whether a further band is opacity or a measurement."""
    images = _channels_last(images, what)
    if images.dtype.kind not in "buif":
        raise HybridsError(f"{what} holds {images.dtype}; use an integer or float type.")
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise HybridsError(
            f"The images of {what} are over the limit of {MAX_PIXELS:,} pixels; shrink them."
        )
    if images.shape[3] in (1, 3):
        return images
    if images[..., -1].min() == images[..., -1].max() == (_type_white(images.dtype) or 255):
        return images[..., :-1]
    raise HybridsError(
        f"{what} has {images.shape[3]} bands, and images have 1 or 3; choose that many, or, if the last is "
        "transparency, pass Pillow images or PNG files."
    )


@dataclass(frozen=True)
class ArrayImages(ImageSource):
    """The images of a Dataset, from N×H×W×C arrays that begin at the rows `starts`."""

    arrays: Sequence[np.ndarray]
    starts: np.ndarray

    @cached_property
    def _maybe_bytes(self) -> bool:
        return all(
            _type_white(array.dtype) == 65535 and array.max() <= 255 for array in self.arrays
        )

    def blocks(self, rows: np.ndarray) -> Iterator[Block]:
        parts = np.searchsorted(self.starts, rows, side="right") - 1
        for first, end in pairwise([*np.flatnonzero(np.diff(parts, prepend=-1)), len(rows)]):
            array, own = self.arrays[parts[first]], rows[first:end] - self.starts[parts[first]]
            step = max(1, _BLOCK_VALUES // array[0].size)
            for start in range(0, len(own), step):
                values = array[own[start : start + step]]
                values = values * np.uint8(255) if values.dtype == bool else values
                yield Block(values, _type_white(values.dtype), maybe_bytes=self._maybe_bytes)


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


@dataclass(frozen=True)
class _Positions(Sequence[str]):
    """The names 0, 1, 2 and so on, made when asked for: as texts, millions would outweigh their images."""

    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return _Positions(self.rows[index]) if isinstance(index, slice) else str(self.rows[index])


def _images(title: str, parts: Sequence[Part], names: Sequence[str]) -> ArrayImages | ImageFiles:
    arrays = [
        _pictures(part.images, title) for part in parts if isinstance(part.images, np.ndarray)
    ]
    if not arrays:
        return ImageFiles([file for part in parts for file in part.images], names)
    return ArrayImages(arrays, np.cumsum([0, *map(len, arrays)]))


def from_arrays(title: str, parts: Sequence[Part]) -> Dataset:
    """The parts one after another. An image's name is its position."""
    total = sum(len(part.images) for part in parts)
    require_rows(total, title)
    names, grouped = _Positions(range(total)), any(part.groups is not None for part in parts)
    image = _images(title, parts, names)
    labels: list[str | None] = []
    splits: list[str | None] = []
    groups: list[str] = []
    types, order = set(), []
    for part in parts:
        count, start = len(part.images), len(splits)
        splits += (
            [part.split] * count
            if part.split is None or isinstance(part.split, str)
            else part.split
        )
        if part.groups is not None:
            groups += as_groups(part.groups, count, f"The groups of {title}")
        elif grouped:
            groups += (f"image {row}" for row in range(start, start + count))
        if part.labels is None:
            labels += [None] * count
            continue
        texts, label_type = as_texts(part.labels, count, f"The labels of {title}")
        if part.class_names is not None:
            texts, label_type, classes = with_class_names(
                texts, label_type, part.class_names, title
            )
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
        groups=groups if grouped else None,
        class_order=list(dict.fromkeys([*order, *filter(None, labels)])) if order else None,
        label_type="integer" if types == {"integer"} else "text",
    )
