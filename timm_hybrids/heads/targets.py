"""What a head is fitted to. Each task has its own kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor


class OutputScaling(NamedTuple):
    """Each output of the model is the solver's score times `scale`, plus `offset`."""

    scale: Tensor
    offset: Tensor


@dataclass(frozen=True, kw_only=True)
class Targets(ABC):
    """For each image: its label, its independent group, and the weight that the user gave it."""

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

    def can_be_scored(self) -> np.ndarray:
        """Which images the other groups could teach a head to get right."""
        return np.full(len(self), len(np.unique(self.groups)) > 1)

    @abstractmethod
    def matrix(self) -> Tensor:
        """N×K, for the solver. Each column has a weighted mean of 0."""

    @abstractmethod
    def output_scaling(self) -> OutputScaling: ...

    @abstractmethod
    def strata(self) -> np.ndarray:
        """A small whole number for each image. Folds and samples have some images of each."""
