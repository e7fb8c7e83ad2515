"""Importing this package registers every architecture with timm."""

from . import adapter, branched, ceit, detector, edgevit, hybrid_vit, plain_cnn

# The adapter is left out: it is nothing without the backbone that `adapt` gives it.
ARCHITECTURES: tuple[str, ...] = tuple(
    name for module in (edgevit, ceit, hybrid_vit, plain_cnn) for name in module.default_cfgs
)
__all__ = ["ARCHITECTURES", "adapter", "branched", "detector"]
