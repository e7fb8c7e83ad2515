"""Running the backbones over images. Nothing else in few-label learning does."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..data.dataset import require_memory
from ..data.preprocess import batch_size, unit
from ..errors import HybridsError
from ..models.adapter import Trunk
from ..output.progress import progress
from .blocks import Block, assemble, depths

# For each block, a row for each image.
Features = dict[Block, Tensor]


def feature_batches(blocks: Sequence[Block], images: Tensor, device: torch.device) -> Iterator[Features]:
    model = assemble(blocks, images.shape[1:]).requires_grad_(False)
    for module in list(model.modules()):
        if isinstance(module, Trunk):
            module.fuse()
    model.to(device, memory_format=torch.channels_last)
    # Small enough that the maps stay in the processor's cache.
    step = max(8, min(batch_size((1, *source.size)) for source in depths(blocks)) // 2) if depths(blocks) else 128
    with progress("extracting features", len(images)) as advance:
        for batch in images.split(step):
            with torch.no_grad():
                parts = [part.cpu() for part in model.forward_blocks(unit(batch).to(device))]
            if not all(part.sum().isfinite() for part in parts):
                raise HybridsError("A backbone's features are not finite; its weights are damaged.")
            yield dict(zip(blocks, parts, strict=True))
            advance(len(batch))


def extract(blocks: Sequence[Block], images: Tensor, device: torch.device) -> Features:
    """The features of decoded images, on the CPU."""
    features: Features = {}
    start = 0
    for batch in feature_batches(blocks, images, device):
        if not features:
            require_memory(4 * len(images) * sum(part.shape[1] for part in batch.values()), "The features")
            features = {block: torch.empty(len(images), part.shape[1]) for block, part in batch.items()}
        rows = slice(start, start := start + len(batch[blocks[0]]))
        for block, part in batch.items():
            features[block][rows] = part
    return features
