"""The fit command."""

from argparse import ArgumentParser, Namespace

from . import flags, options
from .output import Result, result, scores

SUMMARY = "train on small images and write a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=flags.MODEL)
    flags.learning(parser)
    flags.loop(parser)
    flags.model_kwargs(parser)
    flags.publishing(parser)


def run(args: Namespace) -> Result:
    from ..api.fit import fit

    report = fit(
        options.data(args),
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
