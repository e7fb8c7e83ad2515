"""The one place that writes to a user's table. It goes by heading, and keeps all else as it is."""

import codecs
import csv
import errno
import io
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import HybridsError
from ...output.files import check_file, staged_file
from .rows import JSON_SUFFIXES, read_table

Cells = Mapping[str, str]  # By the keys of their headings.


def _csv_line(cells: Sequence[str], delimiter: str, ending: str) -> str:
    line = io.StringIO()
    # The writer quotes a line break only if its own line ending has one.
    csv.writer(line, delimiter=delimiter, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n") + ending


def _cannot_write(path: Path, error: OSError) -> HybridsError:
    return HybridsError(f"Cannot write to {path}: {error.strerror}; close it if it is open.")


def _write_through(path: Path, content: bytes, mode: str) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _changed_meanwhile(path: Path) -> HybridsError:
    return HybridsError(f"{path} was changed by another program just now; try again.")


def _append(path: Path, old: bytes, more: bytes) -> None:
    try:
        if path.read_bytes() != old:
            raise _changed_meanwhile(path)
        _write_through(path, more, "ab")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            os.truncate(path, len(old))  # Half a label would be read as a class.
        raise _cannot_write(path, error) from error


def require_writable(path: Path) -> None:
    """Refuses a table that could not be made, added to or replaced."""
    try:
        check_file(path, force=True)
    except HybridsError as error:
        raise HybridsError(
            f"Cannot write the labels to {path}; make the folder writable, or work on a copy."
        ) from error
    if path.exists() and not os.access(path, os.W_OK):
        raise HybridsError(f"{path} is read-only; make it writable, or work on a copy.")


def replace_table(path: Path, old: bytes, new: bytes) -> None:
    """Whole or not at all, and only while the file still holds `old`."""
    with staged_file(path, force=True) as draft:
        _write_through(draft, new, "xb")
        shutil.copymode(path, draft)
        if path.read_bytes() != old:
            raise _changed_meanwhile(path)


def create_table(path: Path, headings: Sequence[str], for_unicode: bool) -> None:
    """Excel takes a file for UTF-8 only behind a mark, which some other programs dislike."""
    mark = codecs.BOM_UTF8 if for_unicode else b""
    try:
        _write_through(path, mark + _csv_line(headings, ",", "\n").encode(), "xb")
    except OSError as error:
        raise _cannot_write(path, error) from error


class TableFile:
    """A CSV or JSON Lines file that holds `content`.

    A row is given by its position in `table`, or by the one that `write` gave it. `table` stays
    as it was read.
    """

    def __init__(self, path: Path, wanted: str | None = None) -> None:
        self.path = path
        self.content = path.read_bytes()
        self.table = read_table(path, wanted)
        self._is_json = path.suffix.lower() in JSON_SUFFIXES
        text = self.content.decode("utf-8-sig", errors="surrogateescape")
        self._ending = next((ending for ending in ("\r\n", "\r") if ending in text), "\n")

        # A record is a line, or the several lines of a row with a line break in a cell.
        lines = io.StringIO(text, newline="").readlines()
        last_lines = list(range(1, len(lines) + 1)) if self._is_json else self._last_lines(lines)
        bounds = zip([0, *last_lines], last_lines, strict=False)
        self._records = ["".join(lines[start:end]) for start, end in bounds]
        record_ending_on = {line: index for index, line in enumerate(last_lines)}
        try:
            self._record_of_row = [record_ending_on[line] for line in self.table.numbers]
        except KeyError:
            raise _changed_meanwhile(path) from None

    def _last_lines(self, lines: list[str]) -> list[int]:
        reader = csv.reader(lines, delimiter=self.table.delimiter, skipinitialspace=True)
        return [reader.line_num for _ in reader]

    def spreadsheet_rows(self) -> list[int]:
        """The number that a spreadsheet shows beside each row. It hides a first line `sep=;`."""
        hidden = bool(self._records and re.fullmatch(r"sep=.\s*", self._records[0]))
        return [index + 1 - hidden for index in self._record_of_row]

    def _record(self, cells: Cells, old: str = "") -> str:
        """The text of a row with these cells, and in its other columns those of `old`."""
        if self._is_json:
            record = json.loads(old) if old else dict.fromkeys(self.table.as_written.values())
            for heading, cell in cells.items():
                record[self.table.as_written[heading]] = cell or None
            return json.dumps(record) + self._ending
        lines = io.StringIO(old, newline="")
        row = next(csv.reader(lines, delimiter=self.table.delimiter, skipinitialspace=True), [])
        row += [""] * (len(self.table.headings) - len(row))
        for heading, cell in cells.items():
            row[self.table.headings.index(heading)] = cell
        return _csv_line(row, self.table.delimiter, self._ending)

    def write(self, changes: Mapping[int, Cells], new_rows: Sequence[Cells]) -> range:
        """Sets cells of some rows and adds others, all or nothing. Gives the new rows' positions.

        If rows are only added, no byte that is there is written again.
        """
        records = list(self._records)
        for row, cells in changes.items():
            index = self._record_of_row[row]
            records[index] = self._record(cells, old=records[index])
        if new_rows and not records[-1].endswith(("\n", "\r")):
            records[-1] += self._ending
        records += map(self._record, new_rows)
        mark = codecs.BOM_UTF8 if self.content.startswith(codecs.BOM_UTF8) else b""
        content = mark + "".join(records).encode()
        if changes:
            replace_table(self.path, old=self.content, new=content)
        else:
            _append(self.path, old=self.content, more=content[len(self.content) :])

        first_new = len(self._record_of_row)
        self._record_of_row += range(len(self._records), len(records))
        self._records = records
        self.content = content
        return range(first_new, len(self._record_of_row))
