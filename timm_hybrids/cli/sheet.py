"""The sheet command."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import HybridsError
from . import flags, options
from .output import Result, result, table

if TYPE_CHECKING:
    from ..studies.costs import Costs, Stage

SUMMARY = "shapes and costs side by side"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"{flags.MODEL}; NAME,KEY=VALUE sets arguments"
    )
    parser.add_argument(
        "--input",
        type=flags.SIDE,
        nargs=3,
        metavar=("C", "H", "W"),
        help="default: each model's own",
    )
    parser.add_argument("--latency", action="store_true", help="also time batch 1 on this machine")
    parser.add_argument("--format", choices=("table", "markdown", "csv"), help="default: table")
    parser.add_argument(
        "--patch",
        type=flags.COUNT,
        nargs=3,
        metavar=("KERNEL", "STRIDE", "WIDTH"),
        help="size a bare patch embedding",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="draw tokens and pairs against patch size"
    )
    flags.force(parser)


def _require_usable_flags(args: Namespace) -> None:
    if not (args.models or args.patch or args.plot):
        raise HybridsError("Name a model, or give --patch or --plot together with --input C H W.")
    if (args.patch or args.plot) and not args.input:
        raise HybridsError("--patch and --plot need the image's size; give --input C H W.")
    if args.latency and not args.models:
        raise HybridsError("--latency times models; name one, or leave the flag out.")
    if args.format and args.json:
        raise HybridsError("--format and --json both choose what is printed; give one of them.")
    if args.format and not (args.models or args.patch):
        raise HybridsError("--format is for the table; name a model, or give --patch.")


def _model_row(spec: str, args: Namespace) -> Costs:
    from ..hub.choice import ModelChoice
    from ..hub.resolve import contract, open_model
    from ..studies.costs import model_costs

    name, model_args = options.name_and_keywords(spec)
    choice = ModelChoice(name=name, args=model_args)
    if args.input:
        channels, height, width = args.input
        choice = replace(choice, channels=channels, size=(height, width))
    model = open_model(name, pretrained=False, **choice.constructor_args())
    input_size = args.input or contract(model).preprocessing.input_size
    return model_costs(spec, model, input_size, args.latency)


def _shape(sides: Sequence[int]) -> str:
    return "×".join(map(str, sides))


def _stage_shapes(stages: Sequence[Stage]) -> str:
    """Such as `32×6×6 (4 times), 64×3×3`."""
    entries = []
    for shape, repeats in groupby(_shape(stage["shape"]) for stage in stages):
        count = len(list(repeats))
        entries.append(shape if count == 1 else f"{shape} ({count} times)")
    return ", ".join(entries)


def _cell(field: str, value: Any, bare_numbers: bool) -> object:
    if value is None:
        return ""
    if field == "stages":
        return _stage_shapes(value)
    if field == "input":
        return _shape(value)
    if bare_numbers or isinstance(value, str):
        return value
    return f"{round(value, 2):,}"


def _as_result(rows: Sequence[Costs], form: str | None) -> Result:
    from ..output import markup

    # A patch embedding comes last, and has one field more than a model.
    fields = [field for field in rows[-1] if any(row.get(field) is not None for row in rows)]
    cells = []
    for row in rows:
        cells.append([_cell(field, row.get(field), form == "csv") for field in fields])
    if form == "csv":
        return Result(
            document=lambda: rows, show=lambda: markup.write_csv(sys.stdout, [fields, *cells])
        )
    if form == "markdown":
        return result(rows, markup.table(fields, cells))
    # A terminal is narrow, so there each model gets a column.
    names, *lines = zip(fields, *cells, strict=True)
    return result(rows, table(("", *names[1:]), lines))


def run(args: Namespace) -> Result:
    from ..hub.resolve import model_sources
    from ..output.files import check_file, staged_file
    from ..output.marks import write_picture
    from ..studies.costs import patch_costs, patch_plot

    _require_usable_flags(args)
    inputs: list[Path] = []
    for spec in args.models:
        name, _ = options.name_and_keywords(spec)
        inputs += model_sources(name)
    if args.plot:
        check_file(args.plot, args.force, inputs=inputs)

    rows = [_model_row(spec, args) for spec in args.models]
    if args.patch:
        rows.append(patch_costs(args.input, *args.patch))
    if args.plot:
        with staged_file(args.plot, args.force, inputs=inputs) as draft:
            write_picture(patch_plot(args.input), draft)
    if not rows:
        return result(rows, f"wrote {args.plot}")
    return _as_result(rows, args.format)
