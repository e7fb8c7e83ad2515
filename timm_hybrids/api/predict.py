"""One prediction an image, streamed, and scored by class name where the data has labels."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ..data.dataset import Dataset, natural_order, nfc
from ..data.preprocess import stream
from ..drift.batch import check_data
from ..errors import DomainShiftWarning, HybridsError, some
from ..hub.resolve import require_weights
from ..inference.run import logits
from ..weights.registry import imagenet_labels


def true_outputs(labels: tuple[str, ...] | None, data: Dataset, rows: np.ndarray) -> dict[str, int] | None:
    """The output for each class of the data, matched by name; -1 for a class that the model lacks.

    None where there is nothing to score.
    """
    present = natural_order(label for row in rows if (label := data.labels[row]) is not None)
    if not present:
        return None
    if labels is None:
        warnings.warn("The model's class names are unknown, so nothing is scored; see convert --labels.", stacklevel=2)
        return None
    outputs = {nfc(label): index for index, label in enumerate(labels)}
    if len(labels) == 1000:  # ImageNet's folders are named by WordNet id.
        outputs |= {synset: outputs[name] for synset, name in imagenet_labels().items() if name in outputs}
    if strays := [label for label in present if label not in outputs]:
        outcome = "nothing is scored" if strays == present else "their images count as wrong"
        warnings.warn(f"The model has no class {some(strays)}, so {outcome}; it has {some(labels)}.", stacklevel=2)
    return None if strays == present else {label: outputs.get(label, -1) for label in present}


class Predictions:
    """Iterate once for the rows; the scores are complete after that."""

    def __init__(self, model: nn.Module, data: Dataset, rows: np.ndarray, background: str | None = None) -> None:
        self.model, self.data, self.rows = model, data, rows
        self.contract = require_weights(model, classifier=True)
        known = self.contract.preprocessing
        self.preprocessing = replace(known, background=background or known.background)
        self.truth = true_outputs(self.contract.labels, data, rows)
        self.right, self.scored = Counter[str | None](), Counter[str | None]()
        self.shift = check_data(model, data, rows, background=background)
        # A passed test outranks the contract's findings; an untested batch is no cause for alarm.
        findings = [
            line for line in self.shift.findings if self.shift.shifted or not line.startswith(("untested", "heuristic"))
        ]
        if findings and self.shift.shifted is not False:
            warnings.warn(f"The predictions may be wrong. {' '.join(findings)}", DomainShiftWarning, stacklevel=2)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows, labels = iter(self.rows), self.contract.labels
        for batch in stream(self.data, self.rows, self.preprocessing):
            chances, outputs = logits(self.model, batch, self.preprocessing).softmax(1).max(1)
            if not chances.isfinite().all():
                raise HybridsError("The model's outputs are not finite; its weights are damaged.")
            for chance, output, row in zip(chances.tolist(), outputs.tolist(), rows, strict=False):
                if self.truth and (label := self.data.labels[row]) is not None:
                    self.scored[self.data.splits[row]] += 1
                    self.right[self.data.splits[row]] += self.truth[label] == output
                yield {
                    "image": self.data.names[row],
                    "label": labels[output] if labels else str(output),
                    "probability": chance,
                }

    @property
    def accuracy(self) -> float | None:
        return self.right.total() / self.scored.total() if self.scored else None

    @property
    def accuracy_by_split(self) -> dict[str, float]:
        return {split: self.right[split] / count for split, count in self.scored.items() if split}
