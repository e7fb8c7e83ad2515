"""Decoded images as shuffled, augmented batches for the loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Preprocessing
from ..data.corruptions import jitter
from ..data.preprocess import normalize, to_floats
from .recipe import Recipe


class Labelled(NamedTuple):
    """Images and their classes. With `weights`, each image counts as much as those say."""

    images: Tensor
    classes: Tensor
    weights: Tensor | None = None


def warp(images: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Turns, slants and stretches each image at random, by up to `strength` of its size."""
    matrices = torch.eye(2, 3).repeat(len(images), 1, 1)
    matrices += strength * (2 * torch.rand(matrices.shape, generator=generator) - 1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    warped = F.grid_sample(to_floats(images), grid, "bicubic", "border", align_corners=False)
    return warped.clamp(0, 1)


@dataclass(kw_only=True)
class Batches:
    """Each pass is one epoch in a new order.

    Whole batches only: a last batch of one would break BatchNorm.
    """

    labelled: Labelled
    preprocessing: Preprocessing
    recipe: Recipe
    generator: torch.Generator
    warp: float = 0.0

    def __len__(self) -> int:
        return max(1, len(self.labelled.images) // self.recipe.batch_size)

    def _order(self) -> Tensor:
        count = len(self.labelled.images)
        if self.labelled.weights is None:
            return torch.randperm(count, generator=self.generator)
        return self.labelled.weights.multinomial(count, replacement=True, generator=self.generator)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = self._order()[: len(self) * self.recipe.batch_size]
        for rows in order.view(len(self), -1):
            images = self.labelled.images[rows]
            images = jitter(images, self.recipe.shift, self.recipe.flip, self.generator)
            if self.warp:
                images = warp(images, self.warp, self.generator)
            yield normalize(images, self.preprocessing), self.labelled.classes[rows]
