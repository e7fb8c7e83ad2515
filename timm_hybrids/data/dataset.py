"""What every kind of DATA becomes: named images, decoded on demand, with labels and splits."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import numpy as np

from ..contracts import UNKNOWN, LabelType
from ..errors import HybridsError, some
from .pixels import ImageSource

TaskName = Literal["classes", "numbers", "tags"]

MAX_PIXELS = 100_000_000
MAX_BYTES = 4 * 2**30
MAX_ROWS = 10_000_000

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


class DamagedImageError(HybridsError):
    """One image cannot be decoded, though the others may be. `name` is in `Dataset.names`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass
class Dataset:
    """Images and what is known of them. The lists run in parallel, with None for "not given".

    Args:
        title: What messages call the data.
        names: Each image's path, or its position.
        image: `image(row, background)` gives an 8-bit picture to look at.
        labels: Always text. For numbers and tags they are only for showing.
        splits: Each image's split.
        groups: Images of one group stay in one split and one fold.
        class_order: The classes, where the data lists its own.
        terms: The data's licence.
        label_type: Whether the user gave the classes as text or as integers.
        sources: The files that are read: any image files, and then the tables.
        levels: Black and white, where the caller has stated them.
        task: What the labels are.
        targets: For numbers N×1 values, and for tags N×K zeros and ones; NaN where unlabelled.
        target_names: A name for each column of `targets`.
        unlisted: Where DATA is one table, the images beside its own that it does not name.
        objection: Why a model must not learn these labels, with the fix. It may still be run on
            the images.
    """

    title: str
    names: Sequence[str]
    image: ImageSource
    labels: Sequence[str | None]
    splits: Sequence[str | None]
    groups: Sequence[str] | None = None
    class_order: Sequence[str] | None = None
    terms: str = UNKNOWN
    label_type: LabelType = "text"
    sources: tuple[Path, ...] = ()
    levels: tuple[float, float] | None = None
    task: TaskName = "classes"
    targets: np.ndarray | None = None
    target_names: tuple[str, ...] = ()
    unlisted: tuple[Path, ...] = ()
    objection: str | None = None

    def __len__(self) -> int:
        return len(self.names)


def select_rows(data: Dataset, split: str | None) -> np.ndarray:
    """The rows of one split, or all rows."""
    if split is None:
        return np.arange(len(data))
    spellings = {split, standard_split(split) or split.lower()}
    rows = np.flatnonzero([name in spellings for name in data.splits])
    if not len(rows):
        given = sorted({name for name in data.splits if name})
        raise HybridsError(f"{data.title} has no split {split}; it has {some(given) or 'none'}.")
    return rows


def is_training(split: str | None) -> bool:
    """Images without a split are for training too."""
    return split in (None, "train")


def require_memory(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise HybridsError(
            f"{what} would take {size / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30} "
            "GiB; use fewer or smaller images, or timm's train.py, which streams."
        )


def require_rows(count: int, what: str) -> None:
    if count > MAX_ROWS:
        raise HybridsError(f"{what} is over the limit of {MAX_ROWS:,} rows; divide it.")


def standard_split(name: str) -> str | None:
    """Which of train, val and test this whole name stands for."""
    return _SPLIT_NAMES.get(unicodedata.normalize("NFKC", name).strip(" .").lower())


def words(name: str) -> list[str]:
    """seg_train, Final-Training and trainLabels, each as two words in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def words_without_digits(name: str) -> list[str]:
    return words(re.sub("[0-9]+", " ", name))


def split_in(name: str) -> str | None:
    """The one split that a word of this name stands for."""
    splits = {standard_split(word.rstrip("0123456789")) for word in words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def readable(text: str) -> str:
    """Text that can be printed and saved: a byte that is not UTF-8 becomes \\xe9 or the like."""
    return re.sub("[\ud800-\udfff]", lambda match: f"\\x{ord(match[0]) & 255:02x}", text)


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def natural_order(names: Iterable[str]) -> list[str]:
    """1, 2, 10, A, a, b: numbers by value, and a fixed order among names that differ in case."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]{1,100})", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def pixel_order(headings: Sequence[str]) -> list[int]:
    """The positions of these columns of pixels, in the order of the numbers in their headings.

    A tool that sorts columns as text puts pixel10 before pixel2, and 10x1 before 2x1.
    """
    positions = list(range(len(headings)))
    if len({re.sub("[0-9]+", "#", heading) for heading in headings}) != 1:
        return positions
    numbers = [[int(run) for run in re.findall("[0-9]{1,100}", heading)] for heading in headings]
    row_last = [place[::-1] for place in numbers]
    if row_last == sorted(row_last):  # Headings such as x3_y0 name the column first.
        return positions
    return sorted(positions, key=numbers.__getitem__)


def folder_name(label: str) -> str:
    """A label as a folder name, with what a file system would misread percent-encoded."""
    unsafe = r'[/\\:*?"<>|\x00-\x1f]|%(?=[0-9A-F]{2})|^[. ]|^_(?=_)|[. ]$'
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", label)


def label_name(folder: str) -> str:
    """The inverse of `folder_name`; any other name stands as it is."""
    label = unquote(folder)
    return nfc(label if folder_name(label) == folder else folder)
