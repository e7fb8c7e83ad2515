"""numpy's .npy and .npz files."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import HybridsError, some
from ..arrays import Part, reading, unflattened
from ..dataset import require_memory, require_rows, standard_split
from ..labels import as_groups
from .columns import GROUP_COLUMNS, Columns
from .rows import FEWEST_PIXELS

IMAGE_NAMES = ("images", "image", "imgs", "img", "x", "data")
LABEL_NAMES = ("labels", "label", "y", "target", "targets")
_CLASS_NAMES = ("class_names", "classes", "label_names", "target_names")
MAP_ABOVE = 2**28


def read_npy(path: Path) -> np.ndarray:
    """Only a large file stays mapped: Windows then cannot replace it, and on Unix it must not."""
    with reading(path):
        mapped = np.lib.format.open_memmap(path, mode="r")
        return np.asarray(mapped) if mapped.nbytes > MAP_ABOVE else np.array(mapped)


def _images_in(archive: zipfile.ZipFile, name: str) -> int:
    """From an array's header, the number of images that it could hold."""
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(member)
    if dtype.hasobject:
        raise HybridsError(
            f"{archive.filename} holds Python objects in {name}; save plain arrays of numbers or "
            "text."
        )
    return shape[0] if math.prod(shape[1:]) >= FEWEST_PIXELS or len(shape) > 2 else 0


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), zipfile.ZipFile(path) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()), str(path))
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        require_rows(sum(_images_in(archive, name) for name in names), str(path))
        arrays = {}
        for name in names:
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            arrays[name.removesuffix(".npy")] = array
        return arrays


def stored_labels(labels: np.ndarray | None) -> np.ndarray | None:
    """A column of truth values is the classes False and True, as in a table."""
    truths = labels is not None and labels.dtype == bool and labels.shape[1:] in ((), (1,))
    return np.asarray(labels, str) if truths else labels


def _split_of(key: str, name: str) -> str | None:
    """For the name x: the split in x_train, train_x or trainX; empty for x itself; else None."""
    key = key.lower()
    name = re.escape(name.lower())
    parted = re.fullmatch(f"{name}(?:_(.+))?|(.+)_{name}", key)
    if parted:
        split = parted[1] or parted[2] or ""
        return standard_split(split) or split
    joined = re.fullmatch(f"{name}(.+)|(.+){name}", key)
    return standard_split(joined[1] or joined[2]) if joined else None


def _take(arrays: dict[str, np.ndarray], names: Iterable[str], split: str) -> np.ndarray | None:
    """Removes and returns this split's array under the first of these names that it has."""
    for name in names:
        for key, array in arrays.items():
            if _split_of(key, name) == split and array.ndim:
                return arrays.pop(key)
    return None


def _shared_out(
    values: np.ndarray, parts: list[Part], what: str
) -> Iterator[tuple[Part, list[str]]]:
    """Each part with its share of an array that covers them all."""
    texts = iter(as_groups(values, sum(len(part.images) for part in parts), what))
    return ((part, list(islice(texts, len(part.images)))) for part in parts)


def npz_parts(arrays: dict[str, np.ndarray], path: Path, columns: Columns) -> list[Part]:
    image_names = (*IMAGE_NAMES, "arr_0")
    label_names = [columns.label] if columns.label else [*LABEL_NAMES, "arr_1"]
    group_names = [columns.group] if columns.group else ["groups", *GROUP_COLUMNS]
    # By shape too, since image_ids or x_mean is no split of images.
    keys = [key for key, array in arrays.items() if array.ndim > 1]
    splits = dict.fromkeys(_split_of(key, name) for key in keys for name in image_names)

    unused = dict(arrays)
    class_names = _take(unused, _CLASS_NAMES, "")
    parts = []
    for split in splits:
        images = None if split is None else _take(unused, image_names, split)
        if split is None or images is None:
            continue
        labels = _take(unused, label_names, split)
        part = Part(
            images=unflattened(images, str(path), labels is not None),
            labels=stored_labels(labels),
            split=split or None,
            groups=_take(unused, group_names, split) if split else None,
            class_names=class_names,
        )
        parts.append(part)
    if not parts:
        raise HybridsError(
            f"{path} has {some(arrays) or 'no arrays'}; name the arrays images (N×H×W) and labels, "
            "or x_train and y_train."
        )
    if all(part.labels is None for part in parts):
        columns.refuse_label(path)

    all_splits = _take(unused, ("split", "splits"), "")
    if all_splits is not None:
        for part, names in _shared_out(all_splits, parts, f"The splits of {path}"):
            part.split = [standard_split(name) or name for name in names]
    has_groups = any(part.groups is not None for part in parts)
    all_groups = None if has_groups else _take(unused, group_names, "")
    if all_groups is not None:
        for part, names in _shared_out(all_groups, parts, f"The groups of {path}"):
            part.groups = names
    if unused:
        warnings.warn(f"{path}: ignored the array(s) {some(unused, 10)}.", stacklevel=2)
    return parts
