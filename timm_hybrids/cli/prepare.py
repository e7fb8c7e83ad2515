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
    data = options.data(args)
    prepared = options.call(prepare, args, data, choice, args.out, options.recipe(args), log=say)
    return result(prepared, f"wrote {prepared.config}; next:", *prepared.commands)
