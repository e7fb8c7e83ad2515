"""One pass over the images, for `predict`: what the model gave, as columns."""

from dataclasses import dataclass

import numpy as np
import torch

from ..data.dataset import Dataset, require_memory
from .feed import batches
from .learnt import seen_in_training
from .shift.watch import Watch


@dataclass(frozen=True)
class Columns:
    """`chances` and `outputs` are each image's highest probabilities and their classes' numbers."""

    probabilities: np.ndarray
    chances: np.ndarray
    outputs: np.ndarray
    seen: np.ndarray


def run_over(
    watch: Watch, data: Dataset, rows: np.ndarray, top_k: int, columns: int, scored: bool
) -> Columns:
    """Keeps the first `columns` probabilities. Only images that are `scored` are sought among the training images."""
    require_memory(
        len(rows) * (4 * columns + 200 * top_k), f"The probabilities of {len(rows)} images"
    )
    parts, start = [], 0
    with batches("predicting", data, rows, watch.preprocessing) as decoded:
        for batch in decoded:
            chances, own = watch(batch).softmax(1), rows[start : (start := start + len(batch))]
            ranked = chances.sort(
                dim=1, descending=True, stable=True
            )  # Stable, so that a tie goes as in argmax.
            seen = torch.from_numpy(
                seen_in_training(watch.reference if scored else {}, batch, data, own)
            )
            parts.append(
                [chances[:, :columns].clone(), *(part[:, :top_k].clone() for part in ranked), seen]
            )
    return Columns(*(torch.cat(column).numpy() for column in zip(*parts, strict=True)))
