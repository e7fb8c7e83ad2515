"""The predict command."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from . import flags, options
from .output import Result, printable, to_document

if TYPE_CHECKING:
    from ..inference.predictions import Predictions

SUMMARY = "one row per image, and scores where DATA has labels"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    parser.add_argument("--format", choices=("table", "csv"), default="table")
    parser.add_argument(
        "--top-k", type=flags.COUNT, default=1, metavar="K", help="list the K likeliest classes"
    )
    flags.false_alarm_rate(parser, "the share of usual images that may be called unfamiliar")
    parser.add_argument(
        "--skip-damaged", action="store_true", help="leave out and name images that cannot be read"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="PNG",
        help="draw the most confident errors, the least sure images, or a detector's oddest",
    )
    parser.add_argument(
        "--maps", type=Path, metavar="DIR", help="for a detector: write each image's map there"
    )
    flags.force(parser)
    flags.device(parser)


def _csv_rows(found: Predictions) -> Iterator[list[object]]:
    ranks = range(2, len(found.predictions[0].top) + 1)
    others = [f"{name}_{rank}" for rank in ranks for name in ("label", "probability")]
    yield ["image", "label", "probability", "true_label", "unfamiliar", "novelty", *others]
    for row in found.predictions:
        flagged = None if row.unfamiliar is None else str(row.unfamiliar).lower()
        guesses = [cell for guess in row.top[1:] for cell in (guess.label, guess.probability)]
        yield [
            row.image,
            row.label,
            row.probability,
            row.true_label,
            flagged,
            row.novelty,
            *guesses,
        ]


def _table_lines(found: Predictions) -> Iterator[str]:
    # Not a rich table, which takes a millisecond a row.
    rows = [("image", "probability" if found.predictions[0].top else "novelty", "label", "")]
    for row in found.predictions:
        remarks = (
            [f"true: {row.true_label}"]
            if found.scores and row.true_label not in (None, row.label)
            else []
        )
        if row.unfamiliar and row.top:
            remarks.append(f"unfamiliar (novelty {row.novelty:.1f})")
        remarks += [f"or {guess.label} {guess.probability:.3f}" for guess in row.top[1:]]
        chance = f"{row.novelty:.2f}" if row.probability is None else f"{row.probability:.3f}"
        rows.append((printable(row.image), chance, printable(row.label), "; ".join(remarks)))
    names, labels = (max(len(cells[column]) for cells in rows) for column in (0, 2))
    for image, probability, label, remark in rows:
        yield f"{image:{names}}  {probability:>11}  {label:{labels}}  {printable(remark)}".rstrip()


def _summary(found: Predictions) -> Iterator[str]:
    from ..inference.scores import headline, worst_classes

    for split, scores in found.scores.items():
        yield f"{split}: {headline(scores)}"
        if worst := worst_classes(scores):
            yield f"  lowest recall: {worst}"
    if len(found.accuracy_by_split) > 1:
        yield f"overall accuracy {found.accuracy:.2%}"
    if found.detection:
        yield str(found.detection)
    yield found.note
    yield from (f"skipped {name}" for name in found.skipped)


def run(args: Namespace) -> Result:
    from ..api.predict import predict
    from ..output.markup import write_csv

    found = options.call(
        predict, args, args.model, args.data, keep_probabilities=False, maps=args.maps or False
    )

    def show() -> None:
        if args.format == "csv":
            rows = _csv_rows(found)
            if sys.stdout.isatty():
                rows = (
                    [printable(cell) if isinstance(cell, str) else cell for cell in row]
                    for row in rows
                )
            write_csv(sys.stdout, rows)
        else:
            sys.stdout.writelines(f"{line}\n" for line in _table_lines(found))
        for line in [
            *_summary(found),
            *(f"wrote {path}" for path in (args.maps, args.plot) if path),
        ]:
            print(printable(line), file=sys.stderr if args.format == "csv" else sys.stdout)

    return Result(lambda: to_document(found), show)
