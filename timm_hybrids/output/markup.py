"""Users' text as text, in Markdown and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from ..errors import printable


def text(value: object) -> str:
    special = r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", printable(" ".join(str(value).split())))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(text, headings), ["---"] * len(headings), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(block: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
    return "\n".join([fence + language, *map(printable, block.split("\n")), fence])


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    live = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@\t\r]")
    for row in rows:
        # The writer quotes a carriage return only if its own line ending has one.
        line = io.StringIO()
        csv.writer(line).writerow(
            f"'{cell}" if isinstance(cell, str) and live.match(cell) else cell for cell in row
        )
        file.write(line.getvalue().removesuffix("\r\n") + "\n")
