"""The check command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import flags, options
from .output import Result, result

SUMMARY = "contract and domain-shift report"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    flags.false_alarm_rate(parser, "for the batch, and for each image")
    parser.add_argument("--fail-on-shift", action="store_true", help="exit with status 1 on a shift")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the images' statistics, and the oddest images")
    flags.force(parser)
    flags.device(parser)


def run(args: Namespace) -> Result:
    from ..api.check import check

    report = check(
        args.model,
        options.data(args),
        false_alarm_rate=args.false_alarm_rate,
        split=args.split,
        background=args.background,
        plot=args.plot,
        force=args.force,
        device=args.device,
    )
    return result(report, str(report), status=int(args.fail_on_shift and bool(report.shifted)))
