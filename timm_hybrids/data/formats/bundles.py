"""Files that each hold many images: which reader takes one, its file of labels, and the splits of several."""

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
    "idx1",
    "idx3",
    "ubyte",
    "gz",
    "npy",
    "npz",
    "parquet",
    *(suffix[1:] for suffix in TABLE_SUFFIXES),
}


def _one_array(path: Path) -> np.ndarray:
    if is_idx(path):
        return read_idx(path)
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise HybridsError(f"{path} holds {len(arrays)} arrays; a file of labels holds one.")
    return arrays.popitem()[1]


def _read_array(
    path: Path, labels: Path | None, columns: Columns, images: np.ndarray | None = None
) -> list[Part]:
    part = Part(
        unflattened(_one_array(path) if images is None else images, str(path), labels is not None)
    )
    if labels and labels.suffix == ".csv":
        return [with_metadata(part, labels, columns)]
    columns.refuse_label(path)
    return [replace(part, labels=stored_labels(_one_array(labels)) if labels else None)]


def _read_npz(path: Path, labels: Path | None, columns: Columns) -> list[Part]:
    arrays = read_arrays(path)
    if labels and len(arrays) == 1:
        return _read_array(path, labels, columns, *arrays.values())
    if labels:
        raise HybridsError(
            f"{path} holds several arrays, so {labels} fits none; keep one array in each file of a pair."
        )
    return npz_parts(arrays, path, columns)


# A folder with several formats is read in the first of them.
READERS: dict[str, Callable[[Path, Path | None, Columns], list[Part]]] = {
    "idx": _read_array,
    ".npy": _read_array,
    ".npz": _read_npz,
    ".parquet": lambda path, _, columns: read_parquet(path, columns),
    **dict.fromkeys(TABLE_SUFFIXES, lambda path, _, columns: read_pixel_table(path, columns)),
}
_ARRAYS = ("idx", ".npy", ".npz")


def format_of(path: Path) -> str:
    return "idx" if is_idx(path) else path.suffix.lower()


def _words(path: Path, root: Path) -> list[str]:
    found = words(_SHARD.sub("", path.relative_to(root).as_posix()))
    return list(dict.fromkeys(word for word in found if word not in _FORMAT_WORDS))


def _set_words(path: Path, root: Path) -> list[str]:
    """The words that a file of images shares with its file of labels."""
    return [word for word in _words(path, root) if word not in (*IMAGE_NAMES, *LABEL_NAMES)]


def holds_labels(path: Path) -> bool:
    """By name, whether this is the second file of a pair."""
    own = set(words(path.name))
    return (
        format_of(path) in _ARRAYS
        and bool(own & set(LABEL_NAMES))
        and not own & (set(IMAGE_NAMES) - {"data"})
    )


def _preferred(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.parts), path.suffix == ".gz", path))


def labels_of(path: Path, root: Path, files: Iterable[Path]) -> Path | None:
    """The file among `files` that holds the labels for a file of images."""
    if path.name == "images.npy" and path.with_name("metadata.csv").is_file():
        return path.with_name("metadata.csv")
    if format_of(path) not in _ARRAYS or not set(words(path.name)) & set(IMAGE_NAMES):
        return None
    own = set(_set_words(path, root))
    partners = (file for file in files if holds_labels(file) and is_idx(file) == is_idx(path))
    partners = (file for file in partners if _SHARD.findall(file.name) == _SHARD.findall(path.name))
    return next(
        iter(_preferred(file for file in partners if set(_set_words(file, root)) == own)), None
    )


def _splits(files: Sequence[Path], root: Path) -> list[str | None]:
    """Each file's split, from what sets its name apart: mnist_train.csv and mnist_test_noisy.csv, say."""
    named = [[standard_split(word) or word for word in _set_words(file, root)] for file in files]
    if len({frozenset(own) for own in named}) == 1:
        return [None] * len(files)
    training = {
        frozenset(own): file for own, file in zip(named, files, strict=True) if "train" in own
    }
    if len(training) > 1:
        raise HybridsError(
            f"{root} holds several data sets ({some(file.relative_to(root) for file in training.values())}); "
            "name one file, or put each set in a folder of its own."
        )
    shared = set(next(iter(training))) if training else set.intersection(*map(set, named))
    shared -= {"train", "val", "test"}
    return ["_".join(word for word in own if word not in shared) or None for own in named]


def distinct(files: Iterable[Path], root: Path) -> list[Path]:
    """One of each file that is there twice, packed and unpacked or in a folder of its own name."""
    kept: dict[tuple[frozenset[str], str], Path] = {}
    for file in _preferred(files):
        shard = _SHARD.search(file.name)
        kept.setdefault((frozenset(_words(file, root)), shard[0] if shard else ""), file)
    return sorted(kept.values())


def read_bundles(
    title: str, files: Sequence[Path], root: Path, beside: Sequence[Path], columns: Columns
) -> Dataset:
    """Files of one format as one Dataset, training images first. Their labels may be among the files `beside`."""
    first: list[str | None] = ["train", None, "val", "test"]
    ordered = sorted(
        zip(files, _splits(files, root), strict=True),
        key=lambda pair: [*first, pair[1]].index(pair[1]),
    )
    parts: list[Part] = []
    sources, size = [], 0
    for file, split in ordered:
        labels = labels_of(file, root, beside)
        sources += [file, labels] if labels else [file]
        found = READERS[format_of(file)](file, labels, replace(columns, required=not parts))
        parts += [replace(part, split=split) if part.split is None else part for part in found]
        if format_of(file) != ".npy":  # Which is mapped.
            size += sum(
                getattr(part.images, "nbytes", 0) or sum(map(len, part.images)) for part in found
            )
            require_memory(size, title)
    return replace(from_arrays(readable(title), parts), sources=tuple(sources))
