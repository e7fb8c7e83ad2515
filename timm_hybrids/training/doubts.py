"""Which labels the others contradict, by heads that did not learn from them."""

import numpy as np
import torch
from torch import Tensor

from ..data.splits import make_folds
from .heads import Solver
from .ridge import Labels

FOLDS = 15
# The share of labels that is taken to be wrong beforehand. Looking at an image is cheap, so a small chance will do.
WRONG_SHARE, LEAST_CHANCE = 0.05, 0.15


def _chances(logits: Tensor, targets: Tensor) -> Tensor:
    """That each label is wrong, at the temperature that best explains the labels as a mix of right and random ones.

    On a hard task that temperature is high, and few labels stand out.
    """
    scales = 2 ** torch.arange(-3, 3, 0.25)
    fitting = torch.stack(
        [(logits * scale).softmax(1).gather(1, targets[:, None])[:, 0] for scale in scales]
    )
    wrong = WRONG_SHARE * (1 - fitting) / (logits.shape[1] - 1)
    either = wrong + (1 - WRONG_SHARE) * fitting
    return (wrong / either)[either.log().sum(1).argmax()]


def doubted(solver: Solver, labels: Labels, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions among the labels, the most doubtful first, and the likelier class of each."""
    folds = make_folds(labels.targets.numpy(), labels.units, FOLDS, seed)
    logits = torch.zeros(len(folds), labels.classes)
    for fold in range(folds.max() + 1):
        logits[folds == fold] = solver.hold_out(folds == fold)[1]
    # With one or two others of its class, an image that is unlike them says little about its label.
    rows = np.flatnonzero((folds >= 0) & (labels.units_in_class()[labels.targets.numpy()] > 2))
    if not len(rows):
        return rows, rows
    chances, likelier = _chances(logits[rows], labels.targets[rows]), logits[rows].argmax(1)
    order = chances.argsort(descending=True, stable=True)
    listed = order[((chances > LEAST_CHANCE) & (likelier != labels.targets[rows]))[order]].numpy()
    return rows[listed], likelier.numpy()[listed]
