"""What `fit` returns for good images alone.

Each patch of an image is scored by its distance to the nearest patch of a good image.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.models import register_model
from torch import Tensor, nn

from .adapter import RAW_GREY_24
from .backbone import FeatureMap
from .branched import BRIGHTNESS, Branched, StoredView
from .builder import build, make_cfgs
from .novelty_map import JointScoring, MeanScoring, with_peak
from .outputs import ModelOutputs
from .tiles import backbone_of

# What the backbones see in place of the pixels that are not inspected, as a byte.
BLANK = 128
# A batch's distances to a whole bank would take gigabytes.
_DISTANCES_AT_ONCE = 2**21
_FEWEST_PATCHES_AT_ONCE = 256


def by_bank(views: Iterable[StoredView]) -> list[list[StoredView]]:
    """The levels of one backbone whose patches are single cells share a bank."""
    banks: dict[object, list[StoredView]] = {}
    for view in views:
        banks.setdefault(view.backbone if view.pool == 1 else view, []).append(view)
    return list(banks.values())


def average_patches(grids: Sequence[Tensor]) -> Tensor:
    """N×D, for the patches of all banks side by side."""
    return torch.cat([grid.mean((2, 3)) for grid in grids], 1)


class Bank(nn.Module):
    """Patches of good images. `unit` is the distance that counts as 1."""

    patches: Tensor
    unit: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("patches", torch.zeros(size, width))
        self.register_buffer("unit", torch.ones(()))

    @classmethod
    def of(cls, patches: Tensor) -> Self:
        bank = cls(*patches.shape)
        bank.patches.copy_(patches)
        return bank

    def _closest(self, grid: Tensor, offsets: Tensor) -> Tensor:
        """For each cell, the largest of its products with the patches, plus their offsets."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            closest = F.linear(grid.flatten(2).transpose(1, 2), self.patches, offsets).amax(2)
            return closest.unflatten(1, (1, grid.shape[2], grid.shape[3]))
        grid = grid.contiguous(memory_format=torch.channels_last)
        closest = torch.full_like(grid[:, :1], -torch.inf)
        step = max(_FEWEST_PATCHES_AT_ONCE, _DISTANCES_AT_ONCE // max(1, closest.numel()))
        for patches, part in zip(self.patches.split(step), offsets.split(step), strict=True):
            # Dilation does nothing to a 1×1 kernel, but has torch choose oneDNN, which on some CPUs
            # is twice as fast as its matrix product.
            products = F.conv2d(grid, patches[:, :, None, None], part, dilation=2)
            closest = closest.maximum(products.amax(1, keepdim=True))
        return closest

    def forward(self, grid: Tensor, barred: Tensor | None = None) -> Tensor:
        """From N×D×H×W to N×1×H×W squared distances. `barred` marks patches not to be used."""
        offsets = -0.5 * (self.patches * self.patches).sum(1)
        if barred is not None:
            offsets = offsets.masked_fill(barred, -torch.inf)
        squares = (grid * grid).sum(1, keepdim=True) - 2 * self._closest(grid, offsets)
        return squares / self.unit


class PatchDetector(Branched):
    """Gives N×1 novelty scores; `forward_map` says where. `fit` builds it.

    Args:
        backbones: The arguments of each `Backbone`.
        blocks: For each view, the backbone's number, the channels, the level and the side of the
            patch, in cells.
        bank_sizes: How many patches each bank keeps.
        bank_widths: How many features those have. Folders of format 3 do not say.
        scoring: "joint", or "mean" as in folders of format 3.
        masked: Whether the buffer `inspected` leaves a part of the image out.
        img_size: The size of the input, which is in 0..1.
        in_chans: 1 or 3.
        num_classes: Always 1.
    """

    extra_outputs: tuple[str, ...] = ("novelty", "map")
    # It is called frame by frame, so `predict` keeps an optimized copy between calls.
    keeps_fast_copy = True
    inspected: Tensor | None

    def __init__(
        self,
        backbones: Sequence[Mapping[str, Any]] = (),
        blocks: Sequence[tuple[int, str, int, int]] = (),
        bank_sizes: Sequence[int] = (),
        bank_widths: Sequence[int] = (),
        scoring: str = "mean",
        masked: bool = False,
        img_size: int | Sequence[int] = 24,
        in_chans: int = 1,
        num_classes: int = 1,
    ) -> None:
        super().__init__((), img_size, in_chans)
        self.backbones.extend(backbone_of(self.img_size, **settings) for settings in backbones)
        self.views = [StoredView(*block) for block in blocks]
        self.num_classes = 1
        self.register_buffer("inspected", torch.ones(1, 1, *self.img_size) if masked else None)
        if bank_sizes and not bank_widths:
            with torch.no_grad():
                grids = self.eval().forward_features(torch.zeros(1, in_chans, *self.img_size))
            bank_widths = [grid.shape[1] for grid in grids]
        self.banks = nn.ModuleList(map(Bank, bank_sizes, bank_widths))
        self.num_features = sum(bank_widths)
        self.scoring = JointScoring(self.num_features) if scoring == "joint" else MeanScoring()
        self.train()

    def checked(self, x: Tensor) -> Tensor:
        x = super().checked(x)
        if self.inspected is None:
            return x
        # A backbone carries what it sees far, so it must not see these pixels at all.
        return x * self.inspected + BLANK / 255 * (1 - self.inspected)

    def read_view(self, x: Tensor, view: StoredView, maps: list[FeatureMap]) -> Tensor:
        """The patches, as N×D×H×W."""
        grid = maps[0].grid
        side = int(view.pool)
        if side > 1:
            grid = F.avg_pool2d(grid, side, stride=1, padding=side // 2)
        grid = F.normalize(grid, dim=1, eps=1e-6)
        if view.channels != BRIGHTNESS:
            return grid
        # The backbone sees no colour, so each cell's own goes beside its features.
        colours = F.interpolate(self.opponent_channels(x, 1, 3), grid.shape[2:], mode="bilinear")
        return torch.cat([grid, colours], 1)

    def _patches(self, features: Mapping[StoredView, Tensor]) -> list[Tensor]:
        return [torch.cat([features[view] for view in views], 1) for views in by_bank(self.views)]

    def forward_features(self, x: Tensor) -> list[Tensor]:
        """The patches for each bank."""
        return self._patches(self.forward_views(x, self.views))

    def novelty_layers(self) -> list[str]:
        return []

    def views_for(self, layers: Sequence[str]) -> list[StoredView]:
        return self.views

    def outputs_from_views(
        self, features: Mapping[StoredView, Tensor], layers: Sequence[str]
    ) -> ModelOutputs:
        grids = self._patches(features)
        distances = [bank(patches) for bank, patches in zip(self.banks, grids, strict=True)]
        grid, novelty = self.scoring(distances, average_patches(grids))
        return ModelOutputs(output=novelty, novelty=novelty[:, 0], map=grid[:, 0])

    def forward_map(self, x: Tensor) -> Tensor:
        """N×1×H×W on a coarse grid."""
        grid = self.forward_outputs(x).map
        assert grid is not None
        return grid[:, None]

    def enlarged_map(self, grid: Tensor, novelty: Tensor, size: Sequence[int]) -> Tensor:
        """N coarse maps at this size. Each one's peak is its image's novelty, so the two agree."""
        enlarged = F.interpolate(grid[:, None], tuple(size), mode="bilinear").clamp(min=0)
        if isinstance(self.scoring, MeanScoring):  # Folders of format 3 keep the maps they gave.
            return enlarged[:, 0]
        if self.inspected is not None:
            enlarged = enlarged * F.interpolate(self.inspected, tuple(size)).to(enlarged)
        return with_peak(enlarged, novelty.view(-1, 1, 1, 1))[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_outputs(x).output


default_cfgs = make_cfgs({"patch_detector": RAW_GREY_24.to_cfg()}, num_classes=1)


@register_model
def patch_detector(pretrained: bool = False, **kwargs: Any) -> PatchDetector:
    """The architecture of the detectors that `fit` writes."""
    return build(PatchDetector, "patch_detector", pretrained, **kwargs)
