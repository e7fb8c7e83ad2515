"""Which class labels the others contradict."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
import torch
from torch import Tensor

from ..head_task import Doubts
from .targets import ClassTargets

# The share of labels that is taken to be wrong beforehand.
WRONG_SHARE = 0.05
# Looking at an image is cheap, so a small chance that its label is wrong will do.
LEAST_CHANCE = 0.15
# With one or two others of its class, an image that is unlike them says little of its label.
FEWEST_WITNESSES = 3
# An image with a rare label passes for one of a common class if it outscores this share of those.
TYPICAL = 0.25
# Two names that are this alike may be one name, mistyped.
ALIKE_SPELLING = 0.66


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


def _among_common(logits: Tensor, classes: Tensor) -> Tensor:
    """Positions of the labels that another class explains better, the most doubtful first."""
    if logits.shape[1] < 2:
        return torch.zeros(0, dtype=torch.long)
    chances = chances_of_error(logits, classes)
    doubted = (chances > LEAST_CHANCE) & (logits.argmax(1) != classes)
    order = chances.argsort(descending=True, stable=True)
    return order[doubted[order]]


def _may_be_mistyped(name: str, other: str) -> bool:
    if name.isdigit() or other.isdigit():
        return False
    return SequenceMatcher(None, name.casefold(), other.casefold()).ratio() >= ALIKE_SPELLING


def contradicted(
    targets: ClassTargets, names: Sequence[str], logits: Tensor, held_out: np.ndarray
) -> Doubts[int]:
    """`logits` are from heads that did not learn from the image, where `held_out` says so.

    A rare class is never the likelier one. Its own images are listed, first, if they pass for
    images of a common class.
    """
    is_common = targets.groups_in_class() >= FEWEST_WITNESSES
    in_common_class = is_common[targets.strata()]
    witnesses = np.flatnonzero(held_out & in_common_class)
    if not len(witnesses):
        return Doubts(witnesses, [])
    common = torch.from_numpy(np.flatnonzero(is_common))
    likelier = common[logits[:, common].argmax(1)].tolist()

    listed = []
    for position in np.flatnonzero(held_out & ~in_common_class):
        other = likelier[position]
        members = logits[witnesses[targets.strata()[witnesses] == other], other]
        outscored = float((members <= logits[position, other]).float().mean())
        is_spelt_alike = _may_be_mistyped(names[targets.strata()[position]], names[other])
        # As good as a member but for the luck of a small sample.
        is_near = logits[position, other] >= members.mean() - 3 * members.std()
        if len(common) > 1 and (outscored >= TYPICAL or (is_spelt_alike and is_near)):
            listed.append(position)

    classes = torch.searchsorted(common, targets.values[witnesses])
    listed += witnesses[_among_common(logits[witnesses][:, common], classes).numpy()].tolist()
    return Doubts(np.array(listed, int), [likelier[position] for position in listed])
