"""The sheet command."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ..errors import HybridsError
from . import flags, options
from .output import Result, result, table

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
    parser.add_argument("--format", choices=("table", "markdown", "csv"), default="table")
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


def _model_row(spec: str, args: Namespace) -> Mapping[str, Any]:
    from ..hub.choice import ModelChoice
    from ..hub.resolve import contract, open_model
    from ..studies.costs import model_sheet

    name, keywords = options.name_and_keywords(spec)
    choice = ModelChoice(name, args=keywords)
    if args.input:
        choice = replace(choice, channels=args.input[0], size=tuple(args.input[1:]))
    model = open_model(name, False, **choice.constructor_args())
    return model_sheet(
        spec, model, args.input or contract(model).preprocessing.input_size, args.latency
    )


def _cell(value: Any, plain: bool) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        runs = [
            (shape, len(list(same)))
            for shape, same in groupby(_cell(stage["shape"], plain) for stage in value)
        ]
        return ", ".join(
            shape if count == 1 else f"{shape} ({count} times)" for shape, count in runs
        )
    if isinstance(value, list):
        return "×".join(map(str, value))
    return (
        ""
        if value is None
        else value
        if plain or isinstance(value, str)
        else f"{round(value, 2):,}"
    )


def run(args: Namespace) -> Result:
    from ..hub.resolve import model_sources
    from ..output import markup, plots
    from ..output.files import check_file, staged_file
    from ..studies.costs import patch_plot, patch_sheet

    if not (args.models or args.patch or args.plot) or (
        (args.patch or args.plot) and not args.input
    ):
        raise HybridsError("Name a model, or give --patch or --plot together with --input C H W.")
    inputs = [
        path for spec in args.models for path in model_sources(options.name_and_keywords(spec)[0])
    ]
    if args.plot:
        check_file(args.plot, args.force, inputs=inputs)
    rows = [_model_row(spec, args) for spec in args.models]
    rows += [patch_sheet(args.input, *args.patch)] if args.patch else []
    if args.plot:
        with staged_file(args.plot, args.force, inputs=inputs) as draft:
            plots.write(patch_plot(args.input), draft)
    if not rows:
        return result(rows, f"wrote {args.plot}")
    keys = [key for key in rows[-1] if any(row.get(key) is not None for row in rows)]
    cells = [[_cell(row.get(key), args.format == "csv") for key in keys] for row in rows]
    if args.format == "csv":
        return Result(lambda: rows, lambda: markup.write_csv(sys.stdout, [keys, *cells]))
    if args.format == "markdown":
        return result(rows, markup.table(keys, cells))
    headings, *columns = zip(keys, *cells, strict=True)
    return result(rows, table(("", *headings[1:]), columns))
