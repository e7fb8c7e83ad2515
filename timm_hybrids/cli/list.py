"""The list command."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from .output import Result, result, table

if TYPE_CHECKING:
    from ..weights.registry import Record

SUMMARY = "models, weights, licences, and whether each can be had now"


def add_flags(parser: ArgumentParser) -> None:
    """There are none but --json."""


def _availability(record: "Record | None") -> str:
    from ..weights.fetch import local_file, local_folder

    if record is None:
        return "no weights"
    if local_folder(record):
        return "shipped" if record.folder else "installed"
    if local_file(record):
        return "cached"
    if record.graft:
        return "downloads from the Hub"
    return "downloads (link untested)" if record.url else "by hand, then convert --install"


def _row(architecture: str, record: "Record | None") -> dict[str, Any]:
    from ..hub.resolve import contract
    from ..models.first_use import verified
    from ..weights.fetch import local_file

    known = record.summary if record else contract(architecture)
    return {
        "model": architecture,
        "tag": known.tag,
        "input": known.preprocessing.input_size,
        "training_data": known.training_data if record else None,
        "license": known.license if record else None,
        "available": bool(record and local_file(record)),
        "availability": _availability(record),
        "verified": verified(record) if record else None,
    }


def run(args: Namespace) -> Result:
    from ..models import ARCHITECTURES
    from ..weights.registry import records_of

    rows = [_row(name, record) for name in ARCHITECTURES for record in records_of(name) or (None,)]
    outcomes = {True: ", verified", False: ", FAILED its check", None: ""}
    cells = [
        (
            row["model"],
            row["tag"] or "",
            "×".join(map(str, row["input"])),
            row["license"] or "",
            row["availability"] + outcomes[row["verified"]],
        )
        for row in rows
    ]
    return result(rows, table(("model", "tag", "input", "licence", "weights"), cells))
