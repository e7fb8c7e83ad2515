"""The fit command."""

from argparse import ArgumentParser, Namespace

from ..contracts import Branch
from . import flags, learning, options
from .output import Result

SUMMARY = "train a classifier or a detector for small images and write a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", help=f"{flags.MODEL} (default: a head on the backbones that suit the images)"
    )
    parser.add_argument(
        "--method",
        choices=("auto", "head", "fine-tune", "one-class"),
        default="auto",
        help="without --model: a head on frozen features, fine-tuning, or a detector (default: by the labels)",
    )
    parser.add_argument("--backbones", nargs="+", metavar="MODEL", help="the only backbones to try")
    parser.add_argument(
        "--max-parameters", type=flags.COUNT, metavar="N", help="the most that the model may have"
    )
    learning.add_flags(parser, "auto")
    flags.loop(parser)
    flags.model_kwargs(parser)
    parser.set_defaults(
        precision=None, optimizer=None
    )  # Without --model, these depend on the data.


def _branch_line(branch: Branch) -> str:
    if not branch.levels:
        return f"branch: {branch.backbone}"
    costs = f"{branch.parameters:,} parameters" if branch.parameters else "shared weights"
    read = "{} at {}×{}, levels {}".format(
        branch.view, *branch.size, ", ".join(map(str, branch.levels))
    )
    return f"branch: {branch.backbone} on {read} ({costs}, {branch.macs / 1e6:,.0f} MMACs)"


def run(args: Namespace) -> Result:
    from ..api.fit import fit

    fitted = learning.learn(fit, args, model_args=options.keywords(args.model_kwargs))
    epoch = f" (epoch {fitted.best_epoch})" if fitted.best_epoch else ""
    lines = [f"method: {fitted.method}. {fitted.reason}", *map(_branch_line, fitted.branches)]
    lines += [f"test: {fitted.detection}"] if fitted.detection else learning.score_lines(fitted)
    return learning.conclude(args, fitted, *lines, f"wrote {fitted.out}{epoch}")
