"""The per-image numbers that a drift reference stores. No image can be rebuilt from them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from ..data.preprocess import decode, unit
from ..data.splits import one_per_group
from ..inference.run import logits

MOST_IMAGES, MOST_OUTPUTS = 1000, 32


def _pixel_statistics(images: Tensor) -> dict[str, Tensor]:
    grey = unit(images).mean(1).double()
    margin = max(1, min(grey.shape[1:]) // 8)
    across = (grey.diff(dim=2)[:, 1:] + grey.diff(dim=2)[:, :-1]) / 2
    down = (grey.diff(dim=1)[:, :, 1:] + grey.diff(dim=1)[:, :, :-1]) / 2
    energy = (across**2 + down**2).mean((1, 2)) + 1e-9
    # Second differences in both directions cancel edges and shading, and leave the noise.
    residue = grey.diff(n=2, dim=1).diff(n=2, dim=2).abs().flatten(1)
    return {
        "brightness": grey.mean((1, 2)),
        "contrast": grey.std((1, 2)),
        "centre": grey[:, margin:-margin, margin:-margin].mean((1, 2)) - grey.mean((1, 2)),
        "detail": energy / (grey.var((1, 2)) + 1e-6),
        "noise": residue.quantile(0.25, dim=1),
        "upright": (across**2 - down**2).mean((1, 2)) / energy,
        "slant": (2 * across * down).mean((1, 2)).abs() / energy,
    }


def pixel_statistics(images: Tensor) -> dict[str, Tensor]:
    batches = [_pixel_statistics(batch) for batch in images.split(64)]
    # Rounded, so that equal values tie on every machine.
    return {name: torch.cat([batch[name] for batch in batches]).round(decimals=6).float() for name in batches[0]}


def output_statistics(model: nn.Module, images: Tensor, preprocessing: Preprocessing) -> dict[str, Tensor]:
    """Centred logits; for many classes, a fixed random projection of them."""
    scores = logits(model, images, preprocessing).flatten(1)
    scores = scores - scores.mean(1, keepdim=True)
    if scores.shape[1] > MOST_OUTPUTS:
        projection = np.random.RandomState(0).standard_normal((MOST_OUTPUTS, scores.shape[1]))
        scores = F.linear(scores, torch.from_numpy(projection).float())
    return {f"output {index}": column for index, column in enumerate(scores.T)}


def make_reference(
    model: nn.Module | None, data: Dataset, rows: np.ndarray, preprocessing: Preprocessing
) -> dict[str, Tensor]:
    """Statistics of held-out rows. Without a model, of their pixels alone."""
    images = decode(data, one_per_group(data, rows, MOST_IMAGES), preprocessing)
    return pixel_statistics(images) | (output_statistics(model, images, preprocessing) if model else {})
