"""Running the backbones over images. Nothing else in few-label learning does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.dataset import require_memory
from ..data.preprocess import batch_size, to_floats
from ..errors import HybridsError
from ..models.adapter import Trunk
from ..output.progress import progress
from .views import Block, assemble, depths

# For each block, a row for each image.
Features = dict[Block, Tensor]


class Extractor:
    """The features of decoded images of one C×H×W shape, on the CPU."""

    def __init__(self, blocks: Sequence[Block], shape: Sequence[int], device: torch.device) -> None:
        self.blocks, self.device, self.model = (
            blocks,
            device,
            assemble(blocks, shape).requires_grad_(False),
        )
        for module in list(self.model.modules()):
            if isinstance(module, Trunk):
                module.fuse()
        self.model.to(device, memory_format=torch.channels_last)
        self.step = max(
            8, min((batch_size((1, *source.size)) for source in depths(blocks)), default=256)
        )

    def _batch(self, images: Tensor) -> list[Tensor]:
        with torch.no_grad():
            parts = [
                part.cpu() for part in self.model.forward_blocks(to_floats(images).to(self.device))
            ]
        if not all(part.sum().isfinite() for part in parts):
            raise HybridsError("A backbone's features are not finite; its weights are damaged.")
        return parts

    def __call__(self, images: Tensor) -> Features:
        tables: list[Tensor] = []
        with progress("extracting features", len(images)) as advance:
            for start in range(0, len(images), self.step):
                parts = self._batch(images[start : start + self.step])
                if not tables:
                    require_memory(
                        4 * len(images) * sum(part.shape[1] for part in parts), "The features"
                    )
                    tables = [torch.empty(len(images), part.shape[1]) for part in parts]
                for table, part in zip(tables, parts, strict=True):
                    table[start : start + self.step] = part
                advance(len(parts[0]))
        return dict(zip(self.blocks, tables, strict=True))


def extract(blocks: Sequence[Block], images: Tensor, device: torch.device) -> Features:
    return Extractor(blocks, images.shape[1:], device)(images)
