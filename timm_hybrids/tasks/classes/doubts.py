"""Which class labels the others contradict."""

import numpy as np
import torch
from torch import Tensor

from ..head_task import Doubts
from .targets import ClassTargets

# The share of labels that is taken to be wrong beforehand.
WRONG_SHARE = 0.05
# Looking at an image is cheap, so a small chance that its label is wrong will do.
LEAST_CHANCE = 0.15


def chances_of_error(logits: Tensor, classes: Tensor) -> Tensor:
    """That each label is wrong, if the labels are a mix of right and random ones.

    The temperature is the one that explains the labels best. On a hard task it is high, and few
    labels stand out.
    """
    scales = 2 ** torch.arange(-3, 3, 0.25)
    of_label = torch.stack(
        [(logits * scale).softmax(1).gather(1, classes[:, None])[:, 0] for scale in scales]
    )
    if_wrong = WRONG_SHARE * (1 - of_label) / (logits.shape[1] - 1)
    either = if_wrong + (1 - WRONG_SHARE) * of_label
    return (if_wrong / either)[either.log().sum(1).argmax()]


def contradicted(targets: ClassTargets, logits: Tensor, held_out: np.ndarray) -> Doubts[int]:
    """`logits` are from heads that did not learn from the image, where `held_out` says so."""
    # With one or two others of its class, an image that is unlike them says little of its label.
    has_witnesses = targets.groups_in_class()[targets.strata()] > 2
    positions = np.flatnonzero(held_out & has_witnesses)
    if not len(positions):
        return Doubts(positions, [])
    classes = targets.values[positions]
    chances = chances_of_error(logits[positions], classes)
    likelier = logits[positions].argmax(1)
    doubted = (chances > LEAST_CHANCE) & (likelier != classes)
    order = chances.argsort(descending=True, stable=True)
    listed = order[doubted[order]].numpy()
    return Doubts(positions[listed], likelier[listed].tolist())
