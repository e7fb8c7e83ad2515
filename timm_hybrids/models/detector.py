"""What `fit` returns for good images alone.

Each patch of an image is scored by its distance to the nearest patch of a good image.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import register_model
from torch import Tensor, nn

from .adapter import RAW_GREY_24
from .backbone import FeatureMap
from .branched import BRIGHTNESS, Branched, StoredView
from .builder import build, make_cfgs
from .outputs import ModelOutputs

ODDEST_SHARE = 0.01
_CELLS_AT_ONCE = 128


class Bank(nn.Module):
    """Patches of good images. `unit` is the distance that counts as 1."""

    patches: Tensor
    unit: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("patches", torch.zeros(size, width))
        self.register_buffer("unit", torch.ones(()))

    def _closest(self, cells: Tensor, offsets: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return F.linear(cells, self.patches, offsets).amax(2)
        # A whole batch's distances would take gigabytes, and results that were kept one by one
        # would fragment the heap.
        rows = cells.flatten(0, 1)
        closest = rows.new_empty(len(rows))
        for start in range(0, len(rows), _CELLS_AT_ONCE):
            part = slice(start, start + _CELLS_AT_ONCE)
            closest[part] = F.linear(rows[part], self.patches, offsets).amax(1)
        return closest.view(len(cells), -1)

    def forward(self, grid: Tensor, barred: Tensor | None = None) -> Tensor:
        """From N×D×H×W to N×1×H×W. `barred` marks the patches that may not be used."""
        cells = grid.flatten(2).transpose(1, 2)
        offsets = -0.5 * (self.patches * self.patches).sum(1)
        if barred is not None:
            offsets = offsets.masked_fill(barred, -torch.inf)
        squares = (cells * cells).sum(2) - 2 * self._closest(cells, offsets)
        return (squares / self.unit).unflatten(1, (1, grid.shape[2], grid.shape[3]))


class PatchDetector(Branched):
    """Gives N×1 novelty scores; `forward_map` says where. `fit` builds it.

    Args:
        backbones: The arguments of each `Backbone`.
        blocks: For each view, the backbone's number, the channels, the level and the side of the
            patch, in cells.
        bank_sizes: How many patches are kept for each view.
        img_size: The size of the input, which is in 0..1.
        in_chans: 1 or 3.
        num_classes: Always 1.
    """

    extra_outputs: tuple[str, ...] = ("novelty", "map")

    def __init__(
        self,
        backbones: Sequence[Mapping[str, Any]] = (),
        blocks: Sequence[tuple[int, str, int, int]] = (),
        bank_sizes: Sequence[int] = (),
        img_size: int | Sequence[int] = 24,
        in_chans: int = 1,
        num_classes: int = 1,
    ) -> None:
        super().__init__(backbones, img_size, in_chans)
        self.views = [StoredView(*block) for block in blocks]
        self.num_classes = 1
        with torch.no_grad():
            grids = self.eval().forward_features(torch.zeros(1, in_chans, *self.img_size))
        widths = [grid.shape[1] for grid in grids]
        self.banks = nn.ModuleList(
            Bank(size, width) for size, width in zip(bank_sizes, widths, strict=False)
        )
        self.num_features = sum(widths)
        self.train()

    def read_view(self, x: Tensor, view: StoredView, maps: list[FeatureMap]) -> Tensor:
        """The patches, as N×D×H×W."""
        side = int(view.pool)
        grid = F.avg_pool2d(maps[0].grid, side, stride=1, padding=side // 2)
        grid = F.normalize(grid, dim=1, eps=1e-6)
        if view.channels != BRIGHTNESS:
            return grid
        # The backbone sees no colour, so each cell's own goes beside its features.
        colours = F.interpolate(self.opponent_channels(x, 1, 3), grid.shape[2:], mode="bilinear")
        return torch.cat([grid, colours], 1)

    def forward_features(self, x: Tensor) -> list[Tensor]:
        """Each view's patches."""
        features = self.forward_views(x, self.views)
        return [features[view] for view in self.views]

    def join(self, maps: Sequence[Tensor]) -> Tensor:
        """The views' mean, on the finest of their grids."""
        size = max(grid.shape[2:] for grid in maps)
        parts = [
            grid if grid.shape[2:] == size else F.interpolate(grid, size, mode="bilinear")
            for grid in maps
        ]
        return sum(parts[1:], parts[0]) / len(parts)

    def forward_map(self, x: Tensor) -> Tensor:
        """N×1×H×W on a coarse grid."""
        return self._map(self.forward_views(x, self.views))

    def _map(self, features: Mapping[StoredView, Tensor]) -> Tensor:
        pairs = zip(self.banks, self.views, strict=True)
        return self.join([bank(features[view]) for bank, view in pairs])

    def novelty(self, grid: Tensor) -> Tensor:
        """The mean of the oddest cells."""
        cells = grid.flatten(1)
        count = max(1, round(ODDEST_SHARE * cells.shape[1]))
        return cells.topk(count).values.mean(1, keepdim=True)

    def novelty_layers(self) -> list[str]:
        return []

    def views_for(self, layers: Sequence[str]) -> list[StoredView]:
        return self.views

    def outputs_from_views(
        self, features: Mapping[StoredView, Tensor], layers: Sequence[str]
    ) -> ModelOutputs:
        grid = self._map(features)
        novelty = self.novelty(grid)
        return ModelOutputs(output=novelty, novelty=novelty[:, 0], map=grid[:, 0])

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_outputs(x).output


default_cfgs = make_cfgs({"patch_detector": RAW_GREY_24.to_cfg()}, num_classes=1)


@register_model
def patch_detector(pretrained: bool = False, **kwargs: Any) -> PatchDetector:
    """The architecture of the detectors that `fit` writes."""
    return build(PatchDetector, "patch_detector", pretrained, **kwargs)
