"""fit, prepare and probe."""

from argparse import Namespace
from pathlib import Path

from ..data.reader import read_data
from ..errors import HybridsError
from . import options
from .output import Result, result, scores, table


def fit(args: Namespace) -> Result:
    from ..api.fit import fit

    report = fit(
        read_data(args.data, args.group),
        options.choice(args, args.model, options.keywords(args.model_kwargs)),
        args.out,
        options.recipe(args),
        seed=args.seed,
        max_labels=args.max_labels,
        license=args.license,
        command=options.command_line(args),
        force=args.force,
    )
    lines = [scores(report["accuracy_by_split"]), f"wrote {report['out']} (epoch {report['best_epoch']})"]
    if report["interrupted"]:
        return result(report, "interrupted: kept the best model so far", *lines, status=130)
    return result(report, *lines, *options.push(args, args.out))


def prepare(args: Namespace) -> Result:
    from ..api.prepare import prepare

    choice = options.choice(args, args.model, options.keywords(args.model_kwargs))
    data = read_data(args.data, args.group)
    if Path(args.data).exists() and Path(args.data).resolve().is_relative_to((args.out / "images").resolve()):
        raise HybridsError(f"prepare would replace {args.data} with its own images; choose another --out.")
    report = prepare(data, choice, args.out, options.recipe(args), args.seed, args.max_labels, args.force)
    return result(report, f"wrote {report['config']}; next:", *report["commands"])


def probe(args: Namespace) -> Result:
    from ..api.probe import probe

    report = probe(
        read_data(args.data, args.group),
        args.model,
        args.out,
        img_size=options.size(args.img_size) or (24, 24),
        background=options.background(args) or "white",
        seed=args.seed,
        max_labels=args.max_labels,
        license=args.license,
        command=options.command_line(args),
        force=args.force,
    )
    best = sorted(report["candidates"], key=lambda row: -row["cv_accuracy"])[:5]
    named = [("raw pixels", report["pixels"]), ("usual recipe", report["usual_recipe"]), ("chosen", report["chosen"])]
    rows = [
        (
            name,
            *("" if row[key] is None else row[key] for key in ("size", "depth", "pool", "invert")),
            f"{row['macs'] / 1e6:,.0f}",
            f"{row['cv_accuracy']:.1%} ± {row['standard_error']:.1%}",
        )
        for name, row in [*named, *(("", row) for row in best if row != report["chosen"])]
    ]
    grid = table(("", "size", "depth", "pool", "inverted", "MMACs", "cross-validated accuracy"), rows)
    verdict = [] if report["beats_pixels"] else ["The backbone does not beat raw pixels here; try `timm-hybrids fit`."]
    return result(
        report, grid, *verdict, scores(report["accuracy_by_split"]), f"wrote {args.out}", *options.push(args, args.out)
    )
