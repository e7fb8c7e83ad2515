"""The prepare command."""

from argparse import ArgumentParser, Namespace

from . import flags, options
from .output import Result, result, say

SUMMARY = "write DIR/train.yaml and images for timm's train.py -c"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=flags.MODEL)
    flags.learning(parser)
    flags.recipe(parser)
    flags.model_kwargs(parser)
    flags.device(parser, "auto")


def run(args: Namespace) -> Result:
    from ..api.prepare import prepare

    choice = options.choice(args, args.model, options.keywords(args.model_kwargs))
    done = options.call(
        prepare, args, options.data(args), choice, args.out, options.recipe(args), log=say
    )
    return result(done, f"wrote {done.config}; next:", *done.commands)
