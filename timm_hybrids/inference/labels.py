"""Matching the data's labels to a model's outputs by name, and scoring each split."""

import warnings
from collections.abc import Sequence

import numpy as np

from ..data.dataset import Dataset, natural_order, nfc
from ..errors import ON_COMMAND_LINE, some
from ..weights.registry import imagenet_labels
from .learnt import SEEN, scored_apart
from .scores import Scores, cautions, score


def true_outputs(
    labels: tuple[str, ...] | None, data: Dataset, rows: np.ndarray
) -> dict[str, int] | None:
    """The output for each class of the data, matched by name; -1 for a class that the model lacks.

    None where there is nothing to score.
    """
    present = natural_order(label for row in rows if (label := data.labels[row]) is not None)
    if not present:
        return None
    if labels is None:
        hint = "see convert --labels" if ON_COMMAND_LINE.get() else "pass labels= to save"
        warnings.warn(
            f"The model's class names are unknown, so nothing is scored; {hint}.", stacklevel=2
        )
        return None
    outputs = {nfc(label): index for index, label in enumerate(labels)}
    if len(labels) == 1000:  # ImageNet's folders are named by WordNet id.
        outputs |= {
            synset: outputs[name] for synset, name in imagenet_labels().items() if name in outputs
        }
    if strays := [label for label in present if label not in outputs]:
        outcome = "nothing is scored" if strays == present else "their images count as wrong"
        warnings.warn(
            f"The model has no class {some(strays)}, so {outcome}; it has {some(labels)}.",
            stacklevel=2,
        )
    return None if strays == present else {label: outputs.get(label, -1) for label in present}


def true_names(
    data: Dataset, rows: np.ndarray, classes: Sequence[str], outputs: dict[str, int] | None
) -> list[str | None]:
    """Each row's label, spelt as the model spells it where it has that class."""
    spelling: dict[str | None, str] = {
        label: classes[index] for label, index in (outputs or {}).items() if index >= 0
    }
    return [spelling.get(data.labels[row], data.labels[row]) for row in rows]


def score_splits(
    data: Dataset,
    rows: np.ndarray,
    predicted: np.ndarray,
    classes: Sequence[str],
    outputs: dict[str, int],
    seen: np.ndarray,
) -> dict[str, Scores]:
    """Scores the labelled rows, with a warning for each reason to doubt a score.

    `outputs` comes from `true_outputs`, and `seen` marks the rows that the model learnt from, which are scored apart.
    """
    strays = [label for label, index in outputs.items() if index < 0]
    numbers = outputs | {label: len(classes) + offset for offset, label in enumerate(strays)}
    unsplit = "no split" if any(data.splits[row] for row in rows) else "all"
    by_split: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        if data.labels[row] is not None:
            split = data.splits[row] or unsplit
            by_split.setdefault(scored_apart(split) if seen[position] else split, []).append(
                position
            )
    scores = {}
    for split, positions in by_split.items():
        targets = [numbers[str(data.labels[row])] for row in rows[positions]]
        groups = [data.groups[row] for row in rows[positions]] if data.groups else None
        scores[split] = score(targets, predicted[positions], [*classes, *strays], groups)
        if split.endswith(SEEN):
            messages = [
                f"{len(positions)} images are copies of training images or share their group: see {split!r}."
            ]
        else:
            messages = cautions(scores[split], "scored" if split == unsplit else split)
        for message in messages:
            warnings.warn(message, stacklevel=4)
    return scores


def overall_accuracy(
    data: Dataset,
    rows: np.ndarray,
    predicted: np.ndarray,
    outputs: dict[str, int],
    seen: np.ndarray,
) -> float:
    """Of the labelled rows that the model did not learn from, whatever their split; if there are none, of all."""
    labelled = np.flatnonzero([data.labels[row] is not None for row in rows])
    counted = labelled if seen[labelled].all() else labelled[~seen[labelled]]
    return float(
        np.mean(predicted[counted] == [outputs[str(data.labels[row])] for row in rows[counted]])
    )
