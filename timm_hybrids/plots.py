"""What every plot shares, and the plots of a training run."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def figure(rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.5, 3.4)) -> tuple[Figure, Any]:
    """A figure apart from pyplot's global state, and its axes as a flat array. `size` is that of one panel."""
    canvas = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return canvas, canvas.subplots(rows, columns, squeeze=False).ravel()


def plain(label: str, most: int = 48) -> str:
    """A user's text, cut to fit and not read as mathematics."""
    return (label if len(label) <= most else label[: most - 1] + "…").replace("$", r"\$")


def write(canvas: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas.savefig(path, dpi=100, format="png")


def learning_curve(epochs: Sequence[Mapping[str, float]], best: int) -> Figure:
    canvas, (loss, accuracy) = figure(1, 2)
    numbers = [epoch["epoch"] for epoch in epochs]
    loss.plot(numbers, [epoch["train_loss"] for epoch in epochs], ".-", label="training (smoothed labels)")
    loss.plot(numbers, [epoch["val_loss"] for epoch in epochs], ".-", label="validation")
    accuracy.plot(numbers, [100 * epoch["val_accuracy"] for epoch in epochs], ".-", color="C1")
    accuracy.axvline(best, color="grey", linestyle=":", label="chosen epoch")
    for axes, name in ((loss, "loss"), (accuracy, "validation accuracy (%)")):
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return canvas


def confusion_matrix(targets: np.ndarray, predicted: np.ndarray, classes: Sequence[str], split: str) -> Figure:
    counts = np.zeros((len(classes), len(classes)), np.int32)
    np.add.at(counts, (targets, predicted), 1)
    canvas, (axes,) = figure(size=(6.5, 6))
    axes.imshow(counts, cmap="Blues")
    axes.set(xlabel="predicted", ylabel="true", title=f"{split} split")
    if len(classes) <= 30:
        names = [plain(name, 20) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right")
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if counts[row, column] > counts.max() / 2 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=7, color=colour)
    return canvas
