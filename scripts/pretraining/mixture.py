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
    "strokes": strokes,
    "handwritten": handwritten,
    "printed": printed,
    "textures": textures,
    "objects": objects,
    "pictures": pictures,
    "scenes": scenes,
}


def _blurred(images: Tensor) -> Tensor:
    taps = torch.tensor([0.25, 0.5, 0.25])
    padded = F.pad(images, (1, 1, 1, 1), "replicate")
    return F.conv2d(padded, taps.outer(taps)[None, None])


def _through_sensor(chance: Chance, images: Tensor) -> Tensor:
    """Gives some of N×H×W images each fault of a camera, and returns N×1×H×W bytes."""
    count = len(images)

    def sometimes(probability: float, low: float, high: float) -> Tensor:
        """For each image a strength in this range, or else 0."""
        return chance.coin(probability, count, 1, 1, 1) * chance.uniform(low, high, count, 1, 1, 1)

    images = images[:, None].clamp(0, 1)
    blur = sometimes(0.5, -0.5, 1)  # Under zero, it sharpens.
    images = images.lerp(_blurred(images), blur)
    uneven_light = sometimes(0.25, 0, 0.2) * ramp(chance, count)[:, None]
    images = images * (1 + uneven_light)
    haze = sometimes(0.15, 0, 0.6)
    images = images.lerp(images.mean((2, 3), keepdim=True), haze)
    gamma = sometimes(0.4, -0.4, 0.4).exp()
    images = images.clamp(0, 1) ** gamma
    noise_std = sometimes(0.3, 0, 0.2) * images.std((2, 3), keepdim=True)
    images = images + noise_std * chance.normal(1, *images.shape)
    return (255 * images.clamp(0, 1)).round().byte()


def generate(mixture: Mapping[str, int], bank: GlyphBank, seed: int, step: int) -> Tensor:
    """2N×1×24×24 bytes, in which rows i and N + i show one thing.

    `mixture` counts the things of each kind. A batch depends on the arguments alone, so a run can
    resume at any step.
    """
    for kind, count in mixture.items():
        if kind not in KINDS or count <= 0 or count % FAMILY:
            raise HybridsError(
                f"The mixture has {count} {kind}; "
                f"it takes multiples of {FAMILY} of {', '.join(KINDS)}."
            )
    batch_seed = np.random.SeedSequence([seed, step]).generate_state(1)[0]
    chance = Chance(int(batch_seed))
    views_by_kind = []
    for kind, count in mixture.items():
        views = KINDS[kind](chance, count, bank)
        views_by_kind.append(views.unflatten(0, (2, count)))
    return _through_sensor(chance, torch.cat(views_by_kind, 1).flatten(0, 1))
