"""Decoded images as shuffled, augmented batches for the loop."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Preprocessing
from ..data.corruptions import jitter
from ..data.preprocess import normalize, to_floats

Labelled = tuple[Tensor, Tensor]


def warp(images: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Turns, slants and stretches each image at random, by up to `strength` of its size; gives floats in 0..1."""
    matrices = torch.eye(2, 3).repeat(len(images), 1, 1)
    matrices += strength * (2 * torch.rand(matrices.shape, generator=generator) - 1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(to_floats(images), grid, "bicubic", "border", align_corners=False).clamp(
        0, 1
    )


@dataclass
class Batches:
    """Each pass is one epoch in a new order. Whole batches only: a last batch of one would break BatchNorm.

    With `weights`, images are drawn as often as those say.
    """

    images: Tensor
    targets: Tensor
    preprocessing: Preprocessing
    size: int
    generator: torch.Generator
    shift: int = 0
    flip: bool = False
    warp: float = 0.0
    weights: Tensor | None = None

    def __len__(self) -> int:
        return max(1, len(self.images) // self.size)

    def __iter__(self) -> Iterator[Labelled]:
        if self.weights is None:
            order = torch.randperm(len(self.images), generator=self.generator)
        else:
            order = self.weights.multinomial(
                len(self.images), replacement=True, generator=self.generator
            )
        for rows in order[: len(self) * self.size].view(len(self), -1):
            images = jitter(self.images[rows], self.shift, self.flip, self.generator)
            if self.warp:
                images = warp(images, self.warp, self.generator)
            yield normalize(images, self.preprocessing), self.targets[rows]
