"""Arrays of images as a Dataset, whichever file they came from."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..contracts import LabelType
from ..errors import HybridsError, first_line
from .dataset import MAX_PIXELS, Dataset, require_rows
from .images import ImageFiles
from .labels import as_groups, as_texts, with_class_names
from .pixels import ImageSource, RawImages

_VALUES_AT_A_TIME = 2**20
# An axis up to this long holds channels, and a longer one pixels.
_MOST_CHANNELS = 4


@dataclass
class Part:
    """Some of a data set's images, with what is known of them.

    Args:
        images: An array, or encoded files.
        labels: One for each image.
        split: One name for all, or one for each.
        groups: One for each image.
        class_names: What whole-number labels are positions in.
    """

    images: np.ndarray | list[bytes]
    labels: np.ndarray | Sequence[object] | None = None
    split: str | Sequence[str] | None = None
    groups: np.ndarray | Sequence[object] | None = None
    class_names: np.ndarray | Sequence[str] | None = None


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


def _is_one_frame(part: Part) -> bool:
    """H×W×3 or H×W×4 with nothing said of each row. No grey images are so narrow."""
    if not isinstance(part.images, np.ndarray) or part.images.ndim != 3:
        return False
    height, width, channels = part.images.shape
    has_one_split = part.split is None or isinstance(part.split, str)
    is_bare = part.labels is None and part.groups is None and has_one_split
    return is_bare and channels in (3, 4) and min(height, width) > _MOST_CHANNELS


def _channels_last(images: np.ndarray, what: str) -> np.ndarray:
    shape = "×".join(map(str, images.shape))
    if images.ndim not in (3, 4) or not images.size:
        raise HybridsError(
            f"{what} has shape {shape}; expected N×H×W, N×C×H×W or N×H×W×C, with N above 0."
        )
    if images.ndim == 3:
        if images.shape[2] <= _MOST_CHANNELS:
            raise HybridsError(
                f"{what} has shape {shape}, which looks like one H×W×C image; add a first axis."
            )
        return images[..., None]
    channels_first = images.shape[1] <= _MOST_CHANNELS and images.shape[3] > 1
    channels_last = images.shape[3] <= _MOST_CHANNELS
    if channels_first == channels_last:
        raise HybridsError(
            f"{what} has shape {shape}; exactly one of axes 1 and 3 must be the 1 to 4 channels."
        )
    return images.transpose(0, 2, 3, 1) if channels_first else images


def _white_of(dtype: np.dtype) -> float | None:
    """None for integers that tell nothing of the depth, such as NumPy's default."""
    if dtype.kind in "bf":
        return 1
    return {("u", 1): 255, ("u", 2): 65535}.get((dtype.kind, dtype.itemsize))


def _grey_or_rgb(images: np.ndarray, what: str) -> np.ndarray:
    """N×H×W×C with 1 or 3 channels."""
    images = _channels_last(images, what)
    _, height, width, bands = images.shape
    if images.dtype.kind not in "buif":
        raise HybridsError(f"{what} holds {images.dtype}; use an integer or float type.")
    if height * width > MAX_PIXELS:
        raise HybridsError(
            f"The images of {what} are over the limit of {MAX_PIXELS:,} pixels; shrink them."
        )
    if bands in (1, 3):
        return images
    # An array does not say whether a further band is opacity or a measurement.
    last_band = images[..., -1]
    if last_band.min() == last_band.max() == (_white_of(images.dtype) or 255):
        return images[..., :-1]
    raise HybridsError(
        f"{what} has {bands} bands, and images have 1 or 3; choose that many, or, "
        "if the last is transparency, pass Pillow images or PNG files."
    )


@dataclass(frozen=True)
class ArrayImages(ImageSource):
    """The images of a Dataset, from N×H×W×C arrays that begin at the rows `starts`."""

    arrays: Sequence[np.ndarray]
    starts: np.ndarray

    @cached_property
    def _maybe_bytes(self) -> bool:
        return all(_white_of(array.dtype) == 65535 and array.max() <= 255 for array in self.arrays)

    def _array_numbers(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def blocks(self, rows: np.ndarray) -> Iterator[RawImages]:
        numbers = self._array_numbers(rows)
        changes = np.flatnonzero(np.diff(numbers, prepend=-1))
        for first, end in pairwise([*changes, len(rows)]):
            array = self.arrays[numbers[first]]
            positions = rows[first:end] - self.starts[numbers[first]]
            step = max(1, _VALUES_AT_A_TIME // array[0].size)
            for start in range(0, len(positions), step):
                yield self._take(array, positions[start : start + step])

    def _take(self, array: np.ndarray, positions: np.ndarray) -> RawImages:
        # A large image comes alone, and is not copied.
        values = array[positions[0]][None] if len(positions) == 1 else array[positions]
        if values.dtype == bool:
            values = values * np.uint8(255)
        return RawImages(values, _white_of(values.dtype), maybe_bytes=self._maybe_bytes)

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.array([array.shape[1:3] for array in self.arrays])[self._array_numbers(rows)]


def square_images(rows: np.ndarray, what: str) -> np.ndarray:
    """Flat rows of square grey images as N×H×W."""
    side = math.isqrt(rows.shape[1])
    if side * side != rows.shape[1] or side <= _MOST_CHANNELS:
        raise HybridsError(
            f"{what} has rows of {rows.shape[1]} values, which are no square grey images; "
            "expected N×H×W, N×C×H×W or N×H×W×C."
        )
    return rows.reshape(len(rows), side, side)


def unflattened(images: np.ndarray, what: str, labelled: bool) -> np.ndarray:
    """In a file, two axes are flat rows, unless they could as well be one square image."""
    if not images.ndim:
        raise HybridsError(f"{what} holds one value; expected N×H×W images.")
    if images.ndim != 2:
        return images
    squares = square_images(images, what)
    if not labelled and images.shape[0] == images.shape[1]:
        raise HybridsError(
            f"{what} could be one image or {len(images)} flat rows; "
            "save one image as array[None], or the rows as N×H×W."
        )
    return squares


@dataclass(frozen=True)
class _Positions(Sequence[str]):
    """The names 0, 1, 2 and so on, made when asked for. Millions would outweigh their images."""

    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice) -> Any:
        return _Positions(self.rows[index]) if isinstance(index, slice) else str(self.rows[index])


def _source(title: str, parts: Sequence[Part], names: Sequence[str]) -> ArrayImages | ImageFiles:
    arrays = [part.images for part in parts if isinstance(part.images, np.ndarray)]
    if not arrays:
        return ImageFiles([file for part in parts for file in part.images], names)
    arrays = [_grey_or_rgb(array, title) for array in arrays]
    return ArrayImages(arrays, starts=np.cumsum([0, *map(len, arrays)]))


def _splits(parts: Sequence[Part]) -> list[str | None]:
    splits: list[str | None] = []
    for part in parts:
        if part.split is None or isinstance(part.split, str):
            splits += [part.split] * len(part.images)
        else:
            splits += part.split
    return splits


def _groups(title: str, parts: Sequence[Part]) -> list[str] | None:
    """Beside parts with groups, each other image is a group of its own."""
    if all(part.groups is None for part in parts):
        return None
    groups: list[str] = []
    for part in parts:
        count = len(part.images)
        if part.groups is None:
            groups += [f"image {row}" for row in range(len(groups), len(groups) + count)]
        else:
            groups += as_groups(part.groups, count, f"The groups of {title}")
    return groups


def _labels(
    title: str, parts: Sequence[Part]
) -> tuple[list[str | None], LabelType, list[str] | None]:
    """Each image's label, their type, and the order of the classes if the parts state one."""
    labels: list[str | None] = []
    label_types = set()
    stated_classes = []
    for part in parts:
        if part.labels is None:
            labels += [None] * len(part.images)
            continue
        texts, label_type = as_texts(part.labels, len(part.images), f"The labels of {title}")
        if part.class_names is not None:
            texts, label_type, classes = with_class_names(
                texts, label_type, part.class_names, title
            )
            stated_classes += classes
        labels += texts
        if any(texts):
            label_types.add(label_type)
    class_order = None
    if stated_classes:
        class_order = list(dict.fromkeys([*stated_classes, *filter(None, labels)]))
    return labels, "integer" if label_types == {"integer"} else "text", class_order


def from_arrays(title: str, parts: Sequence[Part]) -> Dataset:
    """The parts one after another. An image's name is its position."""
    parts = [
        replace(part, images=np.asarray(part.images)[None]) if _is_one_frame(part) else part
        for part in parts
    ]
    total = sum(len(part.images) for part in parts)
    require_rows(total, title)
    names = _Positions(range(total))
    source = _source(title, parts, names)
    labels, label_type, class_order = _labels(title, parts)
    return Dataset(
        title=title,
        names=names,
        image=source,
        labels=labels,
        splits=_splits(parts),
        groups=_groups(title, parts),
        class_order=class_order,
        label_type=label_type,
    )
