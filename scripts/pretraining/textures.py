"""Surfaces: noise of random spectra, with scratches, spots and cracks."""

import math

import torch
from torch import Tensor

from .canvas import (
    FAMILY,
    SIDE,
    Chance,
    distance_to,
    near_misses,
    ramp,
    rotation,
    standardize,
    twice,
)
from .fonts import GlyphBank

MARKS, MARK_POINTS = 6, 28


def _frequencies(side: int) -> Tensor:
    return torch.stack(
        torch.meshgrid(torch.fft.rfftfreq(side), torch.fft.fftfreq(side), indexing="xy"), -1
    )


def _noise(chance: Chance, amplitudes: Tensor) -> Tensor:
    return torch.fft.irfft2(
        amplitudes * torch.view_as_complex(chance.normal(1, *amplitudes.shape, 2))
    )


def clouds(chance: Chance, count: int, side: int = SIDE) -> Tensor:
    """Standardised noise whose spectrum falls as that of natural images does."""
    stretched = _frequencies(side) * chance.log_uniform(0.5, 2, count, 1, 1, 2)
    radius = stretched.square().sum(3).sqrt() + 1 / side
    return standardize(
        _noise(chance, (radius.log() * -chance.uniform(0.5, 2.5, count, 1, 1)).exp())
    )


def _angles(chance: Chance, count: int) -> Tensor:
    """Made things tend to lie along the axes."""
    upright = chance.coin(0.5, count) * math.pi / 2
    return torch.where(chance.coin(0.6, count), upright, chance.uniform(0, math.pi, count))


def _random_grains(chance: Chance, count: int) -> Tensor:
    columns = [
        _angles(chance, count),
        chance.coin(0.6, count) * chance.uniform(0, 2.5, count),  # Elongation, as a logarithm.
        chance.uniform(0, 2.2, count),  # The spectrum's slope.
        chance.log_uniform(0.06, 0.45, count),  # The frequency of its peak.
        chance.coin(0.4, count) * chance.log_uniform(2, 40, count),  # The peak's sharpness.
        chance.pick([5, 2, 3, 1], count),  # Plain, blotches, specks or veins.
        chance.uniform(0, 1, count),  # How sparse those are.
        chance.sign(count) * chance.log_uniform(0.2, 1, count),
    ]
    return torch.stack(columns, 1)


def _grain(chance: Chance, grains: Tensor) -> Tensor:
    count = len(grains)
    angle, elongation, slope, peak, sharpness, form, sparsity, weight = grains.T[..., None, None]
    turned = _frequencies(32) @ rotation(angle[:, 0] + chance.normal(0.06, count, 1))
    radius = ((turned[..., 0] * elongation.exp()) ** 2 + turned[..., 1] ** 2 + 4e-4).log() / 2
    radius = radius + chance.normal(0.1, count, 1, 1)
    field = _noise(
        chance, (-slope * radius - sharpness * (radius - peak.log()) ** 2).clamp(min=-30).exp()
    )
    field = standardize(field[:, :SIDE, :SIDE])
    forms = [
        field,
        (4 * (field - 1.3 * sparsity)).sigmoid(),
        (field - 0.5 - 1.3 * sparsity).relu(),
        field.abs().sqrt(),
    ]
    return weight * standardize(torch.stack(forms, 1)[torch.arange(count), form.flatten().long()])


def _random_flaws(chance: Chance, count: int) -> Tensor:
    spot = chance.coin(0.4, count)
    columns = [
        _angles(chance, count),
        chance.coin(0.4, count) * 1.0,  # How far the marks' directions scatter.
        torch.where(
            spot, chance.uniform(0, 0.3, count), chance.log_uniform(0.4, 2.2, count)
        ),  # Length.
        chance.coin(0.35, count) * chance.uniform(0.2, 0.7, count),  # A crack wanders.
        torch.where(
            spot, chance.log_uniform(0.6, 4, count), chance.log_uniform(0.35, 1.3, count)
        ),  # Radius.
        chance.log_uniform(1, MARKS, count),
        chance.uniform(0, 1, count),
        chance.coin(0.6, count) * chance.sign(count) * chance.log_uniform(1.5, 8, count),
    ]
    return torch.stack(columns, 1)


def _flaws(chance: Chance, flaws: Tensor) -> Tensor:
    count = len(flaws)
    angle, scatter, length, wander, radius, number, softness, depth = flaws.T[..., None, None]
    heading = angle + (scatter + 0.05) * chance.normal(1, count, MARKS, 1)
    heading = heading + wander * chance.normal(1, count, MARKS, MARK_POINTS).cumsum(2)
    step = length * chance.uniform(0.6, 1.2, count, MARKS, 1) / MARK_POINTS
    marks = (torch.stack([heading.cos(), heading.sin()], 3) * step[..., None]).cumsum(2)
    marks = marks - marks.mean(2, keepdim=True) + chance.uniform(-0.85, 0.85, count, MARKS, 1, 2)
    absent = (
        torch.arange(MARKS)[:, None] >= (number * chance.uniform(0.7, 1.4, count, 1, 1)).round()
    )
    distance = distance_to(torch.where(absent[..., None], marks[:, :1], marks).flatten(1, 2))
    rough = clouds(chance, count)
    edge = radius * chance.log_uniform(0.8, 1.25, count, 1, 1) * (1 + 0.25 * rough) - distance
    return depth * (edge / (1 + softness * radius) + 0.5).clamp(0, 1)


def textures(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Two views are two places on one surface. A near miss has another grain or other flaws."""

    def surfaces() -> Tensor:
        return torch.stack(
            [
                _random_grains(chance, count),
                _random_grains(chance, count),
                _random_flaws(chance, count),
            ],
            1,
        )

    views = 2 * count
    changed = torch.eye(3, dtype=torch.bool)[chance.pick([1, 1, 1], count)] | chance.coin(
        0.25, count, 3
    )
    first, second, flaws = twice(near_misses(surfaces(), surfaces(), changed)).unbind(1)
    relief = _grain(chance, first) + _grain(chance, second) + _flaws(chance, flaws)
    contrast = twice(
        chance.log_uniform(0.02, 0.18, count // FAMILY, 1, 1).repeat_interleave(FAMILY, 0)
    )
    contrast = contrast * chance.log_uniform(0.65, 1.5, views, 1, 1)
    light = chance.uniform(0, 0.12, views, 1, 1) * ramp(chance, views)
    return chance.uniform(0.2, 0.8, views, 1, 1) + light + contrast * relief
