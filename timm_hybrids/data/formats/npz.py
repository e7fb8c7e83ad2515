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
    """Only a large file stays mapped: while it is, Windows cannot replace it, and rewriting it crashes Unix."""
    with reading(path):
        mapped = np.lib.format.open_memmap(path, mode="r")
        return np.asarray(mapped) if mapped.nbytes > MAP_ABOVE else np.array(mapped)


def _rows_of(archive: zipfile.ZipFile, name: str) -> int:
    """From an array's header, the number of images that it could hold."""
    with archive.open(name) as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )(member)
    if dtype.hasobject:
        raise HybridsError(
            f"{archive.filename} holds Python objects in {name}; save plain arrays of numbers or text."
        )
    return shape[0] if math.prod(shape[1:]) >= FEWEST_PIXELS or len(shape) > 2 else 0


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), zipfile.ZipFile(path) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()), str(path))
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        require_rows(sum(_rows_of(archive, name) for name in names), str(path))
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(
                archive.open(name), allow_pickle=False
            )
            for name in names
        }


def stored_labels(labels: np.ndarray | None) -> np.ndarray | None:
    """A column of truth values is the classes False and True, as in a table."""
    truths = labels is not None and labels.dtype == bool and labels.shape[1:] in ((), (1,))
    return np.asarray(labels, str) if truths else labels


def _split_of(key: str, kind: str) -> str | None:
    """The split in x_train, train_x or trainX; empty for x itself; None if the key is of another kind."""
    key, kind = key.lower(), re.escape(kind.lower())
    if match := re.fullmatch(f"{kind}(?:_(.+))?|(.+)_{kind}", key):
        split = match[1] or match[2] or ""
        return standard_split(split) or split
    match = re.fullmatch(f"{kind}(.+)|(.+){kind}", key)
    return standard_split(match[1] or match[2]) if match else None


def _shared_out(
    values: np.ndarray, parts: list[Part], what: str
) -> Iterator[tuple[Part, list[str]]]:
    """Each part with its share of an array that covers them all."""
    texts = iter(as_groups(values, sum(len(part.images) for part in parts), what))
    return ((part, list(islice(texts, len(part.images)))) for part in parts)


def npz_parts(arrays: dict[str, np.ndarray], path: Path, columns: Columns) -> list[Part]:
    left = dict(arrays)

    def take(kinds: Iterable[str], split: str) -> np.ndarray | None:
        key = next(
            (
                key
                for kind in kinds
                for key in left
                if _split_of(key, kind) == split and left[key].ndim
            ),
            None,
        )
        return None if key is None else left.pop(key)

    image_names = (*IMAGE_NAMES, "arr_0")
    group_names = [columns.group] if columns.group else ["groups", *GROUP_COLUMNS]
    # By shape too, since image_ids or x_mean is no split of images.
    found = (
        _split_of(key, kind)
        for key, array in arrays.items()
        if array.ndim > 1
        for kind in image_names
    )
    splits = list(dict.fromkeys(split for split in found if split is not None))
    class_names, parts = take(_CLASS_NAMES, ""), []
    for split in splits:
        images = take(image_names, split)
        if images is not None:
            labels = take([columns.label] if columns.label else (*LABEL_NAMES, "arr_1"), split)
            groups = take(group_names, split) if split else None
            images = unflattened(images, str(path), labels is not None)
            parts.append(Part(images, stored_labels(labels), split or None, groups, class_names))
    if not parts:
        raise HybridsError(
            f"{path} has {some(arrays) or 'no arrays'}; name the arrays images (N×H×W) and labels, "
            "or x_train and y_train."
        )
    if all(part.labels is None for part in parts):
        columns.refuse_label(path)

    if (values := take(("split", "splits"), "")) is not None:
        for part, own in _shared_out(values, parts, f"The splits of {path}"):
            part.split = [standard_split(split) or split for split in own]
    if all(part.groups is None for part in parts) and (values := take(group_names, "")) is not None:
        for part, own in _shared_out(values, parts, f"The groups of {path}"):
            part.groups = own
    if left:
        warnings.warn(f"{path}: ignored the array(s) {some(left, 10)}.", stacklevel=2)
    return parts
