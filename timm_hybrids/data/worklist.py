"""The table of labels for a folder of images: where `suggest` asks, and where answers go."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import HybridsError, option, some
from .dataset import Dataset, nfc
from .formats.columns import FILE_COLUMNS, LABEL_COLUMNS, Columns, Table
from .formats.finder import Finder, split_of
from .formats.folder_tables import is_meant_for_labels
from .formats.label_cells import label_columns
from .formats.label_tables import mask_columns
from .formats.rows import TABLE_SUFFIXES, read_table
from .formats.table_file import Cells, TableFile, create_table, replace_table, require_writable
from .images import ImageFiles, has_image_suffix
from .targets import parse_number

NEW_TABLE = "labels.csv"


def refuse_unsafe(labels: Iterable[str]) -> None:
    """A label has no escape, as a name has in ./, that every reader of the table would undo."""
    for label in labels:
        is_formula = re.match(r"\s*[=+@-].", label) and parse_number(label) is None
        if is_formula or re.search(r"[\x00-\x1f\ud800-\udfff]", label):
            raise HybridsError(
                f"A table cannot hold the label {label!r} safely; begin it with a letter or a "
                "digit, and keep it on one line."
            )


@dataclass(frozen=True, kw_only=True)
class _Rows:
    """An open table, and for each image that it names the `positions` of its rows there."""

    file: TableFile
    file_column: str
    split_column: str | None
    positions: dict[int, list[int]]


@dataclass(frozen=True, kw_only=True)
class _LabelColumn:
    """For each image that the table names, its label as written.

    If the table has a column of groups, `grouped` are the images whose cell there is filled.
    """

    heading: str
    cells: dict[int, str]
    grouped: set[int] | None


class Worklist:
    """The table that labels the image files at `source`, or the one that will.

    Every method looks at the file anew, so an edit in a spreadsheet meanwhile is kept. It is
    parsed again only after such an edit. Images are given by their rows in `data`.
    """

    def __init__(self, source: Path, data: Dataset, columns: Columns) -> None:
        root = source if source.is_dir() else source.parent
        self._data = data
        self._columns = Columns(label=columns.label, group=columns.group, required=False)
        self._images = data.sources[: len(data)]
        self._finder = Finder(self._images, root)
        self.path = (
            self._choose_table(data.sources[len(data) :], root) if source.is_dir() else source
        )
        self._content = self._read()
        self._outside_edits = 0
        self._rows: _Rows | None = None
        self._labels: _LabelColumn | None = None

    @classmethod
    def of(cls, source: object, data: Dataset, columns: Columns) -> "Worklist | None":
        """None unless the images are files in a folder, since a table labels them by name."""
        if not isinstance(source, str | os.PathLike) or not isinstance(data.image, ImageFiles):
            return None
        path = Path(source)
        is_folder_or_table = path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES
        if is_folder_or_table and isinstance(data.image.items[0], Path):
            return cls(path, data, columns)
        return None

    def _choose_table(self, used: Iterable[Path], root: Path) -> Path:
        """The first table of training labels. A log or a list of groups is never written to."""
        used = list(used)
        for path in used:
            if split_of(path, root) not in ("train", None):
                continue
            table = read_table(path, self._columns.label)
            spare = self._spare_columns(table)
            has_label_column = spare or table.label_column(self._columns)
            if has_label_column and is_meant_for_labels(table, self._columns):
                return path
            if len(spare) == 1 and any(table.cells(spare[0])) and not self._has_class_folders():
                raise HybridsError(
                    f"It is unclear whether the column {spare[0]} of {path} holds labels; if so, "
                    f"pass {option('label_column', spare[0])}, and else move the table away."
                )
        path = root / NEW_TABLE
        if path.exists() and path not in used and len(read_table(path, self._columns.label)):
            fix = "pass that table as the data, or move it away"
            raise HybridsError(self._data.objection or f"The labels are not from {path}; {fix}.")
        return path

    def _has_class_folders(self) -> bool:
        pairs = zip(self._images, self._data.labels, strict=True)
        return any(label in image.parts for image, label in pairs)

    def _file_column(self, table: Table) -> str | None:
        """The column that names images; in a table without rows, the one that is meant to."""
        if len(table):
            return self._finder.file_column(table, self._columns)
        usual = [heading for heading in FILE_COLUMNS if heading in table.headings]
        labels = (*LABEL_COLUMNS, table.label_column(self._columns))
        others = [heading for heading in table.headings if heading not in labels]
        if usual or len(others) == 1:
            return (usual or others)[0]
        return None

    def _spare_columns(self, table: Table) -> list[str]:
        file_column = self._file_column(table)
        taken = [file_column, *mask_columns(table)] if file_column else []
        return table.spare_columns(self._columns, taken)

    def _read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise HybridsError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _start_from(self, content: bytes | None) -> None:
        self._content = content
        self._rows = None
        self._labels = None

    def outside_edits(self) -> int:
        """A count that grows whenever another program is found to have changed the table."""
        content = self._read()
        if content != self._content:
            self._start_from(content)
            self._outside_edits += 1
        return self._outside_edits

    def _open(self) -> _Rows:
        self.outside_edits()
        if self._rows:
            return self._rows
        file = TableFile(self.path, self._columns.label)
        file_column = self._file_column(file.table)
        if file_column is None or len(file.table.headings) < 2:
            raise HybridsError(
                f"{self.path} needs a column of file names, headed file, and one of labels; mend "
                "it or move it away."
            )
        self._rows = _Rows(
            file=file,
            file_column=file_column,
            split_column=file.table.split_column(),
            positions=self._positions(file.table, file_column),
        )
        return self._rows

    def _positions(self, table: Table, file_column: str) -> dict[int, list[int]]:
        """For each image that the table names, the positions of its rows there."""
        row_of = {image: row for row, image in enumerate(self._images)}
        folder = self._finder.folder_of(table.path)
        table_split = split_of(table.path, self._finder.root)
        splits: Sequence[str | None] = table.splits() or [table_split] * len(table)
        positions: dict[int, list[int]] = {}
        for position, name in enumerate(table.column(file_column)):
            images = self._finder.find(name, folder, table_split)
            if len(images) > 1:
                images = self._finder.find(name, folder, splits[position]) or images
            if images:
                positions.setdefault(row_of[images[0]], []).append(position)
        return positions

    def lines(self) -> dict[int, int]:
        """For each image that the table names, the number of its row in a spreadsheet."""
        if not self.path.exists():
            return {}
        rows = self._open()
        numbers = rows.file.spreadsheet_rows()
        return {row: numbers[places[-1]] for row, places in rows.positions.items()}

    def _name(self, row: int) -> str:
        """Behind ./, no spreadsheet takes a name for a formula, a number or a date."""
        image = self._images[row]
        name = Path(os.path.relpath(image, self.path.parent)).as_posix()
        if re.search(r"[\x00-\x1f\ud800-\udfff\\]|\s$", name):
            raise HybridsError(f"A table cannot hold the name {some([image])}; rename the file.")
        return nfc(name if name[0].isalnum() and has_image_suffix(name) else f"./{name}")

    def _open_or_create(self) -> _Rows:
        if not self.path.exists():
            self.outside_edits()
            only_ascii = all(map(str.isascii, self._finder.relative.values()))
            create_table(self.path, ("file", "label"), for_unicode=not only_ascii)
            self._start_from(self._read())
        return self._open()

    def _write(self, rows: _Rows, cells_by_image: Mapping[int, Cells]) -> None:
        """Sets these cells, in new rows for the images that have none."""
        changes = {}
        new_rows = {}
        for row, cells in cells_by_image.items():
            if row in rows.positions:
                changes.update(dict.fromkeys(rows.positions[row], cells))
                continue
            new_rows[row] = {**cells, rows.file_column: self._name(row)}
            if rows.split_column:
                new_rows[row][rows.split_column] = self._data.splits[row] or "train"
        new_positions = rows.file.write(changes, list(new_rows.values()))
        self._content = rows.file.content
        for row, position in zip(new_rows, new_positions, strict=True):
            rows.positions[row] = [position]

    def add(self, rows: Iterable[int]) -> None:
        """Appends a row with no label for each of these images that has none."""
        listed = self.lines()
        names = {row: self._name(row) for row in rows if row not in listed}
        if names:
            self._write(self._open_or_create(), {row: {} for row in names})
            self._start_from(self._content)

    def _label_heading(self, table: Table, file_column: str) -> str:
        taken = [file_column, *mask_columns(table)]
        spare = self._spare_columns(table)
        usual = [heading for heading in spare if heading in LABEL_COLUMNS]
        headings = label_columns(table, self._columns, taken) or usual or spare
        if len(headings) != 1:
            raise HybridsError(
                f"{self.path} has no single column of labels; give it one, headed label."
            )
        return headings[0]

    def _label_column(self, rows: _Rows) -> _LabelColumn:
        if self._labels:
            return self._labels
        table = rows.file.table

        def cells_of(heading: str) -> dict[int, str]:
            cells = table.cells(heading)
            return {row: max(cells[at] for at in places) for row, places in rows.positions.items()}

        heading = self._label_heading(table, rows.file_column)
        group_column = table.group_column(self._columns)
        grouped = None
        if group_column:
            grouped = {row for row, group in cells_of(group_column).items() if group}
        self._labels = _LabelColumn(heading=heading, cells=cells_of(heading), grouped=grouped)
        return self._labels

    def label_cells(self) -> dict[int, str]:
        """For each image that the table names, its label as it is written there, maybe empty."""
        if not self.path.exists():
            return {}
        return dict(self._label_column(self._open()).cells)

    def require_writable(self) -> None:
        """Refuses a table that cannot be written, or that the reader would then refuse."""
        require_writable(self.path)
        root = self._finder.root
        homes = (root.resolve(), self.path.resolve().parent)
        folders = {image.parent for image in self._images}
        links = [image for image in self._images if image.is_symlink()]
        outside = [
            path
            for path in (*sorted(folders), *links)
            if not any(map(Path(os.path.realpath(path)).is_relative_to, homes))
        ]
        if outside:
            raise HybridsError(
                f"A table cannot name {some(outside)}, which lead outside {root} through a link; "
                "pass the folder that holds the images."
            )

    def _require_groups(self, labels: Mapping[int, str | None], grouped: set[int]) -> None:
        """A label in a row without its group would make the whole table unreadable."""
        lacking = [self._name(row) for row, label in labels.items() if label and row not in grouped]
        if lacking:
            raise HybridsError(
                f"{self.path} has a column of groups, but no group for {some(lacking)}; give each "
                "image a row with its group there first."
            )

    def set_labels(self, labels: Mapping[int, str | None]) -> None:
        """Writes these images' labels, and adds the rows that are lacking. None empties a cell."""
        if not labels:
            return
        refuse_unsafe(filter(None, labels.values()))
        rows = self._open_or_create()
        column = self._label_column(rows)
        if column.grouped is not None:
            self._require_groups(labels, column.grouped)
        cells = {row: label or "" for row, label in labels.items()}
        self._write(rows, {row: {column.heading: cell} for row, cell in cells.items()})
        column.cells.update(cells)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """A refusal inside takes back what was written inside."""
        edits = self.outside_edits()
        before = self._content
        try:
            yield
        except HybridsError:
            is_our_change = self.outside_edits() == edits and self._content != before
            if is_our_change and self._content is not None:
                if before is None:
                    self.path.unlink()
                else:
                    replace_table(self.path, old=self._content, new=before)
                self._start_from(before)
            raise
