"""A sample of patches that favours those far from the ones in it, so that rare ones stay."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...models.detector import Bank

# The sample is drawn in so many rounds, by so many mixed features.
ROUNDS = 50
SKETCH_WIDTH = 32
_ROUNDING = 1e-6


def _gaps(sketches: Tensor, others: Tensor) -> Tensor:
    """Each sketch's squared distance to the nearest of the others."""
    as_grid = sketches[None, :, None].permute(0, 3, 1, 2)
    return Bank.of(others)(as_grid).flatten()


def _draw(gaps: Tensor, allowed: Tensor, count: int, generator: torch.Generator) -> Tensor:
    chances = (gaps.clamp(min=_ROUNDING) ** 3).masked_fill(~allowed, 0)
    return torch.multinomial(chances, count, generator=generator)


@dataclass(frozen=True, kw_only=True)
class Sample:
    """For each patch: its sketch, whether it was taken, and its gap to the nearest that was."""

    sketches: Tensor
    taken: Tensor
    gaps: Tensor

    def stand_ins(self, barred: Tensor) -> Tensor:
        """The positions of patches that would have been taken in place of the barred ones."""
        lost = self.taken & barred
        remaining = self.taken & ~barred
        spare = ~self.taken & ~barred
        count = int(min(lost.sum(), spare.sum()))
        if not count or not remaining.any():
            return torch.arange(0)
        gaps = self.gaps.clone()
        uncovered = spare & (_gaps(self.sketches, self.sketches[lost]) <= gaps + _ROUNDING)
        if uncovered.any():
            gaps[uncovered] = _gaps(self.sketches[uncovered], self.sketches[remaining])
        return _draw(gaps, spare, count, torch.Generator().manual_seed(0))


def spread_out(patches: Tensor, size: int, generator: torch.Generator) -> Sample:
    if len(patches) <= size:
        everything = torch.ones(len(patches), dtype=torch.bool)
        return Sample(sketches=patches, taken=everything, gaps=torch.zeros(len(patches)))
    mixing = torch.linalg.qr(torch.randn(patches.shape[1], SKETCH_WIDTH, generator=generator)).Q
    sketches = patches.float() @ mixing
    taken = torch.zeros(len(patches), dtype=torch.bool)
    gaps = torch.full((len(patches),), 4.0)
    for part in torch.arange(size).tensor_split(min(size, ROUNDS)):
        new = _draw(gaps, ~taken, len(part), generator)
        gaps = gaps.minimum(_gaps(sketches, sketches[new]))
        taken[new] = True
    return Sample(sketches=sketches, taken=taken, gaps=gaps)
