"""A comparison as Markdown, plots and JSON."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..hub.folder import write_json
from ..output import plots
from ..output.markup import table, text
from .intervals import NO_DIFFERENCE
from .results import Protocol, Report, Summary


def limits(protocol: Protocol) -> list[str]:
    seeds = len(protocol["seeds"])
    return [
        f"Nothing about other data, sizes or budgets: this is {protocol['data']}, under one recipe tuned for no model.",
        f'"{NO_DIFFERENCE}" does not mean equal; the interval says how large a difference may hide.',
        f"The intervals cover the choice of test {protocol['resampled']}, not of training data. "
        f"{seeds} seed{'s say' if seeds > 1 else ' says'} little about the spread over seeds.",
        "No correction is made for the number of pairs, so a lone narrow verdict may be chance.",
        "Nothing about speed: MACs are not latency.",
    ]


def cell(summary: Summary, signed: bool = False) -> str:
    sign = "+" if signed else ""
    spread = "" if summary["seed_std"] is None else f" ± {100 * summary['seed_std']:.1f}"
    low, high = (100 * end for end in summary["interval"])
    return f"{100 * summary['mean']:{sign}.1f}{spread} ({low:{sign}.1f} to {high:{sign}.1f})"


def accuracy_table(report: Report) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            row["model"],
            f"{row['parameters']:,}",
            f"{row['macs']:,}",
            *map(cell, row["accuracy"].values()),
        ]
        for row in report["models"]
    ]
    rows += [
        [row["model"], "", "", *map(cell, row["accuracy"].values())] for row in report["baselines"]
    ]
    return ["Model", "Parameters", "MACs", *report["models"][0]["accuracy"]], rows


def difference_table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Every pair of a few models; of many, each against the first."""
    names = report["protocol"]["models"]
    shown = [row for row in report["differences"] if len(names) <= 4 or row["against"] == names[0]]
    rows = [
        [row["model"], row["against"], row["split"], cell(row, signed=True), row["verdict"]]
        for row in shown
    ]
    return ["Model", "Against", "Split", "Difference", "Verdict"], rows


def _accuracy_plot(report: Report) -> Figure:
    rows = [*report["models"], report["baselines"][-1]]
    splits = list(rows[0]["accuracy"])
    canvas, panels = plots.figure(1, len(splits), size=(5.2, 1.3 + 0.4 * len(rows)))
    for axes, split in zip(panels, splits, strict=True):
        for height, row in enumerate(rows):
            score, colour = row["accuracy"][split], f"C{height}" if "runs" in row else "grey"
            axes.hlines(
                height, *(100 * np.array(score["interval"])), color=colour, linewidth=7, alpha=0.4
            )
            axes.plot(
                100 * np.array(score["by_seed"]),
                [height] * len(score["by_seed"]),
                "o",
                color=colour,
                markersize=4,
            )
        names = [plots.plain(row["model"]) if axes is panels[0] else "" for row in rows]
        axes.set_yticks(range(len(rows)), names)
        axes.set(
            title=plots.plain(split),
            xlabel="accuracy (%): interval and seeds",
            ylim=(len(rows) - 0.5, -0.5),
        )
    return canvas


def _curves(report: Report) -> Figure:
    canvas, (loss, accuracy) = plots.figure(1, 2, size=(5.2, 4))
    for row in report["models"]:
        figures = [
            [(epoch["train_loss"], epoch["val_accuracy"]) for epoch in run["epochs"]]
            for run in row["runs"]
        ]
        for axes, curves in zip(
            (loss, accuracy), (np.array(figures) * (1, 100)).transpose(2, 0, 1), strict=True
        ):
            epochs = np.arange(curves.shape[1]) + 1
            axes.plot(epochs, curves.mean(0), label=plots.plain(row["model"]))
            axes.fill_between(epochs, curves.min(0), curves.max(0), alpha=0.15)
    for axes, name in ((loss, "training loss"), (accuracy, "validation accuracy (%)")):
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss.legend(fontsize=8)
    return canvas


def _markdown(report: Report) -> str:
    protocol, recipe = report["protocol"], report["protocol"]["recipe"]
    made = protocol["made_splits"]
    facts = {
        "Data": f"{protocol['data']} (terms: {protocol['data_terms']})",
        "Images": ", ".join(
            f"{count} {name}{' (made)' if name in made else ''}"
            for name, count in protocol["images_by_split"].items()
        ),
        "Input": "×".join(map(str, protocol["input"])),
        "Start": "pretrained weights" if protocol["pretrained"] else "random weights",
        "Seeds": ", ".join(map(str, protocol["seeds"])) + f"; split seed {protocol['split_seed']}",
        "Recipe": ", ".join(f"{name} {value}" for name, value in recipe.items()),
        "Checkpoint": "the best epoch on validation; test splits are scored only afterwards",
    }
    parts = [
        f"# Comparison on {text(protocol['data'])}",
        "## Protocol",
        table(("Item", "Value"), facts.items()),
        *(f"**{text(warning)}**" for warning in report["warnings"]),
        "## Results",
        "Accuracy in percent: the mean over seeds ± their standard deviation, then a 95% bootstrap interval over "
        f"{protocol['resampled']}.",
        table(*accuracy_table(report)),
        "![Accuracy](accuracy.png)",
        "Paired differences, in points. A verdict needs an interval that excludes zero, and every seed on that side.",
        table(*difference_table(report)),
        "## Learning curves",
        "![Learning curves: mean and range over seeds](learning_curves.png)",
        "## What may not be concluded",
        "\n".join(f"- {text(limit)}" for limit in report["limits"]),
    ]
    return "\n\n".join(parts) + "\n"


def write_report(report: Report, folder: Path) -> None:
    plots.write(_accuracy_plot(report), folder / "accuracy.png")
    plots.write(_curves(report), folder / "learning_curves.png")
    write_json(folder / "protocol.json", report["protocol"])
    write_json(folder / "report.json", report)
    (folder / "report.md").write_text(_markdown(report), encoding="utf-8")
