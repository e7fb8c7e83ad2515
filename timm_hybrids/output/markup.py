"""Users' text as text, in Markdown and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from ..errors import printable

_MARKDOWN_SIGN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@\t\r]")


def text(value: object) -> str:
    one_line = printable(" ".join(str(value).split()))
    return _MARKDOWN_SIGN.sub(r"\\\g<0>", one_line)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(text, headings), ["---"] * len(headings), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(block: str, language: str = "") -> str:
    longest_run = max(map(len, re.findall("`+", block)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return "\n".join([fence + language, *map(printable, block.split("\n")), fence])


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    for row in rows:
        # The writer quotes a carriage return only if its own line ending has one.
        line = io.StringIO()
        csv.writer(line).writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
        )
        file.write(line.getvalue().removesuffix("\r\n") + "\n")
