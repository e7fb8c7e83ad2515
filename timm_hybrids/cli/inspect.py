"""The inspect command."""

from argparse import ArgumentParser, Namespace

from . import flags, options
from .output import Result, result

SUMMARY = "plot position embeddings and attention"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser, group_help=None)
    flags.output(parser, "DIR")
    parser.add_argument(
        "--index", type=flags.number(int, 0), default=0, help="which image of DATA (default: 0)"
    )
    flags.device(parser)


def run(args: Namespace) -> Result:
    from ..studies.inside import write_pictures

    data = options.data(args)
    files = options.call(write_pictures, args, args.model, data, args.out)
    return result({"files": files}, *(f"wrote {file}" for file in files))
