"""Files that each hold many images: their readers, their files of labels, and their splits."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import HybridsError, some
from ..arrays import Part, from_arrays, unflattened
from ..dataset import Dataset, readable, require_memory, standard_split, words
from .columns import Columns
from .idx import is_idx, read_idx
from .metadata import with_metadata
from .npz import IMAGE_NAMES, LABEL_NAMES, npz_parts, read_arrays, read_npy, stored_labels
from .parquet import read_parquet
from .pixel_tables import read_pixel_table
from .rows import TABLE_SUFFIXES

_SHARD = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?|(?<![^/])(part-)?\d+(?=\.\w+$)")
_FORMAT_WORDS = {
    *("idx1", "idx3", "ubyte", "gz", "npy", "npz", "parquet"),
    *(suffix.removeprefix(".") for suffix in TABLE_SUFFIXES),
}
_ARRAY_FORMATS = ("idx", ".npy", ".npz")
_SPLIT_ORDER = ("train", None, "val", "test")


def _one_array(path: Path) -> np.ndarray:
    if is_idx(path):
        return read_idx(path)
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    arrays = list(read_arrays(path).values())
    if len(arrays) != 1:
        raise HybridsError(f"{path} holds {len(arrays)} arrays; a file of labels holds one.")
    return arrays[0]


def _labelled(images: np.ndarray, path: Path, labels: Path | None, columns: Columns) -> Part:
    """The array of the file `path`, with what the file `labels` says of it."""
    part = Part(unflattened(images, str(path), labels is not None))
    if labels and labels.suffix == ".csv":
        return with_metadata(part, labels, columns)
    columns.refuse_label(path)
    return replace(part, labels=stored_labels(_one_array(labels))) if labels else part


def _read_array(path: Path, labels: Path | None, columns: Columns) -> list[Part]:
    return [_labelled(_one_array(path), path, labels, columns)]


def _read_npz(path: Path, labels: Path | None, columns: Columns) -> list[Part]:
    arrays = read_arrays(path)
    if not labels:
        return npz_parts(arrays, path, columns)
    if len(arrays) != 1:
        raise HybridsError(
            f"{path} holds several arrays, so {labels} fits none; keep one array in each file of "
            "a pair."
        )
    (images,) = arrays.values()
    return [_labelled(images, path, labels, columns)]


# Each takes a file of images and its file of labels, if it has one. A folder with several formats
# is read in the first of them.
READERS: dict[str, Callable[[Path, Path | None, Columns], list[Part]]] = {
    "idx": _read_array,
    ".npy": _read_array,
    ".npz": _read_npz,
    ".parquet": lambda path, _, columns: read_parquet(path, columns),
    **dict.fromkeys(TABLE_SUFFIXES, lambda path, _, columns: read_pixel_table(path, columns)),
}


def format_of(path: Path) -> str:
    return "idx" if is_idx(path) else path.suffix.lower()


def _name_words(path: Path, root: Path) -> list[str]:
    """The words of a path, less those of its format and its shard."""
    name = _SHARD.sub("", path.relative_to(root).as_posix())
    return list(dict.fromkeys(word for word in words(name) if word not in _FORMAT_WORDS))


def _set_words(path: Path, root: Path) -> list[str]:
    """The words that a file of images shares with its file of labels."""
    return [word for word in _name_words(path, root) if word not in (*IMAGE_NAMES, *LABEL_NAMES)]


def holds_labels(path: Path) -> bool:
    """By name, whether this is the second file of a pair."""
    if format_of(path) not in _ARRAY_FORMATS:
        return False
    name = set(words(path.name)) - {"data"}
    return not name.isdisjoint(LABEL_NAMES) and name.isdisjoint(IMAGE_NAMES)


def _nearest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.parts), path.suffix == ".gz", path))


def labels_of(path: Path, root: Path, files: Iterable[Path]) -> Path | None:
    """The file among `files` that holds the labels for a file of images."""
    if path.name == "images.npy" and path.with_name("metadata.csv").is_file():
        return path.with_name("metadata.csv")
    if format_of(path) not in _ARRAY_FORMATS or set(words(path.name)).isdisjoint(IMAGE_NAMES):
        return None
    partners = [
        file
        for file in files
        if holds_labels(file)
        and is_idx(file) == is_idx(path)
        and _SHARD.findall(file.name) == _SHARD.findall(path.name)
        and set(_set_words(file, root)) == set(_set_words(path, root))
    ]
    return _nearest_first(partners)[0] if partners else None


def _splits(files: Sequence[Path], root: Path) -> list[str | None]:
    """Each file's split, from what sets its name apart, as in mnist_test_noisy.csv."""
    names = [[standard_split(word) or word for word in _set_words(file, root)] for file in files]
    if len(set(map(frozenset, names))) == 1:
        return [None] * len(files)
    training = {
        frozenset(name): file for name, file in zip(names, files, strict=True) if "train" in name
    }
    if len(training) > 1:
        sets = some(file.relative_to(root) for file in training.values())
        raise HybridsError(
            f"{root} holds several data sets ({sets}); name one file, or put each set in a folder "
            "of its own."
        )
    shared = set(next(iter(training))) if training else set.intersection(*map(set, names))
    shared -= {"train", "val", "test"}
    return ["_".join(word for word in name if word not in shared) or None for name in names]


def distinct(files: Iterable[Path], root: Path) -> list[Path]:
    """One of each file that is there twice, packed and unpacked or in a folder of its own name."""
    kept: dict[tuple[frozenset[str], str], Path] = {}
    for file in _nearest_first(files):
        shard = _SHARD.search(file.name)
        kept.setdefault((frozenset(_name_words(file, root)), shard[0] if shard else ""), file)
    return sorted(kept.values())


def _size(part: Part) -> int:
    if isinstance(part.images, np.ndarray):
        return part.images.nbytes
    return sum(map(len, part.images))


def read_bundles(
    title: str, files: Sequence[Path], root: Path, beside: Sequence[Path], columns: Columns
) -> Dataset:
    """Files of one format as one Dataset, training images first.

    Their labels may be among the files `beside`.
    """
    splits = dict(zip(files, _splits(files, root), strict=True))
    ranks = {split: rank for rank, split in enumerate(_SPLIT_ORDER)}
    parts: list[Part] = []
    sources = []
    size = 0
    for file in sorted(files, key=lambda file: ranks.get(splits[file], len(ranks))):
        labels = labels_of(file, root, beside)
        sources += [file, labels] if labels else [file]
        read = READERS[format_of(file)]
        for part in read(file, labels, replace(columns, required=not parts)):
            parts.append(replace(part, split=splits[file]) if part.split is None else part)
            if format_of(file) != ".npy":  # Which is mapped.
                size += _size(part)
        require_memory(size, title)
    return replace(from_arrays(readable(title), parts), sources=tuple(sources))
