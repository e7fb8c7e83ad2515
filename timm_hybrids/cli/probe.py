"""The probe command."""

from argparse import ArgumentParser, Namespace

from . import flags, options
from .output import Result, result, scores, table

SUMMARY = "find the best adapter for the data and write a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=f"the backbone: {flags.MODEL}")
    flags.learning(parser)
    flags.publishing(parser)


def run(args: Namespace) -> Result:
    from ..api.probe import probe

    report = probe(
        options.data(args),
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
