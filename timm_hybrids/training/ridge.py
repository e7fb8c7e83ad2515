"""Ridge regression on one-hot labels: a linear head in closed form, with cross-validation almost for free."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .outputs import image_weights

# Penalties are relative to the features' total variance. The scale turns scores near 0..1 into fair logits.
USUAL_PENALTY, USUAL_SCALE = 0.15, 8.0


def _row_weights(targets: Tensor, balanced: bool, views: int) -> Tensor:
    """They add up to the number of images, however many views each has."""
    return image_weights(targets, balanced).double() * len(targets) / views


def solve(features: Tensor, targets: Tensor, penalty: float, balanced: bool, views: int = 1) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias. Each image has `views` rows of features; classes are numbered without gaps."""
    weights, classes = _row_weights(targets, balanced, views).float(), int(targets.max()) + 1
    mean, shares = weights @ features / weights.sum(), targets.bincount(weights).float() / weights.sum()
    rows = (features - mean) * weights.sqrt()[:, None]
    penalty *= float(rows.square().sum() / weights.sum()) or 1.0
    # Whichever is smaller, the rows' Gram matrix or the columns'.
    wide = len(rows) < rows.shape[1]
    gram = (rows @ rows.T if wide else rows.T @ rows).double()
    gram.diagonal().add_(penalty)
    if wide:
        wanted = (F.one_hot(targets, classes) - shares) * weights.sqrt()[:, None]
        weight = torch.linalg.solve(gram, wanted.double()).float().T @ rows
    else:
        sums = rows.new_zeros(classes, rows.shape[1]).index_add_(0, targets, rows * weights.sqrt()[:, None])
        weight = torch.linalg.solve(gram, sums.T.double()).float().T
    return weight, shares - weight @ mean


class LeftOut:
    """The scores that `solve` would give rows if it had not learnt from them, from one matrix inverse.

    `kernel` is the Gram matrix of the centred features. The rows' weights stay those of the whole set.
    """

    def __init__(self, kernel: Tensor, targets: Tensor, penalty: float, balanced: bool, views: int = 1) -> None:
        system = kernel.double() / (float(kernel.diagonal().mean()) or 1.0) + 1  # The constant stands for the bias.
        system.diagonal().add_(penalty / _row_weights(targets, balanced, views))
        self.inverse, self.wanted = torch.linalg.inv(system), F.one_hot(targets).double()
        self.coefficients = self.inverse @ self.wanted

    def scores(self, rows: np.ndarray) -> Tensor:
        errors = torch.linalg.solve(self.inverse[rows][:, rows], self.coefficients[rows])
        return (self.wanted[rows] - errors).float()
