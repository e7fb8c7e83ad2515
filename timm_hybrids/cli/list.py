"""The list command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .output import Result, result, table

if TYPE_CHECKING:
    from ..weights.registry import Record

SUMMARY = "models, weights, licences, and whether each can be had now"
_HEADINGS = ("model", "tag", "input", "licence", "weights")
_OUTCOME_OF_CHECK = {True: ", verified", False: ", FAILED its check", None: ""}


@dataclass(frozen=True, kw_only=True)
class Row:
    """One tag, or an architecture that has none. The fields are the keys of the JSON."""

    model: str
    tag: str | None = None
    input: tuple[int, int, int]
    training_data: str | None = None
    license: str | None = None
    available: bool = False
    availability: str = "no weights"
    verified: bool | None = None

    def cells(self) -> tuple[str, ...]:
        return (
            self.model,
            self.tag or "",
            "×".join(map(str, self.input)),
            self.license or "",
            self.availability + _OUTCOME_OF_CHECK[self.verified],
        )


def add_flags(parser: ArgumentParser) -> None:
    """There are none but --json."""


def _availability(record: Record) -> str:
    from ..weights.fetch import local_file, local_folder

    if local_folder(record):
        return "shipped" if record.folder else "installed"
    if local_file(record):
        return "cached"
    if record.graft:
        return "downloads from the Hub"
    if record.url:
        return "downloads (link untested)"
    return "by hand, then convert --install"


def _tag_row(record: Record) -> Row:
    from ..models.first_use import verified
    from ..weights.fetch import local_file

    contract = record.summary
    return Row(
        model=contract.architecture,
        tag=contract.tag,
        input=contract.preprocessing.input_size,
        training_data=contract.training_data,
        license=contract.license,
        available=local_file(record) is not None,
        availability=_availability(record),
        verified=verified(record),
    )


def run(args: Namespace) -> Result:
    from ..hub.resolve import contract
    from ..models import ARCHITECTURES
    from ..weights.registry import records_of

    rows = []
    for architecture in ARCHITECTURES:
        records = records_of(architecture)
        rows += [_tag_row(record) for record in records]
        if not records:
            input_size = contract(architecture).preprocessing.input_size
            rows.append(Row(model=architecture, input=input_size))
    return result(rows, table(_HEADINGS, [row.cells() for row in rows]))
