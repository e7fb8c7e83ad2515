"""The probe command."""

from argparse import ArgumentParser, Namespace

from . import flags, learning
from .output import Result, table

SUMMARY = "find the best adapter for the data and write a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=f"the backbone: {flags.MODEL}")
    learning.add_flags(parser, "cpu")


def run(args: Namespace) -> Result:
    from ..api.probe import probe

    found = learning.learn(probe, args)
    best = sorted(found.candidates, key=lambda trial: -trial.score(found.balanced))[:5]
    named = [
        ("raw pixels", found.pixels),
        ("usual recipe", found.usual_recipe),
        ("chosen", found.chosen),
    ]
    rows = [
        (
            name,
            *(
                "" if cell is None else cell
                for cell in (trial.size, trial.depth, trial.pool, trial.invert)
            ),
            f"{trial.macs / 1e6:,.0f}",
            ""
            if trial.cv_accuracy is None
            else f"{trial.score(found.balanced):.1%} ± {trial.standard_error:.1%}",
        )
        for name, trial in [
            *named,
            *(("", trial) for trial in best if trial not in (found.chosen, found.usual_recipe)),
        ]
    ]
    merit = "cross-validated balanced accuracy" if found.balanced else "cross-validated accuracy"
    grid = table(("", "size", "depth", "pool", "inverted", "MMACs", merit), rows)
    lines = learning.score_lines(found)
    if found.chosen.cv_accuracy is not None and not found.beats_pixels:
        lines.insert(0, "The backbone does not beat raw pixels here; try `timm-hybrids fit`.")
    return learning.conclude(args, found, grid, *lines, f"wrote {found.out}")
