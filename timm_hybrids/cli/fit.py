"""The fit command."""

from argparse import ArgumentParser, Namespace

from . import flags, learning, options
from .output import Result

SUMMARY = "train a classifier for small images and write a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help=f"{flags.MODEL} (default: the best that the shipped foundation model allows)")
    parser.add_argument(
        "--method",
        choices=("auto", "head", "fine-tune"),
        default="auto",
        help="without --model: a head on frozen features, or fine-tuning (default: validation chooses)",
    )
    learning.add_flags(parser, "auto, a GPU where there is one")
    flags.loop(parser)
    flags.model_kwargs(parser)
    parser.set_defaults(precision=None, optimizer=None)  # Without --model, these depend on the data.


def run(args: Namespace) -> Result:
    from ..api.fit import fit

    names = "model pretrained method in_chans epochs batch_size lr shift flip precision optimizer"
    fitted = fit(
        args.data,
        **learning.keywords(args),
        **{name: getattr(args, name) for name in names.split()},
        img_size=args.img_size,
        model_args=options.keywords(args.model_kwargs),
    )
    epoch = f" (epoch {fitted.best_epoch})" if fitted.best_epoch else ""
    lines = [f"method: {fitted.method}. {fitted.reason}", *learning.score_lines(fitted), f"wrote {fitted.out}{epoch}"]
    return learning.conclude(args, fitted, *lines)
