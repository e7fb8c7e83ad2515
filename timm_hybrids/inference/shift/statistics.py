"""The few numbers of an image that the test of a batch compares. No image can be rebuilt from them."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...data.preprocess import batch_size, to_floats

FEWEST_IMAGES, MOST_IMAGES, MOST_OUTPUTS = 16, 1000, 32


def _mean_product(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).mean(1)


def _down(grey: Tensor) -> Tensor:
    return grey[:, 1:] - grey[:, :-1]


def _across(grey: Tensor) -> Tensor:
    return grey[:, :, 1:] - grey[:, :, :-1]


def _lower_quartile(values: Tensor) -> Tensor:
    place, fraction = divmod(values.shape[1] - 1, 4)
    if torch.compiler.is_compiling():
        ordered = -(-values).topk(min(place + 2, values.shape[1])).values
    else:  # NumPy sorts several times sooner, and this runs beside every prediction.
        ordered = torch.from_numpy(np.sort(values.numpy())[:, : place + 2])
    return ordered[:, place] + (ordered[:, -1] - ordered[:, place]) * (fraction / 4)


def grey_statistics(grey: Tensor) -> dict[str, Tensor]:
    """Of N×H×W in 0..1, in operators that can be exported."""
    margin, pixels = max(1, min(grey.shape[1:]) // 8), grey.shape[1] * grey.shape[2]
    brightness = grey.flatten(1).mean(1)
    centred = grey - brightness[:, None, None]
    variance = _mean_product(centred, centred) * (pixels / (pixels - 1))
    right, below = _across(grey), _down(grey)
    across, down = right[:, 1:] + right[:, :-1], below[:, :, 1:] + below[:, :, :-1]
    horizontal, vertical = _mean_product(across, across) / 4, _mean_product(down, down) / 4
    energy = horizontal + vertical + 1e-9
    return {
        "brightness": brightness,
        "contrast": variance.sqrt(),
        "centre": centred[:, margin:-margin, margin:-margin].flatten(1).mean(1),
        "detail": energy / (variance + 1e-6),
        # Second differences in both directions cancel edges and shading, and leave the noise.
        "noise": _lower_quartile(_across(_across(_down(below))).abs().flatten(1)),
        "upright": (horizontal - vertical) / energy,
        "slant": _mean_product(across, down).abs() / 2 / energy,
    }


def pixel_statistics(images: Tensor) -> dict[str, Tensor]:
    batches = [
        grey_statistics(to_floats(batch).mean(1).double())
        for batch in images.split(batch_size(images.shape[1:]))
    ]
    # Rounded, so that equal values tie on every machine.
    return {
        name: torch.cat([batch[name] for batch in batches]).round(decimals=6).float()
        for name in batches[0]
    }


@cache
def _projection(outputs: int) -> Tensor:
    return torch.from_numpy(
        np.random.RandomState(0).standard_normal((MOST_OUTPUTS, outputs))
    ).float()


def output_statistics(logits: Tensor) -> dict[str, Tensor]:
    """Centred logits; for many classes, a fixed random projection of them."""
    scores = logits.flatten(1)
    scores = scores - scores.mean(1, keepdim=True)
    if scores.shape[1] > MOST_OUTPUTS:
        scores = scores @ _projection(scores.shape[1]).T
    return {f"output {index}": column for index, column in enumerate(scores.T)}


def blurred(values: Tensor) -> Tensor:
    """Sorted, and each moved part of the way to a neighbour, so that no stored number can confirm an image."""
    ordered = values.sort().values
    if len(ordered) < 2:
        return ordered
    # Seeded by the values themselves, which a reader of the file does not have.
    steps = np.random.default_rng(ordered.numpy().view(np.uint32)).uniform(0.1, 0.5, len(ordered))
    rank = torch.arange(len(ordered))
    neighbours = ordered[torch.where(2 * rank < len(rank), rank + 1, rank - 1)]
    return ordered.lerp(neighbours, torch.from_numpy(steps).float()).sort().values
