"""The fit command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..contracts import Branch
from ..errors import some
from . import flags, learning, options
from .output import Result

if TYPE_CHECKING:
    from ..api.results import FitResult

SUMMARY = "learn classes, numbers, tags or good parts from images, and write a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", help=f"{flags.MODEL} (default: a head on the backbones that suit the images)"
    )
    parser.add_argument(
        "--method",
        choices=("auto", "head", "fine-tune", "one-class"),
        default="auto",
        help="a head on frozen features, fine-tuning, or a detector (default: by the labels)",
    )
    parser.add_argument(
        "--task",
        choices=("classes", "numbers", "tags"),
        help="what the labels are (default: what they look like)",
    )
    parser.add_argument(
        "--ignore", type=Path, metavar="MASK", help="for a detector: what is white is not inspected"
    )
    parser.add_argument("--backbones", nargs="+", metavar="MODEL", help="the only backbones to try")
    parser.add_argument(
        "--max-parameters", type=flags.COUNT, metavar="N", help="the most that the model may have"
    )
    learning.add_flags(parser, "auto")
    flags.loop(parser)
    flags.model_kwargs(parser)
    parser.set_defaults(precision=None, optimizer=None)  # These depend on the data.


def _branch_line(branch: Branch) -> str:
    if not branch.levels:
        return f"branch: {branch.backbone}"
    height, width = branch.size
    levels = ", ".join(map(str, branch.levels))
    weights = f"{branch.parameters:,} parameters" if branch.parameters else "shared weights"
    return (
        f"branch: {branch.backbone} on {branch.view} at {height}×{width}, levels {levels} "
        f"({weights}, {branch.macs / 1e6:,.0f} MMACs)"
    )


def _report(fitted: FitResult) -> Iterator[str]:
    yield f"method: {fitted.method}. {fitted.reason}"
    yield from map(_branch_line, fitted.branches)
    if fitted.input_size and fitted.seconds_per_image:
        _, height, width = fitted.input_size
        milliseconds = 1000 * fitted.seconds_per_image
        time = f"{milliseconds:,.{0 if milliseconds >= 10 else 1}f} ms"
        yield f"looks at {height}×{width} pixels, and takes about {time} an image here"
    if fitted.strays:
        names = some(fitted.stray_names, 20)
        yield f"left out {len(fitted.strays)} image(s) as unlike the rest: {names}"
    if fitted.threshold is not None:
        yield f"flags an image whose novelty is over {fitted.threshold:.3g}"
    if fitted.detection:
        yield f"test: {fitted.detection}"
        yield from (f"  {line}" for line in fitted.detection.details())
    yield from learning.score_lines(fitted)
    epoch = f" (epoch {fitted.best_epoch})" if fitted.best_epoch else ""
    yield f"wrote {fitted.out}{epoch}"


def run(args: Namespace) -> Result:
    from ..api.fit import fit

    fitted = learning.learn(fit, args, model_args=options.keywords(args.model_kwargs))
    return learning.conclude(args, fitted, *_report(fitted))
