"""The prepare command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import HybridsError
from . import flags, options
from .output import Result, result

SUMMARY = "write DIR/train.yaml and images for timm's train.py -c"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=flags.MODEL)
    flags.learning(parser)
    flags.recipe(parser)
    flags.model_kwargs(parser)


def run(args: Namespace) -> Result:
    from ..api.prepare import prepare

    choice = options.choice(args, args.model, options.keywords(args.model_kwargs))
    data = options.data(args)
    if Path(args.data).exists() and Path(args.data).resolve().is_relative_to((args.out / "images").resolve()):
        raise HybridsError(f"prepare would replace {args.data} with its own images; choose another --out.")
    report = prepare(data, choice, args.out, options.recipe(args), args.seed, args.max_labels, args.force)
    return result(report, f"wrote {report['config']}; next:", *report["commands"])
