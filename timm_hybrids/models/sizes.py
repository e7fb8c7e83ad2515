"""Arithmetic on a map's sides that keeps fixed sizes out of a graph and symbolic sizes free."""

import torch
import torch.nn.functional as F
from timm.models import register_notrace_function
from torch import Tensor


def are_fixed(height: int, width: int) -> bool:
    """False where `torch.export` or `torch.jit.trace` has made the sides variables."""
    if torch.jit.is_scripting():
        return True
    return isinstance(height, int) and isinstance(width, int)


@register_notrace_function
def pad_for_patches(x: Tensor, patch_height: int, patch_width: int) -> Tensor:
    """Pad the bottom and right, so that a convolution with these strides drops no cell."""
    height, width = x.shape[2], x.shape[3]
    if are_fixed(height, width):
        below = -height % patch_height
        right = -width % patch_width
    else:  # Enough for any size; the stride drops what is left over.
        below = patch_height - 1
        right = patch_width - 1
    if below + right == 0:
        return x
    return F.pad(x, (0, right, 0, below))
