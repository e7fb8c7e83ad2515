"""The predict command."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import printable
from . import flags, options
from .output import Result, to_document

if TYPE_CHECKING:
    from ..tasks.predictions import Prediction, Predictions

SUMMARY = "one row per image, and scores where DATA has labels"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    parser.add_argument("--format", choices=("table", "csv"), default="table")
    parser.add_argument(
        "--top-k", type=flags.COUNT, default=1, metavar="K", help="list the K likeliest classes"
    )
    parser.add_argument(
        "--min-probability", type=float, metavar="P", help="call an answer under this unsure"
    )
    flags.false_alarm_rate(parser, "the share of usual images that may be called unfamiliar")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="NOVELTY",
        help="flag images over this, whatever the rate",
    )
    parser.add_argument(
        "--skip-damaged", action="store_true", help="leave out and name images that cannot be read"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="draw the images that most deserve a look"
    )
    parser.add_argument("--maps", type=Path, metavar="DIR", help="write each image's map there")
    flags.force(parser)
    flags.device(parser)


def _boolean(value: bool | None) -> str | None:
    return None if value is None else str(value).lower()


def _boxes(row: Prediction) -> str:
    return "; ".join(" ".join(map(str, region.box)) for region in row.regions or ())


def _csv_cells(row: Prediction) -> dict[str, object]:
    """The first six are always there. Every row of one model has the same others."""
    cells: dict[str, object] = {
        "image": row.image,
        "label": row.label if row.value is None else row.value,
        "probability": row.probability,
        "true_label": row.true_label,
        "unfamiliar": _boolean(row.unfamiliar),
        "novelty": row.novelty,
    }
    if row.tags is None:
        for rank, guess in enumerate(row.top[1:], 2):
            cells |= {f"label_{rank}": guess.label, f"probability_{rank}": guess.probability}
    else:
        cells |= {f"probability_{guess.label}": guess.probability for guess in row.top}
    if row.unsure is not None:
        cells["unsure"] = _boolean(row.unsure)
    if row.regions is not None:
        cells["regions"] = _boxes(row)
    if row.interval is not None:
        cells |= {"low": row.interval[0], "high": row.interval[1]}
    return cells


def _csv_rows(predictions: Predictions, for_terminal: bool) -> Iterator[list[object]]:
    def shown(cell: object) -> object:
        return printable(cell) if for_terminal and isinstance(cell, str) else cell

    yield [shown(heading) for heading in _csv_cells(predictions.predictions[0])]
    for row in predictions.predictions:
        yield [shown(cell) for cell in _csv_cells(row).values()]


def _remarks(row: Prediction, scored: bool) -> Iterator[str]:
    if row.unsure:
        yield "unsure"
    if row.interval:
        yield f"from {row.interval[0]:.6g} to {row.interval[1]:.6g}"
    if scored and row.true_label not in (None, row.label):
        yield f"true: {row.true_label}"
    if row.regions:
        yield f"at {_boxes(row)}"
    elif row.unfamiliar:
        yield f"unfamiliar (novelty {row.novelty:.1f})"
    if row.tags is None:
        yield from (f"or {guess.label} {guess.probability:.3f}" for guess in row.top[1:])


def _table_lines(predictions: Predictions) -> Iterator[str]:
    # Not a rich table, which takes a millisecond a row.
    has_probability = predictions.predictions[0].probability is not None
    lines = [("image", "probability" if has_probability else "novelty", "label", "")]
    for row in predictions.predictions:
        if row.probability is not None:
            figure = f"{row.probability:.3f}"
        else:
            figure = "" if row.novelty is None else f"{row.novelty:.2f}"
        remarks = "; ".join(_remarks(row, scored=bool(predictions.scores)))
        lines.append((printable(row.image), figure, printable(row.label), printable(remarks)))
    image_width = max(len(line[0]) for line in lines)
    label_width = max(len(line[2]) for line in lines)
    for image, figure, label, remarks in lines:
        yield f"{image:{image_width}}  {figure:>11}  {label:{label_width}}  {remarks}".rstrip()


def _summary(predictions: Predictions) -> Iterator[str]:
    for split, scores in predictions.scores.items():
        yield f"{split}: {scores.headline()}"
        yield from (f"  {line}" for line in scores.details())
    if len(predictions.accuracy_by_split) > 1:
        yield f"overall accuracy {predictions.accuracy:.2%}"
    if predictions.detection:
        yield str(predictions.detection)
        yield from (f"  {line}" for line in predictions.detection.details())
    if predictions.unsure is not None:
        yield f"Unsure answers: {predictions.unsure.sum()} of {len(predictions.unsure)}."
    yield predictions.note
    yield from (f"skipped {name}" for name in predictions.skipped)


def run(args: Namespace) -> Result:
    from ..api.predict import predict
    from ..output.markup import write_csv

    predictions = options.call(
        predict, args, args.model, args.data, keep_probabilities=False, maps=args.maps or False
    )

    def show() -> None:
        as_csv = args.format == "csv"
        if as_csv:
            write_csv(sys.stdout, _csv_rows(predictions, sys.stdout.isatty()))
        else:
            sys.stdout.writelines(f"{line}\n" for line in _table_lines(predictions))
        written = [f"wrote {path}" for path in (args.maps, args.plot) if path]
        for line in [*_summary(predictions), *written]:
            print(printable(line), file=sys.stderr if as_csv else sys.stdout)

    return Result(lambda: to_document(predictions), show)
