"""The check command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import flags, options
from .output import Result, result

SUMMARY = "contract and domain-shift report"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    flags.false_alarm_rate(parser, "for the batch, and for each image")
    parser.add_argument(
        "--fail-on-shift",
        action="store_true",
        help="exit with status 1 on a shift, and 3 if nothing could be tested",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="PNG",
        help="draw the images' statistics, and the oddest images",
    )
    flags.force(parser)
    flags.device(parser)


def run(args: Namespace) -> Result:
    from ..api.check import check

    report = options.call(check, args, args.model, args.data)
    # Where the batch is too small for a test, each image's own verdict decides.
    failed = report.shifted or (report.shifted is None and report.unfamiliar)
    status = 1 if failed else 3 if report.shifted is None and report.unfamiliar is None else 0
    return result(report, str(report), status=status if args.fail_on_shift else 0)
