"""The glyphs command."""

from argparse import ArgumentParser, Namespace

from . import flags
from .output import Result, result

SUMMARY = "write the glyphs data set as images.npy and metadata.csv"


def add_flags(parser: ArgumentParser) -> None:
    flags.output(parser, "DIR")
    parser.add_argument("--seed", type=flags.SEED, default=0)


def run(args: Namespace) -> Result:
    from ..data.glyphs import write_glyphs

    count = write_glyphs(args.out, args.seed, args.force)
    return result({"out": str(args.out), "images": count}, f"wrote {count} images to {args.out}")
