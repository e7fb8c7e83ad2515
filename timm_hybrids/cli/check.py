"""The check command."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from . import flags, options
from .output import Result, result

SUMMARY = "contract and domain-shift report"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    parser.add_argument("--false-alarm-rate", type=float, default=0.01, metavar="P", help="default: 0.01")
    parser.add_argument("--fail-on-shift", action="store_true", help="exit with status 1 on a shift")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the images' statistics beside the reference")
    flags.force(parser)


def run(args: Namespace) -> Result:
    from .. import plots
    from ..drift.batch import check_data
    from ..drift.plot import shift_plot
    from ..files import check_output, staged_file
    from ..hub.resolve import open_model

    if args.plot:
        check_output(args.plot, args.force, folder=False)
    data, model, background = options.data(args), open_model(args.model), options.background(args)
    rows = options.rows(data, args.split)
    report = check_data(model, data, rows, args.false_alarm_rate, background)
    if args.plot:
        with staged_file(args.plot, args.force) as draft:
            plots.write(shift_plot(model, data, rows, background), draft)
    return result(asdict(report), str(report), status=int(args.fail_on_shift and bool(report.shifted)))
