"""The list command."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from .output import Result, result, table

if TYPE_CHECKING:
    from ..weights.registry import Record

SUMMARY = "models, weights, licences, and whether each can be had now"


def add_flags(parser: ArgumentParser) -> None:
    """There are none but --json."""


def _availability(record: "Record | None") -> tuple[bool, str]:
    """Whether the weights are on this machine, and how to get them."""
    from huggingface_hub import try_to_load_from_cache

    from ..weights.fetch import WEIGHTS, download_path, local_folder

    if record is None:
        return False, "no weights"
    if local_folder(record):
        return True, "shipped" if record.folder else "installed"
    if record.graft:
        cached = isinstance(try_to_load_from_cache(f"timm/{record.graft}", WEIGHTS), str)
        return cached, "cached" if cached else "downloads from the Hub"
    if record.url:
        cached = download_path(record.url).is_file()
        return cached, "cached" if cached else "downloads (link untested)"
    return False, "by hand, then convert --install"


def run(args: Namespace) -> Result:
    from ..hub.resolve import contract
    from ..models import ARCHITECTURES
    from ..weights.registry import records_of

    rows: list[dict[str, Any]] = []
    for architecture in ARCHITECTURES:
        for record in records_of(architecture) or (None,):
            known = record.summary if record else contract(architecture)
            available, how = _availability(record)
            rows.append(
                {
                    "model": architecture,
                    "tag": known.tag,
                    "input": known.preprocessing.input_size,
                    "training_data": known.training_data if record else None,
                    "license": known.license if record else None,
                    "available": available,
                    "availability": how,
                }
            )
    cells = [
        (row["model"], row["tag"] or "", "×".join(map(str, row["input"])), row["license"] or "", row["availability"])
        for row in rows
    ]
    return result(rows, table(("model", "tag", "input", "licence", "weights"), cells))
