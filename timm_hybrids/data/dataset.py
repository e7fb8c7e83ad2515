"""What every kind of DATA becomes: named images that are decoded on demand, with labels, splits and groups."""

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
    """One image cannot be decoded, though the others may be. `name` is its entry in `Dataset.names`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass
class Dataset:
    """`image(index, background)` gives an 8-bit picture to look at. The lists run in parallel; None is not given.

    Labels are always text; `label_type` says how the user gave them. `sources` are the files that are read.
    `levels` are black and white, where the caller has stated them.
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

    def __len__(self) -> int:
        return len(self.names)


def select_rows(data: Dataset, split: str | None) -> np.ndarray:
    """The rows of one split, or all rows."""
    if split is None:
        return np.arange(len(data))
    wanted = {split, standard_split(split) or split.lower()}
    chosen = np.flatnonzero([own in wanted for own in data.splits])
    if not len(chosen):
        given = sorted({own for own in data.splits if own})
        raise HybridsError(f"{data.title} has no split {split}; it has {some(given) or 'none'}.")
    return chosen


def require_memory(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise HybridsError(
            f"{what} would take {size / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB; "
            "use fewer or smaller images, or timm's train.py, which streams."
        )


def require_rows(count: int, what: str) -> None:
    if count > MAX_ROWS:
        raise HybridsError(f"{what} is over the limit of {MAX_ROWS:,} rows; divide it.")


def standard_split(name: str) -> str | None:
    return _SPLIT_NAMES.get(unicodedata.normalize("NFKC", name).strip(" .").lower())


def words(name: str) -> list[str]:
    """seg_train, Final-Training and trainLabels, each as two words in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_in(name: str) -> str | None:
    """The one split that a word of this name stands for."""
    found = {standard_split(word.rstrip("0123456789")) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def readable(text: str) -> str:
    """Text that can be printed and saved: a byte of a file name that is not UTF-8 becomes \\xe9 or the like."""
    return re.sub("[\ud800-\udfff]", lambda match: f"\\x{ord(match[0]) & 255:02x}", text)


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def natural_order(names: Iterable[str]) -> list[str]:
    """1, 2, 10, A, a, b: numbers by value, and a fixed order among names that differ only in case."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]{1,100})", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def folder_name(label: str) -> str:
    """A label as a folder name, with what a file system would misread percent-encoded."""
    unsafe = r'[/\\:*?"<>|\x00-\x1f]|%(?=[0-9A-F]{2})|^[. ]|^_(?=_)|[. ]$'
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", label)


def label_name(folder: str) -> str:
    """The inverse of `folder_name`; any other name stands as it is."""
    return nfc(unquote(folder) if folder_name(unquote(folder)) == folder else folder)
