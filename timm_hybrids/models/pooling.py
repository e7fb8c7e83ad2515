"""From a feature map to a vector.

`import timm` loads this, so it imports nothing that imports timm.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Tap
from ..errors import HybridsError

# The side of a grid, or "max", "rows", "columns", "token", "model" or SUMMARY.
Pool = int | str
# The pooling from which novelty is judged. It keeps the size of the activations.
SUMMARY = "summary"
WIDEST_SUMMARY = 1024


def average_to(grid: Tensor, side: int) -> Tensor:
    """An N×C×H×W map averaged to N×C×side×side."""
    height, width = grid.shape[2], grid.shape[3]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return F.adaptive_avg_pool2d(grid, side)
    if height % side or width % side:  # MPS pools only to a size that divides.
        return F.adaptive_avg_pool2d(grid.cpu() if grid.is_mps else grid, side).to(grid.device)
    if grid.stride(1) == 1:
        # On channels-last maps, two means take a third of the pooling kernel's time.
        rows = grid.permute(0, 2, 3, 1).unflatten(1, (side, height // side)).mean(2)
        return rows.unflatten(2, (side, width // side)).mean(3).permute(0, 3, 1, 2)
    return F.adaptive_avg_pool2d(grid, side)


def summarise(grid: Tensor) -> Tensor:
    """N×D: a map averaged to 2×2, or to 1×1 if that would be very wide."""
    side = 2 if 4 * grid.shape[1] <= WIDEST_SUMMARY else 1
    return average_to(grid, min(side, grid.shape[2], grid.shape[3])).flatten(1)


def pool_features(grid: Tensor, prefix: Tensor | None, pool: Pool) -> Tensor:
    """N×D, from a map and any class token."""
    if isinstance(pool, int):
        return average_to(grid, pool).flatten(1)
    if pool == SUMMARY:
        return summarise(grid)
    if pool == "max":
        return F.max_pool2d(grid, (grid.shape[2], grid.shape[3])).flatten(1)
    if pool == "rows":
        return F.avg_pool2d(grid, (1, grid.shape[3])).flatten(1)
    if pool == "columns":
        return F.avg_pool2d(grid, (grid.shape[2], 1)).flatten(1)
    if prefix is None:
        raise HybridsError(
            "pool='token' needs a backbone with a class token; give a grid size such as 3."
        )
    return prefix[:, 0]


def tap_features(grid: Tensor, tap: Tap) -> Tensor:
    """One tap's part of an embedding, from the map of its level."""
    pooled = average_to(grid.float(), tap.pool).flatten(1)
    return tap.weight * F.normalize(pooled, dim=1)
