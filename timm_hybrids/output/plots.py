"""What every plot shares, and the plots of a training run."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MOST_CLASSES = 30


def figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.5, 3.4)
) -> tuple[Figure, np.ndarray]:
    """A figure apart from pyplot's global state, and its axes as a flat array.

    `size` is that of one panel, in inches.
    """
    width, height = size
    canvas = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return canvas, canvas.subplots(rows, columns, squeeze=False).ravel()


def plain(label: str, most: int = 48) -> str:
    """A user's text, cut to fit and not read as mathematics. What no font has becomes its code."""
    families = (font_manager.FontProperties(family=[name]) for name in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    text = ""
    for sign in label[: most + 1]:
        can_be_drawn = any(font.get_char_index(ord(sign)) for font in fonts)
        text += sign if can_be_drawn else ascii(sign)[1:-1]
    if len(text) > most:
        text = text[: most - 1] + "…"
    return text.replace("$", r"\$")


def learning_curve(epochs: Sequence[Mapping[str, object]], best: int) -> Figure:
    canvas, (loss, accuracy) = figure(1, 2)
    history = {name: np.array([epoch[name] for epoch in epochs], float) for name in epochs[0]}
    numbers = history["epoch"]
    loss.plot(numbers, history["train_loss"], ".-", label="training (smoothed labels)")
    loss.plot(numbers, history["val_loss"], ".-", label="validation")
    accuracy.plot(numbers, 100 * history["val_accuracy"], ".-", color="C1", label="accuracy")
    balanced = 100 * history["val_balanced_accuracy"]
    accuracy.plot(numbers, balanced, ".-", color="C2", label="balanced accuracy")
    accuracy.axvline(best, color="grey", linestyle=":", label="chosen epoch")
    for axes, name in ((loss, "loss"), (accuracy, "validation (%)")):
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return canvas


def _shown_classes(
    targets: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """The names of the matrix's rows, and each class's row. Of many, the worst have their own."""
    names = [plain(name, 20) for name in classes]
    if len(classes) <= MOST_CLASSES:
        return names, np.arange(len(classes))
    images = np.bincount(targets, minlength=len(classes))
    missed = np.bincount(targets, targets != predicted, len(classes)) / images.clip(1)
    worst = np.sort(np.argsort(-missed, kind="stable")[: MOST_CLASSES - 1])
    row_of_class = np.full(len(classes), len(worst))
    row_of_class[worst] = range(len(worst))
    others = f"{len(classes) - len(worst)} others"
    return [*(names[index] for index in worst), others], row_of_class


def confusion_matrix(
    targets: np.ndarray, predicted: np.ndarray, classes: Sequence[str], split: str
) -> Figure:
    """Shaded by the share of each true class, so that a rare one shows."""
    names, row_of_class = _shown_classes(targets, predicted, classes)
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (row_of_class[targets], row_of_class[predicted]), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    canvas, (axes,) = figure(size=(6.5, 6))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true", title=split)
    axes.set_xticks(range(len(names)), names, rotation=60, ha="right")
    axes.set_yticks(range(len(names)), names)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column, row, counts[row, column], ha="center", va="center", fontsize=7, color=colour
        )
    return canvas
