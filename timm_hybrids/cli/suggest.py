"""The suggest command."""

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from rich.table import Table

from . import flags, options
from .output import Result, result, table, to_document

SUMMARY = "choose the images to label next, and find labels to check"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="a folder of images, with or without labels, or any other data"
    )
    parser.add_argument(
        "--count", type=flags.number(int, 0), default=20, metavar="N", help="default: 20"
    )
    parser.add_argument("--backbones", nargs="+", metavar="MODEL", help="as for fit")
    flags.reading(parser, "white, unless that erases the images")
    parser.add_argument(
        "--seed", type=flags.SEED, default=0, help="for the folds and samples (default: 0)"
    )
    flags.device(parser, "auto")


def _unused_sheet(beside: Path) -> Path:
    """The reader passes over files of such a name."""
    names = (beside.with_name(f"{beside.stem}.sheet-{number}.png") for number in count(1))
    return next(name for name in names if not name.exists())


def run(args: Namespace) -> Result:
    from ..api.suggest import suggest
    from ..output import plots
    from ..output.files import staged_file

    found = options.call(suggest, args, args.data)
    worklist, asked, doubted = found._table, found.to_label.tolist(), found.to_check.tolist()
    sheet = None
    if asked or doubted:
        sheet = _unused_sheet(worklist.path if worklist else Path("suggest"))
        with staged_file(sheet, False) as draft:
            if worklist:
                worklist.add(asked)
            plots.write(found.sheet(), draft)
    lines = worklist.lines() if worklist else {row: row for row in found.names}
    rows = [(lines.get(row, ""), found.names[row], "label it") for row in asked]
    for row, other in zip(doubted, found.likelier, strict=True):
        rows.append(
            (
                lines.get(row, ""),
                found.names[row],
                f"check it: {found._data.labels[row]}, or {other}?",
            )
        )

    told: list[str | Table] = (
        [table(("row" if worklist else "position", "image", "to do"), rows), f"wrote {sheet}"]
        if rows
        else []
    )
    if asked and worklist:
        told.append(
            f"Fill in the labels of these rows of {worklist.path}, then run suggest again, or fit."
        )
    elif asked:
        told.append(
            "These images are no files that a table could name; add their labels to the data itself."
        )
    elif args.count:
        told.append(
            "Every image has a label, or is a copy of one that has. Folders inside DATA are read as classes."
        )
    if not doubted and any(found._data.labels):
        told.append("No label stands out as wrong.")
    written = worklist.path if worklist and worklist.path.exists() else None
    return result(to_document(found) | {"table": written, "sheet": sheet}, *told)
