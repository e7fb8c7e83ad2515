"""A command's result, and tables for a terminal."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, fields, is_dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ..errors import printable

if TYPE_CHECKING:
    from rich.table import Table


@dataclass
class Result:
    """What --json prints, and what prints the text. Both are functions, so that rows can stream."""

    document: Callable[[], object]
    show: Callable[[], None]
    status: int = 0


def _is_in_document(field: Field[object]) -> bool:
    return field.metadata.get("json", not field.name.startswith("_"))


def to_document(value: object) -> Any:
    """A result as JSON's types.

    A dataclass gives its fields, but for those named _* or with `metadata={"json": False}`.
    """
    if is_dataclass(value):
        names = [field.name for field in fields(value) if _is_in_document(field)]
        return {name: to_document(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {str(key): to_document(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_document(item) for item in value]
    if hasattr(value, "tolist"):  # Arrays, tensors and NumPy's scalars.
        return to_document(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, PurePath):
        return str(value)
    return value


def _print_lines(lines: Iterable[str | Table]) -> None:
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe gets whole rows.
    for line in lines:
        if isinstance(line, str):
            text = "\n".join(printable(part) for part in line.split("\n"))
            console.print(text, soft_wrap=True)
        else:
            console.print(line)


def result(document: object, *lines: str | Table, status: int = 0) -> Result:
    """The result of a command that has all of it at once."""
    return Result(
        document=lambda: to_document(document), show=lambda: _print_lines(lines), status=status
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    return grid


def say(message: str) -> None:
    """A line that is no part of the result."""
    print(printable(message), file=sys.stderr, flush=True)
