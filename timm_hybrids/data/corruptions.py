"""Seeded changes to batches of N×C×H×W bytes or floats in 0..1, to augment or corrupt them."""

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur


def jitter(images: Tensor, shift: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Move each image by up to `shift` pixels, repeating its edge. `flip` mirrors half of them."""
    count, channels, height, width = images.shape
    offsets = torch.randint(-shift, shift + 1, (2, count, 1), generator=generator)
    rows = (torch.arange(height) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width) + offsets[1]).clamp(0, width - 1)
    if flip:
        is_mirrored = torch.rand(count, 1, generator=generator) < 0.5
        columns = torch.where(is_mirrored, columns.flip(1), columns)
    sources = rows[:, :, None] * width + columns[:, None, :]
    sources = sources.view(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, sources).view(images.shape)


def blur(images: Tensor, sigma: float) -> Tensor:
    return gaussian_blur(images, [5, 5], [sigma, sigma])


def noise(images: Tensor, sigma: float, generator: torch.Generator) -> Tensor:
    """Add Gaussian noise; `sigma` is a share of the full range."""
    draws = torch.randn(images.shape, generator=generator)
    if images.is_floating_point():
        return (images + sigma * draws).clamp(0, 1)
    return (images + 255 * sigma * draws).round().clamp(0, 255).byte()


def corrupt(images: Tensor, seed: int) -> Tensor:
    """Shifts of up to 2 pixels, blur of sigma 0.7 and noise of sigma 0.1, in that order."""
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for batch in images.split(256):
        shifted = jitter(batch, shift=2, flip=False, generator=generator)
        blurred = blur(shifted, sigma=0.7)
        batches.append(noise(blurred, sigma=0.1, generator=generator))
    return torch.cat(batches)
