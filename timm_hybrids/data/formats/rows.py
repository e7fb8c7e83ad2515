"""CSV and JSON Lines files as headings and rows of text."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from ...errors import HybridsError
from ..dataset import require_memory, require_rows
from ..images import has_image_suffix
from .columns import FILE_COLUMNS, GROUP_COLUMNS, LABEL_COLUMNS, Table, heading_key

Row = tuple[int, list[str]]  # The number of the line on which it ends, and its cells.

JSON_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
MAX_LINE = 2**22
FEWEST_PIXELS = 25
NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")

_GLANCE = 2000  # Enough cells to tell what a row is.
_USUAL_HEADINGS = {*LABEL_COLUMNS, *FILE_COLUMNS, *GROUP_COLUMNS, "split", "pixels"}


@dataclass(frozen=True)
class OpenTable:
    """`headings` is None if the first row is data."""

    headings: list[str] | None
    rows: Iterator[Row]
    delimiter: str = ","


class _Likeness(NamedTuple):
    """How much a row looks like the top of a table. The earlier fields count more."""

    holds_pixels: bool
    usual_headings: int
    is_full: bool
    usual_width: int


def _require_limits(path: Path) -> None:
    require_memory(path.stat().st_size, str(path))
    count = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(MAX_LINE), b""):
            breaks = block.count(b"\n") or block.count(b"\r")
            if not breaks:  # It is the last block, or its line is too long.
                return
            count += breaks
            require_rows(count, str(path))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise HybridsError(
                f"{path}, line {number} is over the limit of {MAX_LINE:,} characters; use an .npy "
                "file."
            )
        yield line


def _joined(cells: list[str], span: range | None) -> list[str]:
    if not span:
        return cells
    return [*cells[: span.start], ";".join(cells[span.start : span.stop]), *cells[span.stop :]]


def _split_around(line: str, delimiter: str, span: range) -> list[str] | None:
    """A plain line as `_joined` would give it, without a string for each pixel; else None."""
    cells_after = line.count(delimiter) + 1 - span.stop
    if '"' in line or cells_after < 0 or (delimiter != ";" and ";" in line):
        return None
    *before, rest = line.split(delimiter, span.start)
    inside, *after = rest.rsplit(delimiter, cells_after)
    return [*before, inside.replace(delimiter, ";"), *after]


def _rows(lines: Iterable[str], delimiter: str, span: range | None = None) -> Iterator[Row]:
    """The rows of a CSV file that are not empty."""
    lines = iter(lines)
    number = 0
    for line in lines:
        cells = _split_around(line, delimiter, span) if span else None
        if cells is None:
            reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=True)
            cells = _joined(next(reader), span)
            number += reader.line_num
        else:
            number += 1
        if any(cell.strip().strip(";" if span else "") for cell in cells):
            yield number, cells


def _is_data(cells: list[str]) -> bool:
    """Whether a row holds a file name or pixels. Columns that are numbered 0, 1, 2 are headings."""
    numbers = [cell.strip() for cell in cells if NUMBER.fullmatch(cell)]
    if len(numbers) < FEWEST_PIXELS:
        return any(
            has_image_suffix(cell.strip()) or len(cell.split()) >= FEWEST_PIXELS for cell in cells
        )
    counting = [str(number) for number in range(len(numbers) + 1)]
    return numbers not in (counting[:-1], counting[1:])


def _width(cells: list[str]) -> int:
    """Split at its decimal commas, a row has as many cells, but they hold the real delimiter."""
    texts = (cell.strip() for cell in cells)
    return sum(bool(text) and ";" not in text and "\t" not in text for text in texts)


def _likeness(cells: list[str], usual_width: int, wanted: str | None) -> _Likeness:
    is_full = 2 * _width(cells) > usual_width
    holds_pixels = is_full and usual_width >= FEWEST_PIXELS
    may_be_headings = is_full and not holds_pixels and len(cells) < 100
    keys = set(map(heading_key, cells)) if may_be_headings else set()
    usual_headings = len(keys & _USUAL_HEADINGS) + len(keys & {"label", wanted})
    return _Likeness(holds_pixels, usual_headings, is_full, usual_width)


def _find_top(head: list[str], wanted: str | None) -> tuple[str, int]:
    """The delimiter, and which row is the table's first, below any title."""
    candidates: dict[tuple[str, int], _Likeness] = {}
    for delimiter in ",;\t|":
        try:
            rows = [cells[:_GLANCE] for _, cells in _rows(head, delimiter)]
        except csv.Error:  # With the wrong delimiter, a wide row is one cell that is too long.
            continue
        widths = Counter(map(_width, reversed(rows)))
        for position, cells in enumerate(rows):
            [(usual_width, _)] = widths.most_common(1)
            candidates[delimiter, position] = _likeness(cells, usual_width, wanted)
    return max(candidates, key=candidates.__getitem__, default=(",", 0))


def _head(lines: Iterator[str]) -> list[str]:
    """Enough lines to find the top of the table in."""
    head = []
    filled = 0
    size = 0
    for line in lines:
        head.append(line)
        filled += bool(line.strip(',;|" \t\r\n'))
        size += len(line)
        if filled == 21 or (filled > 4 and size > 2**18):
            break
    return head


def _open_csv(lines: Iterator[str], wanted: str | None, span: range | None) -> OpenTable:
    head = _head(lines)
    delimiter, position = _find_top(head, wanted)
    _, top = next(islice(_rows(head, delimiter), position, None), (0, []))
    headings = None if _is_data(top[:_GLANCE]) else top
    rows_above = position if headings is None else position + 1
    rows = islice(_rows(chain(head, lines), delimiter, span), rows_above, None)
    return OpenTable(headings=headings, rows=rows, delimiter=delimiter)


def as_cell(value: object) -> str:
    """A typed value, as it would stand in a CSV file."""
    is_nan = value != value
    return "" if value is None or is_nan else str(value)


def _open_json_lines(lines: Iterator[str], path: Path, span: range | None) -> OpenTable:
    records = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records[number] = {key: as_cell(value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            raise HybridsError(
                f"{path}, line {number} is no JSON object; write one on each line."
            ) from None
    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    require_memory(8 * len(headings) * len(records), str(path))
    rows = (
        (number, _joined([record.get(key, "") for key in headings], span))
        for number, record in records.items()
    )
    return OpenTable(headings=headings, rows=rows)


@contextmanager
def open_rows(
    path: Path, wanted: str | None = None, span: range | None = None
) -> Iterator[OpenTable]:
    """Opens a table to read its rows one by one.

    Args:
        path: The file.
        wanted: A heading to look for.
        span: The cells of a row at these positions come as one, joined by `;`.
    """
    try:
        if not path.is_file():  # A pipe could be read only once.
            raise HybridsError(f"{path} is no regular file; save the table first.")
        _require_limits(path)
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in JSON_SUFFIXES:
                yield _open_json_lines(_lines(file, path), path, span)
            else:
                yield _open_csv(_lines(file, path), wanted and heading_key(wanted), span)
    except UnicodeDecodeError as error:
        raise HybridsError(
            f"{path} is not UTF-8 ({error.reason}); save it as UTF-8, or as CSV UTF-8."
        ) from error
    except csv.Error as error:
        raise HybridsError(
            f"Cannot read {path}: {error}; look for an open quote, or use an .npy file."
        ) from error
    except OSError as error:
        raise HybridsError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise HybridsError(f"Cannot read {path}: not enough memory.") from error


def read_table(path: Path, wanted: str | None = None) -> Table:
    """The whole of a table. Columns without headings are called 1, 2 and so on."""
    with open_rows(path, wanted) as opened:
        rows = list(opened.rows)
    headings = opened.headings
    if headings is None:
        _, first_cells = rows[0]
        headings = [str(position + 1) for position in range(len(first_cells))]
    return Table(path, headings, rows, delimiter=opened.delimiter)
