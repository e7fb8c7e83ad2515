"""The table of labels that `suggest` adds rows to. What is in it is never rewritten."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import HybridsError, some
from .dataset import Dataset, nfc
from .formats.columns import Columns, Table
from .formats.label_tables import Finder, read_table, split_of
from .formats.rows import JSON_SUFFIXES, TABLE_SUFFIXES, delimiter_of
from .images import ImageFiles, has_image_suffix

NEW_TABLE = "labels.csv"


class Worklist:
    """The table that labels the image files at `source`, or the one that will."""

    def __init__(self, source: Path, data: Dataset, columns: Columns) -> None:
        root, self.columns = source if source.is_dir() else source.parent, columns
        self.images, tables = data.sources[: len(data)], data.sources[len(data) :]
        self.finder = Finder(self.images, root)
        self.path = next(
            (path for path in tables if split_of(path, root) != "test"), root / NEW_TABLE
        )
        if self.path.exists() and self.path not in tables and len(read_table(self.path, columns)):
            raise HybridsError(
                f"The labels are not from {self.path}; pass that table as the data, or move it away."
            )

    @classmethod
    def of(cls, source: object, data: Dataset, columns: Columns) -> "Worklist | None":
        """None unless the images are files in a folder, since a table labels them by name."""
        if not isinstance(source, str | os.PathLike) or not isinstance(data.image, ImageFiles):
            return None
        path = Path(source)
        files = isinstance(data.image.items[0], Path) and (
            path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES
        )
        return cls(path, data, columns) if files else None

    def _read(self) -> tuple[Table, str]:
        table = read_table(self.path, self.columns)
        heading = (
            self.finder.file_column(table, self.columns)
            if len(table)
            else next(iter(table.headings), None)
        )
        if heading is None or len(table.headings) < 2:
            raise HybridsError(
                f"{self.path} needs a column of file names and one of labels; mend it or move it away."
            )
        return table, heading

    def lines(self) -> dict[int, int]:
        """For each image that has a row, its line."""
        if not self.path.exists():
            return {}
        (table, heading), rows = self._read(), {path: row for row, path in enumerate(self.images)}
        place = self.finder.folder_of(table), split_of(table.path, self.finder.root)
        named = zip(table.column(heading), table.numbers, strict=True)
        return {
            rows[path]: line for name, line in named for path in self.finder.find(name, *place)[:1]
        }

    def _name(self, image: Path) -> str:
        """Behind ./, no spreadsheet takes a name for a formula, a number or a date."""
        name = Path(os.path.relpath(image, self.path.parent)).as_posix()
        if re.search(r"[\x00-\x1f\ud800-\udfff\\]|\s$", name):
            raise HybridsError(f"A table cannot hold the name {some([image])}; rename the file.")
        return nfc(name if name[0].isalnum() and has_image_suffix(name) else f"./{name}")

    def _new_rows(self, names: Sequence[str]) -> bytes:
        (table, heading), old = self._read(), self.path.read_bytes()
        ending = next((own for own in ("\r\n", "\r") if own.encode() in old), "\n")
        rows = [table.new_row(heading, name) for name in names]
        if self.path.suffix.lower() in JSON_SUFFIXES:
            text = "".join(
                json.dumps({key: cell or None for key, cell in row}) + ending for row in rows
            )
        else:
            text = _csv(
                ([cell for _, cell in row] for row in rows),
                delimiter_of(self.path, self.columns.label),
                ending,
            )
        return (text if old.endswith((b"\n", b"\r")) else ending + text).encode()

    def add(self, rows: Iterable[int]) -> None:
        """Appends a row with no label for each of these images that has none."""
        listed = self.lines()
        if not (names := [self._name(self.images[row]) for row in rows if row not in listed]):
            return
        if exists := self.path.exists():
            content = self._new_rows(names)
        else:  # Excel takes a file for UTF-8 only behind this mark, which some other programs dislike.
            mark = b"" if all(map(str.isascii, self.finder.relative.values())) else codecs.BOM_UTF8
            content = (
                mark
                + _csv([("file", "label"), *((name, "") for name in names)], ",", "\n").encode()
            )
        try:
            with self.path.open("ab" if exists else "xb") as file:
                file.write(content)
        except OSError as error:
            raise HybridsError(
                f"Cannot add to {self.path}: {error.strerror}; close it if it is open."
            ) from error


def _csv(rows: Iterable[Sequence[str]], delimiter: str, ending: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    return text.getvalue()
