"""What the fit and probe commands share."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import flags, options
from .output import Result, result, say

if TYPE_CHECKING:
    from rich.table import Table

    from ..api.results import TrainingResult


def add_flags(parser: ArgumentParser, device: str) -> None:
    flags.learning(parser)
    parser.add_argument(
        "--no-balance",
        dest="balance",
        action="store_false",
        help="leave uneven classes as they are",
    )
    flags.device(parser, device)
    flags.publishing(parser)


def learn(
    function: Callable[..., options.Outcome], args: Namespace, **more: object
) -> options.Outcome:
    """Calls `fit` or `probe` with the flags, and with the command line for the model's card."""
    options.check_push(args)
    words = [word for word in args.argv if word not in ("--json", "--force")]
    command = shlex.join(["timm-hybrids", *words])
    return options.call(function, args, args.data, command=command, log=say, **more)


def score_lines(trained: TrainingResult) -> list[str]:
    from ..tasks.classes.task import BALANCED
    from ..tasks.trained import main_split

    lines = []
    if trained.balanced:
        lines.append(f"{BALANCED} --no-balance turns that off.")
    for split, scores in trained.scores.items():
        lines.append(f"{split}: {scores.headline()}")
        if split == main_split(trained.scores):
            lines += [f"  {line}" for line in scores.details()]
    return lines


def conclude(args: Namespace, trained: TrainingResult, *lines: str | Table) -> Result:
    """Pushes the folder if asked to, unless training was interrupted."""
    if trained.interrupted:
        return result(trained, *lines, status=130)
    pushed = options.push(args, args.out)
    return result(trained, *lines, *pushed)
