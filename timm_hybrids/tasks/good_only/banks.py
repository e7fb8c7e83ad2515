"""A bank of good patches for each view, and the novelty of good images that were left out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import HybridsError
from ...features.branches import describe
from ...features.candidates import is_for_small_images, largest_side, photo_size, takes_any_size
from ...features.training_data import TrainingData
from ...features.views import Pretrained, SizedBackbone, View, assemble
from ...heads.budget import too_small
from ...models.branched import BRIGHTNESS, IMAGE
from ...models.detector import Bank, PatchDetector

# Patches in each view's bank. With MOST_VALUES in all banks together, they take at most 10 MB.
MOST_PATCHES = 8000
MOST_VALUES = 2_500_000
# The bank is chosen from so many times its size, in so many rounds.
CANDIDATES = 5
ROUNDS = 100


def _patch_view(pretrained: Pretrained, shape: Sequence[int], largest: int) -> View:
    if not pretrained.levels:
        raise HybridsError(
            f"{pretrained.contract.name} lists no feature maps, which a detector needs."
        )
    channels, height, width = shape
    native = pretrained.contract.preprocessing
    if is_for_small_images(pretrained):
        factor = 2 if takes_any_size(pretrained) and 2 * max(native.size) <= largest else 1
        size = (factor * native.size[0], factor * native.size[1])
        wanted_stride = 2
    else:
        size = photo_size(pretrained, max(height, width), largest)
        wanted_stride = 8
    strides = [level["reduction"] for level in pretrained.levels]
    if len(set(strides)) == 1:  # A ViT's are all alike.
        level = len(strides) // 2
    else:
        level = int(np.abs(np.array(strides) - wanted_stride).argmin())
    shown = BRIGHTNESS if channels > native.channels else IMAGE
    return View(SizedBackbone(pretrained, size), shown, level, pool=3, patches=True)


def patch_views(backbones: Sequence[Pretrained], shape: Sequence[int], enlarge: bool) -> list[View]:
    """One middle level of each, whose cells see a part of the image, averaged over 3×3 cells."""
    largest = largest_side(shape[1:], enlarge)
    return [_patch_view(pretrained, shape, largest) for pretrained in backbones]


def _affordable(views: Sequence[View], max_parameters: int | None) -> tuple[list[View], int]:
    """The views whose backbones leave room for a bank, and the number of values it may hold."""
    kept = list(views)
    while max_parameters:
        weights = sum(branch.parameters for branch in describe(kept, (0, 0)))
        if 1.25 * weights <= max_parameters:
            return kept, min(MOST_VALUES, max_parameters - weights)
        if len(kept) == 1:
            raise too_small(max_parameters, int(1.25 * weights) + 1)
        kept.pop()
    return kept, MOST_VALUES


def _spread_out(patches: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """The positions of a sample that favours patches far from those in it, so rare ones stay."""
    if len(patches) <= size:
        return torch.arange(len(patches))
    projection = torch.linalg.qr(torch.randn(patches.shape[1], 32, generator=generator)).Q
    points = patches @ projection
    lengths = points.square().sum(1)
    taken = torch.zeros(len(points), dtype=torch.bool)
    gaps = torch.full_like(lengths, 4.0)
    for part in torch.arange(size).tensor_split(min(size, ROUNDS)):
        chances = (gaps.clamp(min=1e-6) ** 3).masked_fill(taken, 0)
        new = torch.multinomial(chances, len(part), generator=generator)
        nearest = torch.addmm(lengths[new], points, points[new].T, alpha=-2).amin(1) + lengths
        gaps = gaps.minimum(nearest)
        taken[new] = True
    return taken.nonzero()[:, 0]


def _bank(grids: Tensor, groups: Tensor, size: int, seed: int) -> tuple[Bank, Tensor]:
    """A sample of the patches, and each image's map when its own group's patches are barred."""
    images, features, height, width = grids.shape
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(images * height * width, generator=generator)[: CANDIDATES * size]
    owners, rows, columns = torch.unravel_index(chosen, (images, height, width))
    patches = grids[owners, :, rows, columns].float()
    kept = _spread_out(patches, size, generator)
    bank = Bank(len(kept), features)
    bank.patches.copy_(patches[kept])
    patch_groups = groups[owners[kept]]
    maps = [
        bank(grid.float(), barred=patch_groups == group)
        for grid, group in zip(grids.split(1), groups, strict=True)
    ]
    return bank, torch.cat(maps)


class Banked(NamedTuple):
    """`novelty` is each good image's, scored without the patches of its own group."""

    model: PatchDetector
    views: list[View]
    novelty: Tensor


@torch.no_grad()
def fill_banks(
    data: TrainingData, views: Sequence[View], rows: np.ndarray, max_parameters: int | None
) -> Banked:
    views, most_values = _affordable(views, max_parameters)
    parts = [
        {view: grids.half() for view, grids in columns.items()}
        for _, columns in data.features.stream(views, rows)
    ]
    size = min(MOST_PATCHES, most_values // sum(parts[0][view].shape[1] for view in views))
    groups = torch.from_numpy(data.images.groups(rows))
    banks = []
    maps = []
    for view in views:
        grids = torch.cat([part[view] for part in parts])
        bank, left_out_maps = _bank(grids, groups, size, data.settings.seed)
        banks.append(bank)
        maps.append(left_out_maps)
    sizes = [len(bank.patches) for bank in banks]
    model = assemble(views, data.preprocessing.input_size, bank_sizes=sizes)
    for bank, left_out_maps in zip(banks, maps, strict=True):
        bank.unit.copy_(model.novelty(left_out_maps).median().clamp(min=1e-4))
        left_out_maps /= bank.unit
    novelty = model.novelty(model.join(maps))[:, 0]
    if not novelty.isfinite().all():
        raise HybridsError(
            "Nearly all the good images are of one group, so none can be left out; add others."
        )
    model.banks.load_state_dict(torch.nn.ModuleList(banks).state_dict())
    return Banked(model, views, novelty)
