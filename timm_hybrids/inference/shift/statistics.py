"""The few numbers of an image that the test of a batch compares. No image can be rebuilt from them."""

from functools import cache
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from ...data.preprocess import unit

FEWEST_IMAGES, MOST_IMAGES, MOST_OUTPUTS = 16, 1000, 32
LEARNT = "learnt hashes"


def _mean_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nij->n", first, second) / first[0].size


def _pixel_statistics(images: Tensor) -> dict[str, np.ndarray]:
    # In NumPy, whose sort and small sums are several times quicker: this runs beside every prediction.
    grey = (unit(images[:, 0]) if images.shape[1] == 1 else unit(images).mean(1)).double().numpy()
    margin, brightness = max(1, min(grey.shape[1:]) // 8), grey.mean((1, 2))
    centred = grey - brightness[:, None, None]
    variance = _mean_product(centred, centred) * grey[0].size / (grey[0].size - 1)
    right, below = np.diff(grey, axis=2), np.diff(grey, axis=1)
    across, down = right[:, 1:] + right[:, :-1], below[:, :, 1:] + below[:, :, :-1]
    horizontal, vertical = _mean_product(across, across) / 4, _mean_product(down, down) / 4
    energy = horizontal + vertical + 1e-9
    # Second differences in both directions cancel edges and shading, and leave the noise.
    residue = np.sort(np.abs(np.diff(np.diff(below, axis=1), n=2, axis=2)).reshape(len(grey), -1))
    quartile, fraction = divmod(residue.shape[1] - 1, 4)
    return {
        "brightness": brightness,
        "contrast": np.sqrt(variance),
        "centre": centred[:, margin:-margin, margin:-margin].mean((1, 2)),
        "detail": energy / (variance + 1e-6),
        "noise": residue[:, quartile] + np.ptp(residue[:, quartile : quartile + 2], axis=1) * fraction / 4,
        "upright": (horizontal - vertical) / energy,
        "slant": np.abs(_mean_product(across, down)) / 2 / energy,
    }


def pixel_statistics(images: Tensor) -> dict[str, Tensor]:
    batches = [_pixel_statistics(batch) for batch in images.split(64)]
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    # Rounded, so that equal values tie on every machine.
    return {name: torch.from_numpy(values.round(6)).float() for name, values in joined.items()}


@cache
def _projection(outputs: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).standard_normal((MOST_OUTPUTS, outputs))).float()


def output_statistics(logits: Tensor) -> dict[str, Tensor]:
    """Centred logits; for many classes, a fixed random projection of them."""
    scores = logits.flatten(1)
    scores = scores - scores.mean(1, keepdim=True)
    if scores.shape[1] > MOST_OUTPUTS:
        scores = scores @ _projection(scores.shape[1]).T
    return {f"output {index}": column for index, column in enumerate(scores.T)}


def image_hashes(images: Tensor) -> Tensor:
    """Eight bytes an image, by which an exact copy is known again."""
    digests = b"".join(blake2b(image, digest_size=8).digest() for image in images.contiguous().numpy())
    return torch.from_numpy(np.frombuffer(digests, "<i8").astype(np.int64))
