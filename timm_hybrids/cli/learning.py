"""What the fit and probe commands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from . import flags, options
from .output import Result, result, say

if TYPE_CHECKING:
    from rich.table import Table

    from ..api.results import TrainingResult


def add_flags(parser: ArgumentParser, device: str) -> None:
    flags.learning(parser)
    parser.add_argument("--no-balance", action="store_true", help="leave uneven classes as they are")
    parser.add_argument("--device", help=f"cpu, cuda, cuda:N, mps or auto (default: {device})")
    flags.publishing(parser)


def keywords(args: Namespace) -> dict[str, Any]:
    return {
        **{name: getattr(args, name) for name in ("group", "max_labels", "seed", "device", "out", "force", "license")},
        "label_column": args.label,
        "background": args.background,
        "balance": not args.no_balance,
        "command": options.command_line(args),
        "log": say,
    }


def score_lines(trained: TrainingResult) -> list[str]:
    from ..inference.scores import headline, worst_classes
    from ..training.assess import BALANCED, main_split

    lines = [f"{BALANCED} --no-balance turns that off."] if trained.balanced else []
    lines += [f"{split}: {headline(scores)}" for split, scores in trained.scores.items()]
    if (split := main_split(trained.scores)) and (worst := worst_classes(trained.scores[split])):
        lines.append(f"lowest {split} recall: {worst}")
    return lines


def conclude(args: Namespace, trained: TrainingResult, *lines: str | Table) -> Result:
    if trained.interrupted:
        return result(trained, *lines, status=130)
    return result(trained, *lines, *options.push(args, args.out))
