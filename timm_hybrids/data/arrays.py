"""Arrays of images: .npy, .npz and IDX files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import HybridsError, first_line, some
from .dataset import MAX_PIXELS, Dataset, nfc, require_memory, standard_split
from .images import flatten, require_unit_range, to_bytes
from .metadata import GROUP_COLUMNS, read_metadata

_IDX_IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")
_IMAGE_KEYS, _LABEL_KEYS = ("images", "image", "x", "data", "arr_0"), ("labels", "label", "y", "target", "targets")


@dataclass
class Part:
    images: np.ndarray
    labels: np.ndarray | None = None
    split: str | None = None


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
    if dtype.kind not in "buif" or any(array.dtype.kind != dtype.kind for array in arrays):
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


def _texts(values: np.ndarray, count: int, what: str) -> list[str]:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.shape != (count,):
        raise HybridsError(f"{what} has shape {values.shape} for {count} images; give one value each, not one-hot.")
    if values.dtype.kind == "f":
        if not np.isfinite(values).all() or (values != values.round()).any():
            raise HybridsError(f"{what} holds fractions or NaN; use whole numbers or names.")
        values = values.astype(np.int64)
    return [nfc(value.decode() if isinstance(value, bytes) else str(value)) for value in values.tolist()]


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
            "reshape them to N×H×W, N×C×H×W or N×H×W×C."
        )
    return rows.reshape(len(rows), side, side)


def from_arrays(title: str, parts: Sequence[Part], class_names: Sequence[str] | None = None) -> Dataset:
    arrays = [_channels_last(part.images, title) for part in parts]
    if any(array.shape[1] * array.shape[2] > MAX_PIXELS for array in arrays):
        raise HybridsError(f"The images of {title} are over the limit of {MAX_PIXELS:,} pixels; shrink them.")
    starts = [0, *accumulate(map(len, arrays))]
    image = ArrayImages(arrays, starts, _white(arrays, title))

    labels: list[str | None] = []
    for part in parts:
        count = len(part.images)
        labels += [None] * count if part.labels is None else _texts(part.labels, count, f"The labels of {title}")
    if class_names is not None:
        by_number: dict[str | None, str | None] = {None: None, **{name: name for name in class_names}}
        by_number |= {str(number): name for number, name in enumerate(class_names)}
        if strays := set(labels) - set(by_number):
            raise HybridsError(
                f"{title} has {len(class_names)} class names, but labels {some(sorted(map(str, strays)))}."
            )
        labels = [by_number[label] for label in labels]
    splits = [part.split for part in parts for _ in range(len(part.images))]
    data = Dataset(title, [str(index) for index in range(starts[-1])], image, labels, splits, class_order=class_names)
    kinds = {part.labels.dtype.kind for part in parts if part.labels is not None}
    if kinds and kinds <= set("iuf") and class_names is None:
        data.label_type = "integer"
    return data


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except HybridsError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, struct.error) as error:
        # numpy's own message would advise unpickling.
        reason = "it holds Python objects or is no array file" if "pickle" in str(error) else first_line(error)
        raise HybridsError(f"Cannot read {path}: {reason}; save it again as a plain numeric array.") from error


def read_npy(path: Path, group: str | None) -> Dataset:
    with _reading(path):
        images = np.lib.format.open_memmap(path, mode="r")
    data, table = from_arrays(path.name, [Part(np.asarray(images))]), path.with_name("metadata.csv")
    data.sources = (path, table)
    if path.name != "images.npy" or not table.is_file():
        return data
    rows = read_metadata(table, len(data), group)
    title = path.resolve().parent.name
    return replace(data, title=title, labels=rows.labels, splits=rows.splits or data.splits, groups=rows.groups)


def _first(names: Sequence[str], find: Callable[[str], np.ndarray | None]) -> np.ndarray | None:
    return next((array for array in map(find, names) if array is not None), None)


def read_npz(path: Path, group: str | None) -> Dataset:
    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            require_memory(sum(member.file_size for member in archive.infolist()), str(path))
        with np.load(path, allow_pickle=False) as stored:
            arrays = {key.lower(): stored[key] for key in stored.files}

    # x_train and train_images both become ("train", kind).
    table: dict[str | None, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        split, kind = None, key
        for name in (*_IMAGE_KEYS, *_LABEL_KEYS):
            if match := re.fullmatch(f"{name}_(.+)|(.+)_{name}", key):
                split, kind = match[1] or match[2], name
        table.setdefault(split and (standard_split(split) or split), {})[kind] = array
    parts = [
        Part(images, _first((*_LABEL_KEYS, "arr_1"), found.get), split)
        for split, found in table.items()
        if (images := _first(_IMAGE_KEYS, found.get)) is not None
    ]
    if not parts:
        raise HybridsError(f"{path} has {some(arrays)}; name the arrays images and labels, or x_train and y_train.")
    names = _first(("class_names", "classes", "label_names", "target_names"), arrays.get)
    class_names = None if names is None or names.dtype.kind not in "US" else _texts(names, names.size, "class_names")
    data = replace(from_arrays(path.name, parts, class_names), sources=(path,))
    if (splits := _first(("split", "splits"), arrays.get)) is not None:
        data.splits = [standard_split(split) or split for split in _texts(splits, len(data), f"split in {path}")]
    if (groups := _first((group.lower(),) if group else ("groups", *GROUP_COLUMNS), arrays.get)) is not None:
        data.groups = _texts(groups, len(data), f"The groups of {path}")
    return data


def _idx(path: Path) -> np.ndarray:
    with _reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        zero, kind, rank = struct.unpack(">HBB", file.read(4))
        if (zero, kind) != (0, 8):
            raise HybridsError(f"{path} is no IDX file of unsigned bytes.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        require_memory(math.prod(shape), str(path))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def idx_files(path: Path) -> list[Path]:
    """The IDX image files at a path, training images first, and one of each packed and unpacked pair."""
    files = sorted(path.iterdir(), reverse=True) if path.is_dir() else [path]
    return list({match[1]: file for file in files if (match := _IDX_IMAGES.fullmatch(file.name))}.values())


def read_idx(title: str, files: Sequence[Path], class_names: Sequence[str] | None = None) -> Dataset:
    parts = []
    for file in files:
        labels = file.with_name(_IDX_IMAGES.sub(r"\1labels\2idx1-ubyte\3", file.name))
        prefix = _IDX_IMAGES.sub(r"\1", file.name).strip("-_.")
        split = (standard_split(re.split("[-_.]", prefix)[-1]) or prefix) if len(files) > 1 else None
        parts.append(Part(_idx(file), _idx(labels) if labels.is_file() else None, split))
    return replace(from_arrays(title, parts, class_names), sources=tuple(files))
