"""The suggest command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table

from . import flags, options
from .output import Result, result, table, to_document

if TYPE_CHECKING:
    from ..api.suggest import Suggestions

SUMMARY = "choose the images to label next, and find labels to check"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="a folder of images, with or without labels, or any other data"
    )
    parser.add_argument(
        "--count", type=flags.number(int, 0), default=20, metavar="N", help="default: 20"
    )
    parser.add_argument("--task", choices=("classes", "numbers", "tags"), help="as for fit")
    parser.add_argument("--backbones", nargs="+", metavar="MODEL", help="as for fit")
    flags.reading(parser, "white, unless that erases the images")
    parser.add_argument(
        "--seed", type=flags.SEED, default=0, help="for the folds and samples (default: 0)"
    )
    flags.device(parser, "auto")


def _unused_sheet(beside: Path) -> Path:
    names = (beside.with_name(f"{beside.stem}.sheet-{number}.png") for number in count(1))
    return next(name for name in names if not name.exists())


def _write(suggestions: Suggestions) -> Path:
    """Adds the rows to the table of labels, and draws the sheet, whose path it returns."""
    from ..output.files import staged_file
    from ..output.marks import write_picture

    worklist = suggestions._table
    sheet = _unused_sheet(worklist.path if worklist else Path("suggest"))
    with staged_file(sheet, force=False) as draft:
        if worklist:
            worklist.add(suggestions.to_label.tolist())
        write_picture(suggestions.sheet(), draft)
    return sheet


def _to_do(suggestions: Suggestions) -> Table:
    jobs = [(row, "label it") for row in suggestions.to_label.tolist()]
    for row, likelier in zip(suggestions.to_check.tolist(), suggestions.likelier, strict=True):
        jobs.append((row, f"check it: {suggestions._data.labels[row]}, or {likelier}?"))
    worklist = suggestions._table
    numbers = worklist.lines() if worklist else {row: row for row in suggestions.names}
    rows = [(numbers.get(row, ""), suggestions.names[row], job) for row, job in jobs]
    return table(("row" if worklist else "position", "image", "to do"), rows)


def _next_step(suggestions: Suggestions) -> str:
    if not len(suggestions.to_label):
        return (
            "Every image has a label, or is a copy of one that has. Folders inside DATA are read "
            "as classes."
        )
    if not suggestions._table:
        return (
            "These images are no files that a table could name; add their labels to the data "
            "itself."
        )
    path = suggestions._table.path
    return f"Fill in the labels of these rows of {path}, then run suggest again, or fit."


def run(args: Namespace) -> Result:
    from ..api.suggest import suggest

    suggestions = options.call(suggest, args, args.data)
    sheet = None
    told: list[str | Table] = []
    if len(suggestions.to_label) or len(suggestions.to_check):
        sheet = _write(suggestions)
        told += [_to_do(suggestions), f"wrote {sheet}"]
    if args.count:
        told.append(_next_step(suggestions))
    if not len(suggestions.to_check) and any(suggestions._data.labels):
        told.append("No label stands out as wrong.")

    worklist = suggestions._table
    table_path = worklist.path if worklist and worklist.path.exists() else None
    return result(to_document(suggestions) | {"table": table_path, "sheet": sheet}, *told)
