"""The patches of the good images, the banks that are drawn from them, and held-out distances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...features.table import Features
from ...features.views import View, stored_views
from ...models.detector import Bank, by_bank
from ...output.progress import progress
from .sampling import Sample, spread_out

# Patches in each bank. With MOST_VALUES in all banks together, they take at most 37 MB.
MOST_PATCHES = 12_000
MOST_VALUES = 768 * MOST_PATCHES
# A bank is chosen from so many times its size.
CANDIDATES = 5
# The patches of all good images are held at once, so of large frames fewer are learnt.
MOST_BYTES_HELD = 2**30


def read_patches(features: Features, views: Sequence[View], rows: np.ndarray) -> list[Tensor]:
    """For each bank, N×D×H×W in half precision, for as many of the first rows as there is room."""
    table_views = stored_views(views)
    banks = [[table_views[stored] for stored in bank] for bank in by_bank(table_views)]
    grids: list[Tensor] = []
    for place, columns in features.stream(views, rows):
        parts = [torch.cat([columns[view] for view in bank], 1).half() for bank in banks]
        if not grids:
            room = MOST_BYTES_HELD // sum(part[0].nbytes for part in parts)
            grids = [part.new_empty(min(len(rows), room), *part.shape[1:]) for part in parts]
        for grid, part in zip(grids, parts, strict=True):
            grid[place] = part[: len(grid[place])]
        if place.stop >= len(grids[0]):
            break
    return grids


@dataclass(frozen=True)
class DrawnBank:
    """A bank, and the patches that it was drawn from. `owners` has the image of each of those."""

    grids: Tensor
    bank: Bank
    candidates: Tensor
    owners: Tensor
    sample: Sample

    def held_out(self, image: int, groups: np.ndarray) -> Tensor:
        """An image's 1×1×H×W distances to the bank as it would be without the image's group.

        The group's patches kept their like out of the bank. Without stand-ins for them, the image
        would look odder than a new one, and the threshold would come out too high.
        """
        barred = torch.from_numpy(groups == groups[image])[self.owners]
        grid = self.grids[image : image + 1].float()
        distances = self.bank(grid, barred[self.sample.taken])
        stand_ins = self.sample.stand_ins(barred)
        if not len(stand_ins):
            return distances
        return distances.minimum(Bank.of(self.candidates[stand_ins])(grid))


def draw_banks(
    grids: Sequence[Tensor], images: np.ndarray, most_values: int, seed: int
) -> list[DrawnBank]:
    """From the patches of these images."""
    size = min(MOST_PATCHES, most_values // sum(grid.shape[1] for grid in grids))
    generator = torch.Generator().manual_seed(seed)
    banks = []
    for grid in grids:
        shape = (len(images), grid.shape[2], grid.shape[3])
        cells = torch.randperm(int(np.prod(shape)), generator=generator)[: CANDIDATES * size]
        positions, rows, columns = map(torch.from_numpy, np.unravel_index(cells.numpy(), shape))
        owners = torch.from_numpy(images)[positions]
        candidates = grid[owners, :, rows, columns]
        sample = spread_out(candidates, size, generator)
        bank = Bank.of(candidates[sample.taken])
        banks.append(
            DrawnBank(grids=grid, bank=bank, candidates=candidates, owners=owners, sample=sample)
        )
    return banks


def held_out_distances(
    banks: Sequence[DrawnBank], images: np.ndarray, groups: np.ndarray
) -> list[Tensor]:
    """For each bank, the N×1×H×W distances of these images, each as if its group were new."""
    distances = [torch.empty(len(images), 1, *bank.grids.shape[2:]) for bank in banks]
    with progress("setting the threshold", len(images)) as advance:
        for position, image in enumerate(images):
            for bank, maps in zip(banks, distances, strict=True):
                maps[position] = bank.held_out(image, groups)[0]
            advance(1)
    return distances
