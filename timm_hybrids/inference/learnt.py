"""The private part of a reference, by which training images are known again.

It finds their near copies and their groups too.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..features.copies import digests, find_copies, sketch
from ..features.images import DecodedImages

# Keys that begin with "learnt" are stored apart, and never pushed or exported.
HASHES = "learnt hashes"
SKETCHES = "learnt sketches"
RADIUS = "learnt radius"
GROUPS = "learnt groups"
SEEN = "seen in training"


def image_hashes(images: Tensor) -> Tensor:
    return digests(image.tobytes() for image in images.numpy())


def _group_digests(data: Dataset, rows: np.ndarray) -> Tensor:
    groups: Sequence[str] = data.groups or ()
    return digests(groups[row].encode(errors="replace") for row in rows)


def learnt_record(images: DecodedImages, rows: np.ndarray) -> dict[str, Tensor]:
    record = {SKETCHES: images.sketches(rows).half(), RADIUS: torch.tensor(images.copy_radius)}
    if images.data.groups:
        groups = _group_digests(images.data, rows).unique()
        if len(groups) < len(rows):
            record[GROUPS] = groups
    return record


def seen_in_training(
    reference: Mapping[str, Tensor], images: Tensor, data: Dataset, rows: np.ndarray
) -> np.ndarray:
    """Which of these decoded rows the model learnt from: as they are, nearly, or by their group."""
    seen = np.zeros(len(images), bool)
    if HASHES in reference:  # Format 2 has these alone.
        seen |= torch.isin(image_hashes(images), reference[HASHES]).numpy()
    if SKETCHES in reference:
        originals = reference[SKETCHES].float()
        seen |= find_copies(sketch(images), originals, float(reference[RADIUS])) >= 0
    if GROUPS in reference and data.groups:
        seen |= torch.isin(_group_digests(data, rows), reference[GROUPS]).numpy()
    return seen


def scored_apart(split: str) -> str:
    """The name under which the images of a split that were seen in training are scored."""
    if split == "train":
        return split
    return SEEN if split == "all" else f"{split}, {SEEN}"
