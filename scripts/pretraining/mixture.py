"""Batches of generated images: every kind of thing, as a sensor would record it."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timm_hybrids.errors import HybridsError

from .canvas import FAMILY, Chance, ramp
from .fonts import GlyphBank
from .shapes import objects, pictures, scenes
from .textures import textures
from .writing import handwritten, printed, strokes

KINDS = {
    kind.__name__: kind
    for kind in (strokes, handwritten, printed, textures, objects, pictures, scenes)
}


def _sense(chance: Chance, images: Tensor) -> Tensor:
    """Blur or sharpening, uneven light, low contrast, a tone curve and noise, each on some images; then bytes."""
    count = len(images)

    def sometimes(probability: float, low: float, high: float) -> Tensor:
        return chance.coin(probability, count, 1, 1, 1) * chance.uniform(low, high, count, 1, 1, 1)

    images = images[:, None].clamp(0, 1)
    taps = torch.tensor([0.25, 0.5, 0.25])
    blurred = F.conv2d(F.pad(images, (1, 1, 1, 1), "replicate"), taps.outer(taps)[None, None])
    images = images.lerp(blurred, sometimes(0.5, -0.5, 1))
    images = images * (1 + sometimes(0.25, 0, 0.2) * ramp(chance, count)[:, None])
    images = images.lerp(images.mean((2, 3), keepdim=True), sometimes(0.15, 0, 0.6))
    images = images.clamp(0, 1) ** sometimes(0.4, -0.4, 0.4).exp()
    images = images + sometimes(0.3, 0, 0.2) * images.std((2, 3), keepdim=True) * chance.normal(
        1, *images.shape
    )
    return (255 * images.clamp(0, 1)).round().byte()


def generate(mixture: Mapping[str, int], bank: GlyphBank, seed: int, step: int) -> Tensor:
    """2N×1×24×24 bytes, in which rows i and N + i show one thing. `mixture` counts the things of each kind.

    A batch depends on its arguments alone, so a run can resume at any step.
    """
    for kind, count in mixture.items():
        if kind not in KINDS or count <= 0 or count % FAMILY:
            raise HybridsError(
                f"The mixture has {count} {kind}; it takes multiples of {FAMILY} of {', '.join(KINDS)}."
            )
    chance = Chance(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
    views = [
        KINDS[kind](chance, count, bank).unflatten(0, (2, count)) for kind, count in mixture.items()
    ]
    return _sense(chance, torch.cat(views, 1).flatten(0, 1))
