"""Matching the data's labels to a model's outputs by name."""

import warnings

import numpy as np

from ...contracts import Contract
from ...data.dataset import Dataset, natural_order, nfc
from ...errors import ON_COMMAND_LINE, some
from ...weights.registry import imagenet_labels


def typed_classes(contract: Contract) -> np.ndarray:
    """The classes as text or as integers, as `fit` was given them."""
    if contract.labels is None:
        return np.arange(contract.num_classes)
    if contract.label_type == "text":
        return np.array(contract.labels)
    numbers = [int(label) for label in contract.labels]
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
            return np.array(numbers, dtype)
    return np.array(numbers, object)


def true_outputs(
    labels: tuple[str, ...] | None, data: Dataset, rows: np.ndarray
) -> dict[str, int] | None:
    """The output for each class of the data, matched by name; -1 for a class that the model lacks.

    None where there is nothing to score.
    """
    present = natural_order(filter(None, (data.labels[row] for row in rows)))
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
        names = imagenet_labels().items()
        outputs |= {synset: outputs[name] for synset, name in names if name in outputs}
    unknown = [label for label in present if label not in outputs]
    if unknown:
        outcome = "nothing is scored" if unknown == present else "their images count as wrong"
        warnings.warn(
            f"The model has no class {some(unknown)}, so {outcome}; it has {some(labels)}.",
            stacklevel=2,
        )
    if unknown == present:
        return None
    return {label: outputs.get(label, -1) for label in present}
