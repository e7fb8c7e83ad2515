"""What training starts from: the decoded images of each split."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from ..contracts import Preprocessing
from ..data.dataset import require_memory
from ..data.preprocess import decode
from ..data.splits import Splits
from .batches import Labelled
from .loop import Log

# Classes count as uneven when the commonest has over this many times the images of the rarest.
UNEVEN = 1.5


@dataclass(frozen=True)
class Job:
    """`parts` holds each split's images and class numbers. `balanced` says that every class weighs the same."""

    splits: Splits
    preprocessing: Preprocessing
    parts: dict[str, Labelled]
    balanced: bool
    seed: int
    device: torch.device
    log: Log

    @classmethod
    def decode(
        cls, splits: Splits, preprocessing: Preprocessing, balance: bool, seed: int, device: torch.device, log: Log
    ) -> Self:
        """The test images too, so that a damaged one stops the run before training."""
        require_memory(sum(splits.sizes().values()) * math.prod(preprocessing.input_size), "The decoded images")
        parts = {
            name: (decode(splits.data, rows, preprocessing), splits.targets(rows)) for name, rows in splits.rows.items()
        }
        counts = parts["train"][1].bincount()
        return cls(
            splits, preprocessing, parts, balance and bool(counts.max() > UNEVEN * counts.min()), seed, device, log
        )
