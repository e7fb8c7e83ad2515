"""What the columns of a table mean: labels, splits and groups."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import HybridsError, option, some
from ..dataset import nfc, readable, standard_split
from ..labels import from_one_hot, may_mean_missing

LABEL_COLUMNS = (
    *("label", "labels", "class", "class_name", "class_id", "classid", "category", "target", "y"),
    *("emotion", "species", "breed", "diagnosis"),
)
FILE_COLUMNS = (
    *(
        "file_name",
        "filename",
        "file",
        "file_path",
        "filepath",
        "filepaths",
        "path",
        "image_path",
        "image_name",
    ),
    *("image", "img", "image_id", "imageid", "id", "name"),
)
GROUP_COLUMNS = ("group", "group_id", "scene_id", "scene", "subject_id", "patient_id", "writer_id")
POSITION_COLUMNS = ("index", "idx", "image_index", "row", "", "unnamed:_0")
MAX_COLUMNS = 2000
_SPLIT_COLUMNS = ("usage", "set", "subset", "data_set", "partition")
_MISSING = ("", "#N/A")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+([eE]\+?\d{1,2})?)?")
_ONE, _ZERO = (
    re.compile(r"(?i)1([.,]0*)?(e[+-]?0+)?|true"),
    re.compile(r"(?i)0([.,]0*)?(e[+-]?0+)?|false|"),
)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Columns:
    """The columns or arrays that the user named. A test set may lack them, and then they are not `required`.

    With `every_image`, the files that no table or class folder lists are read too, as unlabelled.
    """

    label: str | None = None
    group: str | None = None
    required: bool = True
    every_image: bool = False

    def refuse_label(self, what: object) -> None:
        if self.label and self.required:
            flag = option("label_column", self.label)
            raise HybridsError(
                f"{what} has no column or array named {self.label}; leave out {flag}."
            )


def heading_key(heading: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", heading).lower().replace("-", " ").split())


def whole_numbers(values: list[str]) -> list[str]:
    """pandas and spreadsheets write a column of whole numbers as 3.0 or 3.00E+00. Codes such as 007 stay."""
    distinct = {
        value
        for value in set(values)
        if value and not may_mean_missing(value) or _NUMBER.fullmatch(value)
    }
    if not all(_NUMBER.fullmatch(value) and float(value).is_integer() for value in distinct):
        return values
    whole = {
        value: str(int(float(value)))
        for value in distinct
        if not (value.isascii() and value.isdigit())
    }
    return [whole.get(value, value) for value in values]


def _looks_like_several(label: str, labels: Collection[str]) -> bool:
    if "," in label:
        return any(part.strip() in labels for part in label.split(","))
    parts = re.split(r"[\s;|]+", label)
    return (
        len(parts) > 1
        and all(parts)
        and (";" in label or "|" in label or all(part in labels for part in parts))
    )


class Table:
    """Rows of text under their headings. `unit` is what a row's number counts."""

    def __init__(
        self,
        path: Path,
        headings: list[str],
        rows: Iterable[tuple[int, list[str]]],
        unit: str = "line",
    ) -> None:
        self.path, self.unit, self.headings = (
            path,
            unit,
            [heading_key(heading) for heading in headings],
        )
        self._as_written = dict(zip(self.headings, headings, strict=True))
        self.numbers: list[int] = []
        self._rows: list[list[str]] = []
        if len(set(headings)) > MAX_COLUMNS:
            raise HybridsError(
                f"{path} is over the limit of {MAX_COLUMNS:,} columns that are not numbered as pixels."
            )
        for number, cells in rows:
            if any(map(str.strip, cells[len(headings) :])):
                raise HybridsError(
                    f"{path}, line {number}: more cells than headings; quote values that hold the separator."
                )
            self.numbers.append(number)
            self._rows.append(cells)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, flags: Iterable[object]) -> str:
        """The flagged rows for a message, or nothing."""
        numbers = [number for number, flag in zip(self.numbers, flags, strict=True) if flag]
        return f"{self.unit} {some(numbers)}" if numbers else ""

    def cells(self, name: str) -> list[str]:
        position = self.headings.index(name)
        return [
            nfc(readable(row[position].strip())) if position < len(row) else ""
            for row in self._rows
        ]

    def column(self, name: str, *, gaps: bool = False) -> list[str]:
        """The checked values of a column; with `gaps`, a missing one is empty."""
        if self.headings.count(name) != 1:
            found = "more than one" if name in self.headings else "no"
            raise HybridsError(
                f"{self.path} has {found} column named {name}; it has {some(self.headings, 10)}."
            )
        values = ["" if value in _MISSING else value for value in self.cells(name)]
        if not gaps and (where := self.where(not value for value in values)):
            raise HybridsError(f"{self.path}: no {name} on {where}; fill it in.")
        if where := self.where(map(_CONTROL.search, values)):
            raise HybridsError(
                f"{self.path}: the {name} on {where} holds control characters; remove them."
            )
        return whole_numbers(values)

    def _chosen(self, name: str, columns: Columns) -> str | None:
        return heading_key(name) if columns.required or heading_key(name) in self.headings else None

    def _split_column(self) -> str | None:
        if "split" in self.headings:
            return "split"
        others = (name for name in _SPLIT_COLUMNS if name in self.headings)
        return next(
            (name for name in others if "train" in map(standard_split, set(self.cells(name)))), None
        )

    def _left(self, columns: Columns, taken: Collection[str]) -> list[str]:
        """The columns that have no other job."""
        group = heading_key(columns.group or "")
        taken = {
            *taken,
            *FILE_COLUMNS,
            *GROUP_COLUMNS,
            *POSITION_COLUMNS,
            self._split_column() or "",
            group,
        }
        return [
            name
            for name in dict.fromkeys(self.headings)
            if name not in taken and any(self.cells(name))
        ]

    def label_column(self, columns: Columns) -> str | None:
        """The column that was asked for, or the one with a usual name."""
        if columns.label or "label" in self.headings:
            return self._chosen(columns.label or "label", columns)
        usual = [name for name in self._left(columns, ()) if name in LABEL_COLUMNS]
        if len(usual) > 1:
            raise HybridsError(
                f"{self.path}: any of {some(usual)} could hold the labels; name one with {option('label_column')}."
            )
        return usual[0] if usual else None

    def _one_hot(self, names: list[str]) -> list[str] | None:
        cells = [self.cells(name) for name in names]
        ones, zeros = (
            np.array([list(map(mark.fullmatch, own)) for own in cells], bool).T
            for mark in (_ONE, _ZERO)
        )
        if not (ones | zeros).all():
            return None
        if where := self.where(ones.sum(1) > 1):
            raise HybridsError(
                f"{self.path}: several labels on {where}; give each image one, "
                f"or name a column with {option('label_column')}."
            )
        return [
            name or ""
            for name in from_one_hot(ones, [self._as_written[name].strip() for name in names])
        ]

    def _label_cells(self, columns: Columns, taken: Collection[str], needed: bool) -> list[str]:
        if name := self.label_column(columns):
            return self.column(name, gaps=True)
        left, flag = [] if columns.label else self._left(columns, taken), option("label_column")
        if len(left) == 1:
            warnings.warn(
                f"{self.path}: column {left[0]} is read as the labels; {flag} silences this.",
                stacklevel=2,
            )
            return self.column(left[0], gaps=True)
        if left and (names := self._one_hot(left)):
            return names
        message = f"any of {some(left, 10)} could hold the labels, and they are not one-hot; name one with {flag}"
        if left and needed:
            raise HybridsError(f"{self.path}: {message}, or move the table away.")
        if left:
            warnings.warn(f"{self.path}: no labels are read, since {message}.", stacklevel=2)
        return [""] * len(self)

    def labels(
        self, columns: Columns, taken: Collection[str] = (), needed: bool = False
    ) -> list[str | int | None]:
        """From the labels' column, the only column left, or a column for each class. Integers if all of them are.

        A table that has no other use is `needed`, and columns that leave the labels in doubt are then an error.
        """
        values = self._label_cells(columns, taken, needed)
        distinct = set(values) - {""}
        if where := self.where(
            value[:1] + value[-1:] in ("[]", "{}") and "," in value for value in values
        ):
            raise HybridsError(f"{self.path}: several labels on {where}; give each image one.")
        if where := self.where("\n" in value for value in values):
            raise HybridsError(
                f"{self.path}: the label that ends on {where} spans lines; look for an open quote."
            )
        several = {label for label in distinct if _looks_like_several(label, distinct)}
        if where := self.where(value in several for value in values):
            message = (
                f"{min(several)!r} looks like several labels but is read as one class ({where})"
            )
            warnings.warn(f"{self.path}: {message}.", stacklevel=2)
        whole = set(filter(_INTEGER.fullmatch, distinct))
        typed = (
            {value: int(value) for value in whole}
            if all(map(may_mean_missing, distinct - whole))
            else {}
        )
        return [typed.get(value, value or None) for value in values]

    def splits(self) -> list[str] | None:
        if not (name := self._split_column()):
            return None
        values = self.column(name)
        names = {value: standard_split(value) or value.lower() for value in set(values)}
        return [names[value] for value in values]

    def new_row(self, heading: str, name: str) -> list[tuple[str, str]]:
        """The headings and cells of a row for a training image that has no label yet."""
        cells = {heading: name, self._split_column(): "train"}
        return [(self._as_written[own], cells.get(own, "")) for own in self.headings]

    def groups(self, columns: Columns, labels: Sequence[object] | None = None) -> list[str] | None:
        """Given `labels`, a row without one may lack its group too."""
        usual = next((name for name in GROUP_COLUMNS if name in self.headings), None)
        if usual == heading_key(columns.label or ""):
            usual = None
        name = self._chosen(columns.group, columns) if columns.group else usual
        groups = self.column(name, gaps=labels is not None) if name else None
        if groups and labels:
            lacking = (
                not group and label is not None for group, label in zip(groups, labels, strict=True)
            )
            if where := self.where(lacking):
                raise HybridsError(f"{self.path}: no {name} on {where}; fill it in.")
        return groups
