"""Arithmetic on a map's sides that leaves fixed sizes out of a traced graph and symbolic sizes free."""

import torch
import torch.nn.functional as F
from timm.models import register_notrace_function
from torch import Tensor


def fixed_sides(height: int, width: int) -> tuple[int, int]:
    """The sides as plain numbers, or zeros where `torch.export` or `torch.jit.trace` has made them variables."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not (isinstance(height, int) and isinstance(width, int)):
            return 0, 0
    return height, width


@register_notrace_function
def pad_for_patches(x: Tensor, patch_height: int, patch_width: int) -> Tensor:
    """Pad the bottom and right, so that a convolution with these strides drops no cell."""
    height, width = fixed_sides(x.shape[2], x.shape[3])
    if height:
        below, right = -height % patch_height, -width % patch_width
    else:  # Enough for any size; the stride drops what is left over.
        below, right = patch_height - 1, patch_width - 1
    return F.pad(x, (0, right, 0, below)) if below + right > 0 else x
