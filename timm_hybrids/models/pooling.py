"""From a feature map to a vector. `import timm` loads this, so it imports nothing that imports timm."""

import torch.nn.functional as F
from torch import Tensor

from ..contracts import Tap


def average_to(grid: Tensor, side: int) -> Tensor:
    """An N×C×H×W map averaged to N×C×side×side."""
    if grid.is_mps and (grid.shape[2] % side or grid.shape[3] % side):  # MPS pools only to a size that divides.
        return F.adaptive_avg_pool2d(grid.cpu(), side).to(grid.device)
    return F.adaptive_avg_pool2d(grid, side)


def tap_features(grid: Tensor, tap: Tap) -> Tensor:
    """One tap's part of an embedding, from the map of its level."""
    return tap.weight * F.normalize(average_to(grid.float(), tap.pool).flatten(1), dim=1)
