"""CSV and JSON Lines files as headings and rows of text."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from ...errors import HybridsError
from ..dataset import require_memory, require_rows
from ..images import has_image_suffix
from .columns import FILE_COLUMNS, GROUP_COLUMNS, LABEL_COLUMNS, heading_key

Row = tuple[int, list[str]]  # With its line number.
Opened = tuple[
    list[str] | None, Iterator[Row]
]  # The headings, or None if the first row is data, and the rows.

JSON_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
MAX_LINE = 2**22
_GLANCE = 2000  # Enough cells to tell what a row is.
FEWEST_PIXELS = 25
NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_KNOWN = {*LABEL_COLUMNS, *FILE_COLUMNS, *GROUP_COLUMNS, "split", "pixels"}


def _require_limits(path: Path) -> None:
    size, count = path.stat().st_size, 0
    require_memory(size, str(path))
    with path.open("rb") as file:
        # A block without a line break ends the count: it is the last, or its line is too long.
        while (block := file.read(MAX_LINE)) and (
            breaks := block.count(b"\n") or block.count(b"\r")
        ):
            count += breaks
            require_rows(count, str(path))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise HybridsError(
                f"{path}, line {number} is over the limit of {MAX_LINE:,} characters; use an .npy file."
            )
        yield line


def _joined(cells: list[str], span: range | None) -> list[str]:
    return (
        [*cells[: span.start], ";".join(cells[span.start : span.stop]), *cells[span.stop :]]
        if span
        else cells
    )


def _rows(lines: Iterable[str], delimiter: str, span: range | None = None) -> Iterator[Row]:
    """The rows of a CSV file that are not empty."""
    lines, number = iter(lines), 0
    for line in lines:
        after = line.count(delimiter) + 1 - span.stop if span and '"' not in line else -1
        if (
            span and after >= 0 and (delimiter == ";" or ";" not in line)
        ):  # Spares making a string of each pixel.
            *start, rest = line.split(delimiter, span.start)
            inside, *end = rest.rsplit(delimiter, after)
            number, cells = number + 1, [*start, inside.replace(delimiter, ";"), *end]
        else:
            reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=True)
            cells, number = _joined(next(reader), span), number + reader.line_num
        if any(cell.strip().strip(";" if span else "") for cell in cells):
            yield number, cells


def _is_data(cells: list[str]) -> bool:
    """Whether a row holds a file name or pixels. Columns that are numbered 0, 1, 2 are headings."""
    numbers = [cell.strip() for cell in cells if NUMBER.fullmatch(cell)]
    if len(numbers) < FEWEST_PIXELS:
        return any(
            has_image_suffix(cell.strip()) or len(cell.split()) >= FEWEST_PIXELS for cell in cells
        )
    return not any(
        numbers == [str(first + step) for step in range(len(numbers))] for first in (0, 1)
    )


def _find_top(head: list[str], wanted: str | None) -> tuple[str, int]:
    """The delimiter and the first row of the table, below any title: the row that looks most like headings."""
    candidates = []
    for delimiter in ",;\t|":
        try:
            rows = [cells[:_GLANCE] for _, cells in _rows(head, delimiter)]
        except csv.Error:  # With the wrong delimiter, a wide row is one cell that is too long.
            continue
        # Split at its decimal commas, a row has as many cells, but they hold the real delimiter.
        filled = [
            sum(bool(cell.strip()) and not {*";\t"} & {*cell.strip()} for cell in cells)
            for cells in rows
        ]
        usual = Counter(reversed(filled)).most_common(1)[0][0] if rows else 0
        for position, cells in enumerate(rows):
            full = 2 * filled[position] > usual
            keys = {heading_key(cell) for cell in cells} if full and len(cells) < 100 else set()
            known = len(keys & _KNOWN) + len(keys & {"label", wanted})
            wide = full and usual >= FEWEST_PIXELS
            candidates.append(((wide, 0 if wide else known, full, usual), delimiter, position))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (",", 0)


def _head(lines: Iterator[str]) -> list[str]:
    head: list[str] = []
    filled = size = 0
    for line in lines:
        head.append(line)
        filled, size = filled + bool(line.strip(',;|" \t\r\n')), size + len(line)
        if filled == 21 or (filled > 4 and size > 2**18):
            break
    return head


def delimiter_of(path: Path, wanted: str | None) -> str:
    with path.open(encoding="utf-8-sig") as file:
        return _find_top(_head(file), wanted and heading_key(wanted))[0]


def _csv(lines: Iterator[str], wanted: str | None, span: range | None) -> Opened:
    delimiter, position = _find_top(head := _head(lines), wanted)
    _, top = next(islice(_rows(head, delimiter), position, None), (0, []))
    headings = None if _is_data(top[:_GLANCE]) else top
    return headings, islice(
        _rows(chain(head, lines), delimiter, span), position + (headings is not None), None
    )


def as_cell(value: object) -> str:
    """A typed value, as it would stand in a CSV file."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None or value != value else str(value)


def _json_lines(lines: Iterator[str], path: Path, span: range | None) -> Opened:
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                records.append(
                    (number, {key: as_cell(cell) for key, cell in json.loads(line).items()})
                )
            except (ValueError, AttributeError, RecursionError):
                raise HybridsError(
                    f"{path}, line {number} is no JSON object; write one on each line."
                ) from None
    headings = list(dict.fromkeys(key for _, record in records for key in record))
    require_memory(8 * len(headings) * len(records), str(path))
    return headings, (
        (number, _joined([record.get(key, "") for key in headings], span))
        for number, record in records
    )


@contextmanager
def open_rows(path: Path, wanted: str | None = None, span: range | None = None) -> Iterator[Opened]:
    """`wanted` is a heading to look for. The cells of a row at the positions in `span` come as one, joined by `;`."""
    try:
        if not path.is_file():  # A pipe could be read only once.
            raise HybridsError(f"{path} is no regular file; save the table first.")
        _require_limits(path)
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in JSON_SUFFIXES:
                yield _json_lines(_lines(file, path), path, span)
            else:
                yield _csv(_lines(file, path), wanted and heading_key(wanted), span)
    except UnicodeDecodeError as error:
        raise HybridsError(
            f"{path} is not UTF-8 ({error.reason}); save it as UTF-8, or as CSV UTF-8."
        ) from error
    except csv.Error as error:
        raise HybridsError(
            f"Cannot read {path}: {error}; look for an open quote, or use an .npy file."
        ) from error
    except (OSError, MemoryError) as error:
        raise HybridsError(
            f"Cannot read {path}: {getattr(error, 'strerror', 'not enough memory')}."
        ) from error
