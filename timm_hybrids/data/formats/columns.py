"""A table's cells under their headings, and which columns hold labels, splits and groups."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import HybridsError, option, some
from ..dataset import TaskName, nfc, readable, standard_split
from ..vocabulary import may_mean_missing

LABEL_COLUMNS = (
    *("label", "labels", "class", "class_name", "class_id", "classid", "category", "target", "y"),
    *("emotion", "species", "breed", "diagnosis"),
)
PATH_COLUMNS = (
    *("file_name", "filename", "file", "file_path", "filepath", "filepaths", "path"),
    *("image_path", "image_name", "image", "img"),
)
FILE_COLUMNS = (*PATH_COLUMNS, "image_id", "imageid", "id", "name")
MASK_COLUMNS = ("mask", "mask_path", "mask_file", "mask_name", "mask_filename")
GROUP_COLUMNS = ("group", "group_id", "scene_id", "scene", "subject_id", "patient_id", "writer_id")
POSITION_COLUMNS = ("index", "idx", "image_index", "row", "", "unnamed:_0")
MAX_COLUMNS = 2000

_SPLIT_COLUMNS = ("usage", "set", "subset", "data_set", "partition")
_NOTE_COLUMNS = ("notes", "comment", "comments", "remark", "remarks")
_EMPTY = ("", "#N/A")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_DECIMAL = re.compile(r"-?\d{1,15}(\.\d+([eE]\+?\d{1,2})?)?")


@dataclass(frozen=True)
class Columns:
    """What the user said about the columns or arrays of a file.

    Args:
        label: The one that holds the labels.
        group: The one that holds the groups.
        task: What the labels are.
        required: False for a further file, such as a test set, which may lack them.
    """

    label: str | None = None
    group: str | None = None
    task: TaskName | None = None
    required: bool = True

    def without_labels(self) -> "Columns":
        """For a table that has no column called label, whose other columns must not be taken."""
        return replace(self, label="label", required=False)

    def refuse_label(self, what: object) -> None:
        if self.label and self.required:
            flag = option("label_column", self.label)
            raise HybridsError(
                f"{what} has no column or array named {self.label}; leave out {flag}."
            )


def heading_key(heading: str) -> str:
    """A heading without its case, dashes and spaces."""
    plain = unicodedata.normalize("NFKC", heading).lower()
    return "_".join(plain.replace("-", " ").split())


def whole_numbers(cells: list[str]) -> list[str]:
    """Spreadsheets write a column of whole numbers as 3.0 or 3.00E+00. Codes such as 007 stay."""
    given = {
        cell
        for cell in set(cells)
        if _DECIMAL.fullmatch(cell) or (cell and not may_mean_missing(cell))
    }
    if not all(_DECIMAL.fullmatch(cell) and float(cell).is_integer() for cell in given):
        return cells
    respelt = {
        cell: str(int(float(cell))) for cell in given if not (cell.isascii() and cell.isdigit())
    }
    return [respelt.get(cell, cell) for cell in cells]


class Table:
    """Rows of text under their headings.

    Args:
        path: The file.
        headings: As they are written. The attribute holds them as `heading_key` gives them.
        rows: Each row's number and its cells.
        counted: What those numbers count, for messages.
        delimiter: What parts the cells of a CSV file.
    """

    def __init__(
        self,
        path: Path,
        headings: list[str],
        rows: Iterable[tuple[int, list[str]]],
        counted: str = "line",
        delimiter: str = ",",
    ) -> None:
        if len(set(headings)) > MAX_COLUMNS:
            raise HybridsError(
                f"{path} is over the limit of {MAX_COLUMNS:,} columns that are not numbered as "
                "pixels."
            )
        self.path = path
        self.counted = counted
        self.delimiter = delimiter
        self.headings = [heading_key(heading) for heading in headings]
        self.as_written = dict(zip(self.headings, headings, strict=True))
        self.notes: list[str] = []  # For `warn`, once it is known that the table is used.
        self.numbers: list[int] = []
        self._rows: list[list[str]] = []
        for number, cells in rows:
            if any(map(str.strip, cells[len(headings) :])):
                raise HybridsError(
                    f"{path}, line {number}: more cells than headings; quote values that hold the "
                    "separator."
                )
            self.numbers.append(number)
            self._rows.append(cells)

    def __len__(self) -> int:
        return len(self.numbers)

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(f"{self.path}: {note}.", stacklevel=3)

    def where(self, flags: Iterable[object]) -> str:
        """The flagged rows for a message, or nothing."""
        numbers = [number for number, flag in zip(self.numbers, flags, strict=True) if flag]
        return f"{self.counted} {some(numbers)}" if numbers else ""

    def cells(self, heading: str) -> list[str]:
        position = self.headings.index(heading)
        return [
            nfc(readable(row[position].strip())) if position < len(row) else ""
            for row in self._rows
        ]

    def column(self, heading: str, *, gaps: bool = False) -> list[str]:
        """The checked cells of a column; with `gaps`, some may be empty."""
        if self.headings.count(heading) != 1:
            amount = "more than one" if heading in self.headings else "no"
            raise HybridsError(
                f"{self.path} has {amount} column named {heading}; it has "
                f"{some(self.headings, 10)}."
            )
        cells = ["" if cell in _EMPTY else cell for cell in self.cells(heading)]
        if not gaps:
            self._refuse_gaps(heading, [not cell for cell in cells])
        where = self.where(map(_CONTROL.search, cells))
        if where:
            raise HybridsError(
                f"{self.path}: the {heading} on {where} holds control characters; remove them."
            )
        return whole_numbers(cells)

    def _refuse_gaps(self, heading: str, gaps: Sequence[bool]) -> None:
        if any(gaps):
            raise HybridsError(f"{self.path}: no {heading} on {self.where(gaps)}; fill it in.")

    def _asked_for(self, name: str, columns: Columns) -> str | None:
        heading = heading_key(name)
        return heading if columns.required or heading in self.headings else None

    def split_column(self) -> str | None:
        if "split" in self.headings:
            return "split"
        for heading in _SPLIT_COLUMNS:
            if heading in self.headings and "train" in map(
                standard_split, set(self.cells(heading))
            ):
                return heading
        return None

    def spare_columns(self, columns: Columns, taken: Collection[str] = ()) -> list[str]:
        """The columns that name no file, position, split or group, and so could hold labels."""
        busy = {*taken, *FILE_COLUMNS, *GROUP_COLUMNS, *POSITION_COLUMNS, self.split_column()}
        busy |= {*_NOTE_COLUMNS, heading_key(columns.group or "")}
        return [heading for heading in dict.fromkeys(self.headings) if heading not in busy]

    def filled_spare_columns(self, columns: Columns, taken: Collection[str] = ()) -> list[str]:
        return [name for name in self.spare_columns(columns, taken) if any(self.cells(name))]

    def label_column(self, columns: Columns) -> str | None:
        """The column that was asked for, or the one with a usual name."""
        if columns.label or "label" in self.headings:
            return self._asked_for(columns.label or "label", columns)
        filled = self.filled_spare_columns(columns)
        usual = [heading for heading in filled if heading in LABEL_COLUMNS]
        if "tags" in filled and (columns.task == "tags" or not usual):
            return "tags"
        if len(usual) > 1:
            raise HybridsError(
                f"{self.path}: any of {some(usual)} could hold the labels; name one with "
                f"{option('label_column')}."
            )
        return usual[0] if usual else None

    def splits(self) -> list[str] | None:
        heading = self.split_column()
        if not heading:
            return None
        cells = self.column(heading)
        names = {cell: standard_split(cell) or cell.lower() for cell in set(cells)}
        return [names[cell] for cell in cells]

    def group_column(self, columns: Columns) -> str | None:
        if columns.group:
            return self._asked_for(columns.group, columns)
        usual = next((heading for heading in GROUP_COLUMNS if heading in self.headings), None)
        return None if usual == heading_key(columns.label or "") else usual

    def groups(self, columns: Columns, labels: Sequence[object] | None = None) -> list[str] | None:
        """Given `labels`, a row without one may lack its group too."""
        heading = self.group_column(columns)
        if not heading:
            return None
        groups = self.column(heading, gaps=labels is not None)
        if labels is not None:
            rows = zip(groups, labels, strict=True)
            self._refuse_gaps(heading, [not group and label is not None for group, label in rows])
        return groups
