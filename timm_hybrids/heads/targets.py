"""What a head is fitted to. Each task has its own kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from .ridge import USUAL_PENALTY


class OutputScaling(NamedTuple):
    """Each output of the model is the solver's score times `scale`, plus `offset`."""

    scale: Tensor
    offset: Tensor


@dataclass(frozen=True, kw_only=True)
class Targets(ABC):
    """For each image: its label, its independent group, and the weight that the user gave it."""

    # How far the weights of the views and the penalty may move from where they begin.
    # With more steps, the mix fits the noise in the labels.
    descent_steps: ClassVar[int] = 4

    values: Tensor
    groups: np.ndarray
    sample_weights: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def part(self, positions: np.ndarray) -> Self:
        return replace(
            self,
            values=self.values[positions],
            groups=self.groups[positions],
            sample_weights=self.sample_weights[positions],
        )

    def weights(self) -> Tensor:
        """How much each image counts. Their mean is 1."""
        return self.sample_weights / self.sample_weights.mean()

    def first_penalty(self) -> float:
        """Where the search for the ridge penalty begins."""
        return USUAL_PENALTY

    def can_be_scored(self) -> np.ndarray:
        """Which images the other groups could teach a head to get right."""
        return np.full(len(self), len(np.unique(self.groups)) > 1)

    def is_flawless(self, residuals: Tensor) -> bool:
        """Whether no head could do better than one whose scores lack this of `matrix`."""
        return False

    @abstractmethod
    def matrix(self) -> Tensor:
        """N×K, for the solver. Each column has a weighted mean of 0."""

    @abstractmethod
    def output_scaling(self) -> OutputScaling: ...

    @abstractmethod
    def strata(self) -> np.ndarray:
        """A small whole number for each image. Folds and samples have some images of each."""


def even_sample(strata: np.ndarray, seed: int, most: int) -> np.ndarray:
    """Positions to search on: every stratum's first image, then its second, and so on."""
    if len(strata) <= most:
        return np.arange(len(strata))
    random = np.random.RandomState(seed)
    order = random.permutation(len(strata))
    counts = np.bincount(strata)
    # Of very many strata only some are taken, so that each has several images.
    taken = np.lexsort((random.permutation(len(counts)), counts < 2))[: most // 4]
    order = order[np.isin(strata[order], taken)]
    order = order[strata[order].argsort(kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return np.sort(order[turn.argsort(kind="stable")[:most]])
