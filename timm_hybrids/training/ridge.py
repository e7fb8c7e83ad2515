"""Ridge regression on one-hot labels: a linear head in closed form."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The penalty is relative to the features' total variance. The scale turns scores near 0..1 into fair logits.
USUAL_PENALTY, USUAL_SCALE = 0.1, 8.0
# Even with equal weight, a class with fewer images scores lower on new ones, less so from about PLENTY. Its scores are
# stretched by a power of that shortfall, and raised by the logarithm of its count.
PLENTY, STRETCH, TILT = 100, 0.45, 0.04


@dataclass(frozen=True)
class Labels:
    """For each image: its class, its independent unit, and the weight that the user gave it."""

    targets: Tensor
    units: np.ndarray
    emphasis: Tensor
    classes: int
    balanced: bool

    def part(self, rows: np.ndarray) -> Self:
        return type(self)(
            self.targets[rows], self.units[rows], self.emphasis[rows], self.classes, self.balanced
        )

    def _totals(self) -> Tensor:
        return self.targets.bincount(self.emphasis, self.classes).float()

    def weights(self) -> Tensor:
        """Their mean is 1."""
        weights = self.emphasis / self._totals()[self.targets] if self.balanced else self.emphasis
        return weights / weights.mean()

    def shares(self) -> Tensor:
        return self.targets.bincount(self.weights(), self.classes).float() / len(self.targets)

    def wanted(self) -> Tensor:
        """One-hot rows less their mean."""
        return F.one_hot(self.targets, self.classes) - self.shares()

    def handicap(self) -> tuple[Tensor, Tensor]:
        """A factor and an offset for each class's score."""
        counts = (
            self.targets.bincount(minlength=self.classes).clamp(min=1)
            if self.balanced
            else torch.ones(self.classes)
        )
        reach = counts / (counts + PLENTY)
        return (reach.max() / reach) ** STRETCH, TILT * (counts.log().mean() - counts.log())

    def units_in_class(self) -> np.ndarray:
        return np.bincount(
            np.unique(np.stack([self.targets.numpy(), self.units]), axis=1)[0],
            minlength=self.classes,
        )


def standardisation(features: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a scale for each column, after which the total variance is 1. Quiet columns are raised a little."""
    spread = features.std(0, correction=0)
    if spread.max() < 1e-5:  # Rounding must not be raised to a signal.
        return features.mean(0), torch.zeros_like(spread)
    scale = 1 / (spread + spread.mean())
    return features.mean(0), scale / (spread * scale).norm()


class Ridge:
    """Heads on all of some standardised rows, or on all but a few, from one Gram matrix. `features` is overwritten."""

    def __init__(self, features: Tensor, labels: Labels, penalty: float) -> None:
        self.roots, self.labels, self.penalty = labels.weights().sqrt()[:, None], labels, penalty
        self.rows, self.wanted = features.mul_(self.roots), labels.wanted() * self.roots
        # Whichever is smaller, the rows' or the columns'. A column of ones stands for the bias.
        self.wide = len(features) <= features.shape[1]
        self.gram = (
            self.rows @ self.rows.T + self.roots * self.roots.T
            if self.wide
            else self._products(slice(None))
        )

    def _products(self, part: slice | np.ndarray) -> Tensor:
        rows, roots = self.rows[part], self.roots[part]
        edge = rows.T @ roots
        return torch.cat(
            [torch.cat([rows.T @ rows, edge], 1), torch.cat([edge.T, roots.T @ roots], 1)]
        )

    def solve(self, left_out: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """A linear layer's weight and bias. `left_out` marks the rows that it must not learn from."""
        left_out = np.zeros(len(self.rows), bool) if left_out is None else left_out
        kept, wanted = np.flatnonzero(~left_out), self.wanted * torch.from_numpy(~left_out)[:, None]
        system = (
            self.gram[kept][:, kept] if self.wide else self.gram - self._products(left_out)
        ).double()
        system.diagonal().add_(self.penalty)
        if self.wide:
            wanted[kept] = torch.cholesky_solve(
                wanted[kept].double(), torch.linalg.cholesky(system)
            ).float()
        solution = torch.cat([self.rows.T @ wanted, self.roots.T @ wanted])
        if not self.wide:
            solution = torch.linalg.solve(system, solution.double()).float()
        factor, offset = self.labels.handicap()
        return (solution[:-1] * factor).T, (solution[-1] + self.labels.shares()) * factor + offset

    def scores(self, head: tuple[Tensor, Tensor], part: np.ndarray) -> Tensor:
        return F.linear(self.rows[part] / self.roots[part], *head)


def left_out_errors(kernel: Tensor, labels: Labels, penalty: float | Tensor) -> Tensor:
    """What each row's scores would lack, had the head learnt from no row of its unit. It can be differentiated."""
    inverse = torch.linalg.inv(kernel + 1 + torch.diag(penalty / labels.weights()))
    coefficients, together = inverse @ labels.wanted(), labels.units[:, None] == labels.units
    if together.sum() == len(together):
        return coefficients / inverse.diagonal()[:, None]
    return torch.linalg.solve(inverse * torch.from_numpy(together), coefficients)
