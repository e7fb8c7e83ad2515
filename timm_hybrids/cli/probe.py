"""The probe command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from . import flags, learning
from .output import Result, table

if TYPE_CHECKING:
    from rich.table import Table

    from ..api.probe import ProbeResult
    from ..training.trials import Trial

SUMMARY = "find the best adapter for the data and write a Hub folder"

_BEST_SHOWN = 5


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=f"the backbone: {flags.MODEL}")
    learning.add_flags(parser, "cpu")


def _cells(trial: Trial, balanced: bool) -> list[object]:
    settings = (trial.size, trial.depth, trial.pool, trial.invert)
    cells: list[object] = ["" if setting is None else setting for setting in settings]
    cells.append(f"{trial.macs / 1e6:,.0f}")
    if trial.cv_accuracy is None:
        cells.append("")
    else:
        cells.append(f"{trial.score(balanced):.1%} ± {trial.standard_error:.1%}")
    return cells


def _trials_table(probed: ProbeResult) -> Table:
    """The two baselines and the choice, and then the best of the other settings."""
    balanced = probed.balanced
    rows = [
        ["raw pixels", *_cells(probed.pixels, balanced)],
        ["usual recipe", *_cells(probed.usual_recipe, balanced)],
        ["chosen", *_cells(probed.chosen, balanced)],
    ]
    ranked = sorted(probed.candidates, key=lambda trial: -trial.score(balanced))
    for trial in ranked[:_BEST_SHOWN]:
        if trial not in (probed.chosen, probed.usual_recipe):
            rows.append(["", *_cells(trial, balanced)])
    metric = "cross-validated balanced accuracy" if balanced else "cross-validated accuracy"
    return table(("", "size", "depth", "pool", "inverted", "MMACs", metric), rows)


def run(args: Namespace) -> Result:
    from ..api.probe import probe

    probed = learning.learn(probe, args)
    lines = []
    if probed.chosen.cv_accuracy is not None and not probed.beats_pixels:
        lines.append("The backbone does not beat raw pixels here; try `timm-hybrids fit`.")
    lines += learning.score_lines(probed)
    return learning.conclude(args, probed, _trials_table(probed), *lines, f"wrote {probed.out}")
