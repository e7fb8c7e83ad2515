"""The few numbers of an image that the test of a batch compares. They cannot rebuild an image."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...data.preprocess import batch_size, to_floats

FEWEST_IMAGES = 16
MOST_IMAGES = 1000
MOST_OUTPUTS = 32

# For each statistic, a value for each image.
Statistics = Mapping[str, Tensor]


def _mean_product(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).mean(1)


def _down(grey: Tensor) -> Tensor:
    return grey[:, 1:] - grey[:, :-1]


def _across(grey: Tensor) -> Tensor:
    return grey[:, :, 1:] - grey[:, :, :-1]


def _lower_quartile(values: Tensor) -> Tensor:
    place, quarters = divmod(values.shape[1] - 1, 4)
    if torch.compiler.is_compiling():
        lowest = -(-values).topk(min(place + 2, values.shape[1])).values
    else:  # NumPy sorts several times sooner, and this runs beside every prediction.
        lowest = torch.from_numpy(np.sort(values.numpy())[:, : place + 2])
    return lowest[:, place] + (lowest[:, -1] - lowest[:, place]) * (quarters / 4)


def grey_statistics(grey: Tensor) -> dict[str, Tensor]:
    """Of N×H×W in 0..1, in operators that can be exported."""
    margin = max(1, min(grey.shape[1:]) // 8)
    pixels = grey.shape[1] * grey.shape[2]
    brightness = grey.flatten(1).mean(1)
    centred = grey - brightness[:, None, None]
    variance = _mean_product(centred, centred) * (pixels / (pixels - 1))
    to_the_right = _across(grey)
    to_below = _down(grey)
    # Twice the gradient, at the corners between pixels.
    across = to_the_right[:, 1:] + to_the_right[:, :-1]
    down = to_below[:, :, 1:] + to_below[:, :, :-1]
    horizontal = _mean_product(across, across) / 4
    vertical = _mean_product(down, down) / 4
    energy = horizontal + vertical + 1e-9
    # Second differences in both directions cancel edges and shading, and leave the noise.
    noise = _across(_across(_down(to_below))).abs()
    return {
        "brightness": brightness,
        "contrast": variance.sqrt(),
        "centre": centred[:, margin:-margin, margin:-margin].flatten(1).mean(1),
        "detail": energy / (variance + 1e-6),
        "noise": _lower_quartile(noise.flatten(1)),
        "upright": (horizontal - vertical) / energy,
        "slant": _mean_product(across, down).abs() / 2 / energy,
    }


def pixel_statistics(images: Tensor) -> dict[str, Tensor]:
    """Of decoded images. They are rounded, so that equal values tie on every machine."""
    parts = [
        grey_statistics(to_floats(batch).mean(1).double())
        for batch in images.split(batch_size(images.shape[1:]))
    ]
    return {
        name: torch.cat([part[name] for part in parts]).round(decimals=6).float()
        for name in parts[0]
    }


@cache
def _projection(outputs: int) -> Tensor:
    directions = np.random.RandomState(0).standard_normal((MOST_OUTPUTS, outputs))
    return torch.from_numpy(directions).float()


def output_statistics(logits: Tensor) -> dict[str, Tensor]:
    """Centred logits; for many classes, a fixed random projection of them."""
    scores = logits.flatten(1)
    scores = scores - scores.mean(1, keepdim=True)
    if scores.shape[1] > MOST_OUTPUTS:
        scores = scores @ _projection(scores.shape[1]).T
    return {f"output {index}": column for index, column in enumerate(scores.T)}


def blurred(values: Tensor) -> Tensor:
    """Sorted, and each moved part of the way to a neighbour, so that none confirms an image."""
    ordered = values.sort().values
    if len(ordered) < 2:
        return ordered
    # Seeded by the values themselves, which a reader of the file does not have.
    random = np.random.default_rng(ordered.numpy().view(np.uint32))
    steps = torch.from_numpy(random.uniform(0.1, 0.5, len(ordered))).float()
    rank = torch.arange(len(ordered))
    towards_middle = torch.where(2 * rank < len(rank), rank + 1, rank - 1)
    return ordered.lerp(ordered[towards_middle], steps).sort().values
