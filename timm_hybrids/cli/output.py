"""A command's result, and tables for a terminal."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass
class Result:
    """Functions, so that a command can stream its rows in either form."""

    document: Callable[[], Any]
    show: Callable[[], None]
    status: int = 0


def result(document: Any, *lines: str | Table, status: int = 0) -> Result:
    def show() -> None:
        console = Console(highlight=False, markup=False, emoji=False)
        if not console.is_terminal:
            console.width = 1000  # A pipe gets whole rows.
        for line in lines:
            console.print(line, soft_wrap=isinstance(line, str))

    return Result(lambda: document, show, status)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(heading), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    return grid


def scores(by_split: dict[str, float]) -> str:
    return ", ".join(f"{name} accuracy {value:.2%}" for name, value in by_split.items())
