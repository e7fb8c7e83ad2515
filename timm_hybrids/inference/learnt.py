"""The private part of a reference, by which training images, their near copies and their groups are known again."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..features.copies import digests, find_copies, sketch

# Keys that begin with "learnt" are stored apart, and never pushed or exported.
HASHES, SKETCHES, RADIUS, GROUPS = (
    "learnt hashes",
    "learnt sketches",
    "learnt radius",
    "learnt groups",
)
SEEN = "seen in training"


def image_hashes(images: Tensor) -> Tensor:
    return digests(images.contiguous().numpy())


def _group_digests(data: Dataset, rows: np.ndarray) -> Tensor:
    groups: Sequence[str] = data.groups or ()
    return digests(groups[row].encode(errors="replace") for row in rows)


def learnt_record(
    data: Dataset, rows: np.ndarray, sketches: Tensor, radius: float
) -> dict[str, Tensor]:
    record = {SKETCHES: sketches.half(), RADIUS: torch.tensor(radius)}
    if data.groups and len(groups := _group_digests(data, rows).unique()) < len(rows):
        record[GROUPS] = groups
    return record


def seen_in_training(
    reference: Mapping[str, Tensor], images: Tensor, data: Dataset, rows: np.ndarray
) -> np.ndarray:
    """Which of these decoded rows the model is known to have learnt from: as they are, nearly, or by their group."""
    seen = np.zeros(len(images), bool)
    if HASHES in reference:  # Format 2 has these alone.
        seen |= torch.isin(image_hashes(images), reference[HASHES]).numpy()
    if SKETCHES in reference:
        seen |= (
            find_copies(sketch(images), reference[SKETCHES].float(), float(reference[RADIUS])) >= 0
        )
    if GROUPS in reference and data.groups:
        seen |= torch.isin(_group_digests(data, rows), reference[GROUPS]).numpy()
    return seen


def scored_apart(split: str) -> str:
    """The name under which the images of a split that were seen in training are scored."""
    return split if split == "train" else SEEN if split == "all" else f"{split}, {SEEN}"
