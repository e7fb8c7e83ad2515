"""The check command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from . import flags, options
from .output import Result, result

if TYPE_CHECKING:
    from ..inference.shift.batch import ShiftReport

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


def _exit_status(report: ShiftReport) -> int:
    """1 for a shift, 3 if nothing could be tested, and otherwise 0."""
    if report.shifted is not None:
        return 1 if report.shifted else 0
    # The batch is too small for a test, so each image's own verdict decides.
    if report.unfamiliar is not None:
        return 1 if report.unfamiliar else 0
    return 3


def run(args: Namespace) -> Result:
    from ..api.check import check

    report = options.call(check, args, args.model, args.data)
    status = _exit_status(report) if args.fail_on_shift else 0
    return result(report, str(report), status=status)
