"""What `fit` returns for good images alone: each patch is scored by its distance to the nearest good patch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import register_model
from torch import Tensor, nn

from .adapter import RAW_GREY_24
from .branched import BRIGHTNESS, Branched
from .builder import build, make_cfgs

ODDEST_SHARE, _CELLS_AT_ONCE = 0.01, 128


class Bank(nn.Module):
    """Patches of good images. `unit` is the distance that counts as 1."""

    patches: Tensor
    unit: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("patches", torch.zeros(size, width))
        self.register_buffer("unit", torch.ones(()))

    def forward(self, grid: Tensor, barred: Tensor | None = None) -> Tensor:
        """From N×D×H×W to N×1×H×W. `barred` marks the patches that may not be used."""
        cells, offsets = (
            grid.flatten(2).transpose(1, 2),
            -0.5 * (self.patches * self.patches).sum(1),
        )
        if barred is not None:
            offsets = offsets.masked_fill(barred, -torch.inf)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            closest = F.linear(cells, self.patches, offsets).amax(2)
        else:  # A whole batch's distances would take gigabytes.
            rows = cells.flatten(0, 1)
            closest = rows.new_empty(
                len(rows)
            )  # Results that were kept one by one would fragment the heap.
            for start in range(0, len(rows), _CELLS_AT_ONCE):
                part = slice(start, start + _CELLS_AT_ONCE)
                closest[part] = F.linear(rows[part], self.patches, offsets).amax(1)
            closest = closest.view(len(grid), -1)
        squares = (cells * cells).sum(2) - 2 * closest
        return (squares / self.unit).unflatten(1, (1, grid.shape[2], grid.shape[3]))


class PatchDetector(Branched):
    """Gives N×1 novelty scores; `forward_map` says where. `fit` builds it.

    Args:
        backbones: The arguments of each `Backbone`.
        blocks: For each, the backbone's number, the view, the level and the side of the patch, in cells.
        bank_sizes: How many patches are kept for each branch.
        img_size: The size of the input, which is in 0..1.
        in_chans: 1 or 3.
        num_classes: Always 1.
    """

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
        self.reads, self.num_classes = list(blocks), 1
        with torch.no_grad():
            widths = [
                grid.shape[1]
                for grid in self.eval().forward_features(torch.zeros(1, in_chans, *self.img_size))
            ]
        self.banks = nn.ModuleList(
            Bank(size, width) for size, width in zip(bank_sizes, widths, strict=False)
        )
        self.num_features = sum(widths)
        self.train()

    def forward_features(self, x: Tensor) -> list[Tensor]:
        """Each branch's patches, as N×D×H×W."""
        x, grids = self.checked(x), []
        for backbone, view, level, side in self.reads:
            [[(grid, _)]] = self.maps(x, backbone, view, [level])
            grid = F.normalize(F.avg_pool2d(grid, side, 1, side // 2), dim=1, eps=1e-6)
            if (
                view == BRIGHTNESS
            ):  # The backbone sees no colour, so each cell's own goes beside its features.
                grid = torch.cat(
                    [grid, F.interpolate(self.channels(x, 1, 3), grid.shape[2:], mode="bilinear")],
                    1,
                )
            grids.append(grid)
        return grids

    def join(self, maps: Sequence[Tensor]) -> Tensor:
        """The branches' mean, on the finest of their grids."""
        size = max(grid.shape[2:] for grid in maps)
        parts = [
            grid if grid.shape[2:] == size else F.interpolate(grid, size, mode="bilinear")
            for grid in maps
        ]
        return sum(parts[1:], parts[0]) / len(parts)

    def forward_map(self, x: Tensor) -> Tensor:
        """N×1×H×W on a coarse grid."""
        return self.join(
            [bank(grid) for bank, grid in zip(self.banks, self.forward_features(x), strict=True)]
        )

    def novelty(self, grid: Tensor) -> Tensor:
        """The mean of the oddest cells."""
        cells = grid.flatten(1)
        return cells.topk(max(1, round(ODDEST_SHARE * cells.shape[1]))).values.mean(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.novelty(self.forward_map(x))


default_cfgs = make_cfgs({"patch_detector": RAW_GREY_24.to_cfg()}, num_classes=1)


@register_model
def patch_detector(pretrained: bool = False, **kwargs: Any) -> PatchDetector:
    """The architecture of the detectors that `fit` writes."""
    return build(PatchDetector, "patch_detector", pretrained, **kwargs)
