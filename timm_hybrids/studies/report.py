"""A comparison as Markdown, plots and JSON."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..hub.folder import write_json
from ..output import plots
from ..output.marks import write_picture
from ..output.markup import table, text
from .intervals import NO_DIFFERENCE
from .results import BaselineResult, Protocol, Report, Summary

_MOST_MODELS_IN_PAIRS = 4


def limits(protocol: Protocol) -> list[str]:
    """What may not be concluded."""
    count = len(protocol["seeds"])
    seeds_say = f"{count} seeds say" if count > 1 else "1 seed says"
    return [
        f"Nothing about other data, sizes or budgets: this is {protocol['data']}, "
        "under one recipe tuned for no model.",
        f'"{NO_DIFFERENCE}" does not mean equal; '
        "the interval says how large a difference may hide.",
        f"The intervals cover the choice of test {protocol['resampled']}, not of training data. "
        f"{seeds_say} little about the spread over seeds.",
        "No correction is made for the number of pairs, so a lone narrow verdict may be chance.",
        "Nothing about speed: MACs are not latency.",
    ]


def _cell(summary: Summary, signed: bool = False) -> str:
    """In percent, such as 91.2 ± 0.4 (89.9 to 92.5)."""
    form = "+.1f" if signed else ".1f"
    mean = f"{100 * summary['mean']:{form}}"
    if summary["seed_std"] is not None:
        mean += f" ± {100 * summary['seed_std']:.1f}"
    low, high = summary["interval"]
    return f"{mean} ({100 * low:{form}} to {100 * high:{form}})"


def _accuracy_cells(result: BaselineResult) -> list[str]:
    return [_cell(summary) for summary in result["accuracy"].values()]


def accuracy_table(report: Report) -> tuple[list[str], list[list[str]]]:
    rows = []
    for model in report["models"]:
        costs = [f"{model['parameters']:,}", f"{model['macs']:,}"]
        rows.append([model["model"], *costs, *_accuracy_cells(model)])
    for baseline in report["baselines"]:
        rows.append([baseline["model"], "", "", *_accuracy_cells(baseline)])
    splits = list(report["models"][0]["accuracy"])
    return ["Model", "Parameters", "MACs", *splits], rows


def difference_table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Every pair of a few models; of many, each against the first."""
    names = report["protocol"]["models"]
    shown = report["differences"]
    if len(names) > _MOST_MODELS_IN_PAIRS:
        shown = [row for row in shown if row["against"] == names[0]]
    rows = [
        [row["model"], row["against"], row["split"], _cell(row, signed=True), row["verdict"]]
        for row in shown
    ]
    return ["Model", "Against", "Split", "Difference", "Verdict"], rows


def _accuracy_plot(report: Report) -> Figure:
    linear_baseline = report["baselines"][-1]
    results = [*report["models"], linear_baseline]
    splits = list(linear_baseline["accuracy"])
    canvas, panels = plots.figure(1, len(splits), size=(5.2, 1.3 + 0.4 * len(results)))
    for axes, split in zip(panels, splits, strict=True):
        for height, result in enumerate(results):
            summary = result["accuracy"][split]
            colour = "grey" if result is linear_baseline else f"C{height}"
            low, high = 100 * np.array(summary["interval"])
            axes.hlines(height, low, high, color=colour, linewidth=7, alpha=0.4)
            by_seed = 100 * np.array(summary["by_seed"])
            axes.plot(by_seed, [height] * len(by_seed), "o", color=colour, markersize=4)
        axes.set_yticks(range(len(results)), [""] * len(results))
        axes.set(
            title=plots.plain(split),
            xlabel="accuracy (%): interval and seeds",
            ylim=(len(results) - 0.5, -0.5),
        )
    panels[0].set_yticklabels([plots.plain(result["model"]) for result in results])
    return canvas


def _draw_mean_and_range(axes: Axes, curves: np.ndarray, name: str) -> None:
    """`curves` is seeds × epochs."""
    epochs = np.arange(curves.shape[1]) + 1
    axes.plot(epochs, curves.mean(0), label=plots.plain(name))
    axes.fill_between(epochs, curves.min(0), curves.max(0), alpha=0.15)


def _learning_curves(report: Report) -> Figure:
    canvas, (loss_axes, accuracy_axes) = plots.figure(1, 2, size=(5.2, 4))
    for model in report["models"]:
        losses = []
        accuracies = []
        for run in model["runs"]:
            losses.append([epoch["train_loss"] for epoch in run["epochs"]])
            accuracies.append([epoch["val_accuracy"] for epoch in run["epochs"]])
        _draw_mean_and_range(loss_axes, np.array(losses), model["model"])
        _draw_mean_and_range(accuracy_axes, 100 * np.array(accuracies), model["model"])
    for axes, name in ((loss_axes, "training loss"), (accuracy_axes, "validation accuracy (%)")):
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss_axes.legend(fontsize=8)
    return canvas


def _describe_images(protocol: Protocol) -> str:
    sizes = []
    for split, count in protocol["images_by_split"].items():
        remark = " (made)" if split in protocol["made_splits"] else ""
        sizes.append(f"{count} {split}{remark}")
    description = ", ".join(sizes)
    if protocol["left_out"]:
        counts = ", ".join(f"{count} {split}" for split, count in protocol["left_out"].items())
        description += f"; left out for sharing a group with train or val: {counts}"
    return description


def _protocol_table(protocol: Protocol) -> str:
    seeds = ", ".join(map(str, protocol["seeds"]))
    facts = {
        "Data": f"{protocol['data']} (terms: {protocol['data_terms']})",
        "Images": _describe_images(protocol),
        "Input": "×".join(map(str, protocol["input"])),
        "Start": "pretrained weights" if protocol["pretrained"] else "random weights",
        "Seeds": f"{seeds}; split seed {protocol['split_seed']}",
        "Recipe": ", ".join(f"{name} {value}" for name, value in protocol["recipe"].items()),
        "Checkpoint": "the best epoch on validation; test splits are scored only afterwards",
    }
    return table(("Item", "Value"), facts.items())


def _markdown(report: Report) -> str:
    protocol = report["protocol"]
    paragraphs = [
        f"# Comparison on {text(protocol['data'])}",
        "## Protocol",
        _protocol_table(protocol),
        *(f"**{text(warning)}**" for warning in report["warnings"]),
        "## Results",
        "Accuracy in percent: the mean over seeds ± their standard deviation, "
        f"then a 95% bootstrap interval over {protocol['resampled']}.",
        table(*accuracy_table(report)),
        "![Accuracy](accuracy.png)",
        "Paired differences, in points. "
        "A verdict needs an interval that excludes zero, and every seed on that side.",
        table(*difference_table(report)),
        "## Learning curves",
        "![Learning curves: mean and range over seeds](learning_curves.png)",
        "## What may not be concluded",
        "\n".join(f"- {text(limit)}" for limit in report["limits"]),
    ]
    return "\n\n".join(paragraphs) + "\n"


def write_report(report: Report, folder: Path) -> None:
    write_picture(_accuracy_plot(report), folder / "accuracy.png")
    write_picture(_learning_curves(report), folder / "learning_curves.png")
    write_json(folder / "protocol.json", report["protocol"])
    write_json(folder / "report.json", report)
    (folder / "report.md").write_text(_markdown(report), encoding="utf-8")
