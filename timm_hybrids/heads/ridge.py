"""Ridge regression on a matrix of targets: a linear head in closed form."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Relative to the features' total variance.
USUAL_PENALTY = 0.1
_ROWS_AT_ONCE = 1024


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class Standardisation(NamedTuple):
    """A mean and a scale for each column, after which the total variance is 1."""

    mean: Tensor
    scale: Tensor


def standardisation(features: Tensor) -> Standardisation:
    """Quiet columns are raised, but only a little."""
    mean = features.mean(0)
    # Several times as fast as `std` down the columns.
    squares = [(rows - mean).square().sum(0) for rows in features.split(_ROWS_AT_ONCE)]
    spread = (torch.stack(squares).sum(0) / len(features)).sqrt()
    rounding = 1e-5 * max(1.0, float(mean.abs().max()))
    if spread.max() < rounding:  # It must not be raised to a signal.
        return Standardisation(mean, torch.zeros_like(spread))
    scale = 1 / (spread + spread.mean())
    return Standardisation(mean, scale / (spread * scale).norm())


class Ridge:
    """Heads on all of some standardised rows, or on all but a few, from one Gram matrix.

    `features` is overwritten. A column of ones stands for the bias.
    """

    def __init__(self, features: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> None:
        self.penalty = penalty
        self.root_weights = weights.sqrt()[:, None]
        self.features = features.mul_(self.root_weights)
        self.targets = targets * self.root_weights
        # The Gram matrix is the rows' or the columns', whichever is smaller.
        self.wide = len(features) <= features.shape[1]
        if self.wide:
            self.gram = self.features @ self.features.T + self.root_weights * self.root_weights.T
        else:
            self.gram = self._column_products(slice(None))

    def _column_products(self, rows: slice | np.ndarray) -> Tensor:
        features = self.features[rows]
        ones = self.root_weights[rows]
        edge = features.T @ ones
        top = torch.cat([features.T @ features, edge], 1)
        bottom = torch.cat([edge.T, ones.T @ ones], 1)
        return torch.cat([top, bottom])

    def _penalised(self, gram: Tensor) -> Tensor:
        system = gram.double()
        system.diagonal().add_(self.penalty)
        return system

    def _project(self, values: Tensor) -> Tensor:
        return torch.cat([self.features.T @ values, self.root_weights.T @ values])

    def solve(self, left_out: np.ndarray | None = None) -> Linear:
        """`left_out` marks the rows that the head must not learn from."""
        if left_out is None:
            left_out = np.zeros(len(self.features), bool)
        if self.wide:
            kept = np.flatnonzero(~left_out)
            factor = torch.linalg.cholesky(self._penalised(self.gram[kept][:, kept]))
            coefficients = torch.zeros_like(self.targets)
            coefficients[kept] = torch.cholesky_solve(self.targets[kept].double(), factor).float()
            solution = self._project(coefficients)
        else:
            system = self._penalised(self.gram - self._column_products(left_out))
            targets = self.targets * torch.from_numpy(~left_out)[:, None]
            solution = torch.linalg.solve(system, self._project(targets).double()).float()
        return Linear(weight=solution[:-1].T, bias=solution[-1])

    def standardised(self, rows: np.ndarray) -> Tensor:
        """Those rows of the features, as they were given."""
        return self.features[rows] / self.root_weights[rows]


def left_out_errors(
    kernel: Tensor, targets: Tensor, weights: Tensor, groups: np.ndarray, penalty: float | Tensor
) -> Tensor:
    """What each row's scores would lack, had the head learnt from no row of its group.

    It can be differentiated.
    """
    inverse = torch.linalg.inv(kernel + 1 + torch.diag(penalty / weights))
    coefficients = inverse @ targets
    together = groups[:, None] == groups
    if together.sum() == len(together):
        return coefficients / inverse.diagonal()[:, None]
    return torch.linalg.solve(inverse * torch.from_numpy(together), coefficients)
