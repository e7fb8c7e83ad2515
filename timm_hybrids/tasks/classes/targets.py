"""Classes as the solver's matrix."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...heads.ridge import USUAL_PENALTY
from ...heads.targets import OutputScaling, Targets

# This turns scores near 0..1 into fair logits.
USUAL_SCALE = 8.0
# Even with equal weight, a class with fewer images scores lower on new ones, less so from about
# PLENTY. Its scores are stretched by a power of that shortfall, and raised by the logarithm of
# its count.
PLENTY = 100
STRETCH = 0.45
TILT = 0.04
# A head is flawless if every image's class leads the others by this much, out of 1.
SAFE_LEAD = 0.25
LARGEST_FIRST_PENALTY = 0.3


@dataclass(frozen=True, kw_only=True)
class ClassTargets(Targets):
    """`values` are the classes' numbers. If `balanced`, every class has the same weight."""

    descent_steps: ClassVar[int] = 6

    classes: int
    balanced: bool

    def weights(self) -> Tensor:
        if not self.balanced:
            return super().weights()
        totals = self.values.bincount(self.sample_weights, self.classes).float()
        weights = self.sample_weights / totals[self.values]
        return weights / weights.mean()

    def shares(self) -> Tensor:
        """Each class's share of the weight."""
        return self.values.bincount(self.weights(), self.classes).float() / len(self)

    def matrix(self) -> Tensor:
        return F.one_hot(self.values, self.classes) - self.shares()

    def first_penalty(self) -> float:
        """A larger one shrinks all scores, which costs squared error but gives better labels.

        With very few labels a class it stays small, or the shrinking would upset calibration.
        """
        labels_a_class = len(self) / self.classes
        return min(USUAL_PENALTY * max(1, labels_a_class - 1), LARGEST_FIRST_PENALTY)

    def is_flawless(self, residuals: Tensor) -> bool:
        scores = F.one_hot(self.values, self.classes) - residuals
        own = self.values[:, None]
        best_other = scores.scatter(1, own, -torch.inf).amax(1)
        return bool((scores.gather(1, own)[:, 0] - best_other > SAFE_LEAD).all())

    def output_scaling(self) -> OutputScaling:
        counts = torch.ones(self.classes)
        if self.balanced:
            counts = self.values.bincount(minlength=self.classes).clamp(min=1)
        reach = counts / (counts + PLENTY)
        stretch = (reach.max() / reach) ** STRETCH
        tilt = TILT * (counts.log().mean() - counts.log())
        return OutputScaling(USUAL_SCALE * stretch, USUAL_SCALE * (self.shares() * stretch + tilt))

    def strata(self) -> np.ndarray:
        return self.values.numpy()

    def groups_in_class(self) -> np.ndarray:
        pairs = np.unique(np.stack([self.strata(), self.groups]), axis=1)
        return np.bincount(pairs[0], minlength=self.classes)

    def can_be_scored(self) -> np.ndarray:
        """An image whose class has no other group is wrong whatever the head."""
        return self.groups_in_class()[self.strata()] > 1
