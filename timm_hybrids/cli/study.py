"""sheet, compare, inspect and glyphs."""

import sys
from argparse import Namespace
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from .. import markup, plots
from ..data.glyphs import write_glyphs
from ..data.preprocess import decode
from ..data.reader import read_data
from ..errors import HybridsError, first_line
from ..files import check_output, staged_file, staged_folder
from ..hub.resolve import contract, open_model, require_weights
from ..inference.costs import model_sheet, patch_plot, patch_sheet
from ..studies.compare import compare as run_comparison
from ..studies.inside import pictures
from ..studies.report import accuracy_table, difference_table
from ..training.job import ModelChoice
from . import options
from .output import Result, result, table
from .parser import make_parser


def _model_row(spec: str, args: Namespace) -> dict[str, Any]:
    name, keywords = options.name_and_keywords(spec)
    choice = ModelChoice(name, args=keywords)
    if args.input:
        choice = replace(choice, channels=args.input[0], size=tuple(args.input[1:]))
    model = open_model(name, False, **choice.constructor_args())
    return model_sheet(spec, model, args.input or contract(model).preprocessing.input_size, args.latency)


def _cell(value: Any, plain: bool) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        runs = [(shape, len(list(same))) for shape, same in groupby(_cell(stage["shape"], plain) for stage in value)]
        return ", ".join(shape if count == 1 else f"{shape} ({count} times)" for shape, count in runs)
    if isinstance(value, list):
        return "×".join(map(str, value))
    return "" if value is None else value if plain or isinstance(value, str) else f"{round(value, 2):,}"


def sheet(args: Namespace) -> Result:
    if not (args.models or args.patch or args.plot) or ((args.patch or args.plot) and not args.input):
        raise HybridsError("Name a model, or give --patch or --plot together with --input C H W.")
    if args.plot:
        check_output(args.plot, args.force, folder=False)
    rows = [_model_row(spec, args) for spec in args.models] + (
        [patch_sheet(args.input, *args.patch)] if args.patch else []
    )
    if args.plot:
        with staged_file(args.plot, args.force) as draft:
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


def _config_flags(path: Path) -> tuple[str | None, list[str]]:
    """A config's DATA, and its other keys as flags, so that the parser checks them like any others."""
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # Every value stays text.
    except yaml.YAMLError as error:
        raise HybridsError(f"{path} is not valid YAML: {first_line(error)}") from error
    if not isinstance(config, dict):
        raise HybridsError(f"{path} must map flag names to values, such as `epochs: 10`.")
    data, flags = config.pop("data", None), []
    for key, value in config.items():
        flag = "--" + key.replace("_", "-")
        if not value:
            raise HybridsError(f"{path}: {key} has no value; give one or remove the line.")
        if key in ("flip", "pretrained") and str(value).lower() in ("true", "yes", "false", "no"):
            flags += [flag] * (value.lower() in ("true", "yes"))
        else:
            flags += [flag, *map(str, value if isinstance(value, list) else [value])]
    return data and str(data), flags


def compare(args: Namespace) -> Result:
    if args.config:
        source, flags = _config_flags(args.config)
        try:
            defaults = make_parser().parse_args(["compare", *flags, "--out", str(args.out)])
        except HybridsError as error:
            raise HybridsError(f"{args.config}: {error}") from error
        typed = {word.partition("=")[0] for word in args.argv}
        for name, value in vars(defaults).items():
            if name != "data" and "--" + name.replace("_", "-") not in typed:
                setattr(args, name, value)
        args.data = args.data or source
    if not args.data or not args.models:
        raise HybridsError("compare needs DATA and --models, on the command line or in --config.")
    report = run_comparison(
        read_data(args.data, args.group),
        [(spec, options.choice(args, *options.name_and_keywords(spec))) for spec in args.models],
        args.out,
        options.recipe(args),
        args.seeds,
        split_seed=args.seed,
        max_labels=args.max_labels,
        force=args.force,
    )
    return result(
        report, table(*accuracy_table(report)), "", table(*difference_table(report)), f"wrote {args.out}/report.md"
    )


def inspect(args: Namespace) -> Result:
    check_output(args.out, args.force)
    data, model = read_data(args.data, args.group), open_model(args.model)
    known, rows = require_weights(model).preprocessing, options.rows(data, args.split)
    if args.index >= len(rows):
        raise HybridsError(f"--index {args.index} is past the last of {len(rows)} images.")
    known = replace(known, background=options.background(args) or known.background)
    drawn = pictures(model, decode(data, [rows[args.index]], known)[0], known)
    if not drawn:
        raise HybridsError(f"{args.model} has no position embedding or attention that inspect can draw.")
    with staged_folder(
        args.out, args.force, stale=("attention.png", "layer_attention.png", "position_similarity.png")
    ) as folder:
        for name, canvas in drawn.items():
            plots.write(canvas, folder / name)
    files = [str(args.out / name) for name in drawn]
    return result({"files": files}, *(f"wrote {file}" for file in files))


def glyphs(args: Namespace) -> Result:
    count = write_glyphs(args.out, args.seed, args.force)
    return result({"out": str(args.out), "images": count}, f"wrote {count} images to {args.out}")
