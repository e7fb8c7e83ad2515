"""Surfaces: noise of random spectra, with scratches, spots and cracks."""

import math

import torch
from torch import Tensor

from .canvas import (
    FAMILY,
    SIDE,
    Chance,
    distance_to,
    for_both_views,
    for_each_member,
    near_misses,
    ramp,
    rotation,
    standardize,
)
from .fonts import GlyphBank

MARKS = 6
MARK_POINTS = 28
# Noise from a spectrum wraps round at its edges, so a grain is cut from a larger field.
_GRAIN_SIDE = 32


def _frequencies(side: int) -> Tensor:
    """The frequency (x, y) of each entry of a real image's spectrum."""
    across = torch.fft.rfftfreq(side)
    down = torch.fft.fftfreq(side)
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)


def _noise(chance: Chance, amplitudes: Tensor) -> Tensor:
    white = torch.view_as_complex(chance.normal(1, *amplitudes.shape, 2))
    return torch.fft.irfft2(amplitudes * white)


def clouds(chance: Chance, count: int, side: int = SIDE) -> Tensor:
    """Standardised noise whose spectrum falls as that of natural images does."""
    stretched = _frequencies(side) * chance.log_uniform(0.5, 2, count, 1, 1, 2)
    frequency = stretched.square().sum(3).sqrt() + 1 / side
    slope = chance.uniform(0.5, 2.5, count, 1, 1)
    amplitudes = (frequency.log() * -slope).exp()
    return standardize(_noise(chance, amplitudes))


def _angles(chance: Chance, count: int) -> Tensor:
    """Made things tend to lie along the axes."""
    axis_angle = chance.coin(0.5, count) * math.pi / 2
    along_axis = chance.coin(0.6, count)
    return torch.where(along_axis, axis_angle, chance.uniform(0, math.pi, count))


def _random_grains(chance: Chance, count: int) -> Tensor:
    """count×8: the settings that `_draw_grains` takes."""
    angle = _angles(chance, count)
    log_elongation = chance.coin(0.6, count) * chance.uniform(0, 2.5, count)
    slope = chance.uniform(0, 2.2, count)  # Of the spectrum, as are the peak and its sharpness.
    peak = chance.log_uniform(0.06, 0.45, count)
    sharpness = chance.coin(0.4, count) * chance.log_uniform(2, 40, count)
    form = chance.pick([5, 2, 3, 1], count)  # Plain, blotches, specks or veins.
    sparsity = chance.uniform(0, 1, count)
    weight = chance.sign(count) * chance.log_uniform(0.2, 1, count)
    return torch.stack([angle, log_elongation, slope, peak, sharpness, form, sparsity, weight], 1)


def _draw_grains(chance: Chance, grains: Tensor) -> Tensor:
    count = len(grains)
    settings = grains.T[..., None, None]
    angle, log_elongation, slope, peak, sharpness, form, sparsity, weight = settings

    turned = _frequencies(_GRAIN_SIDE) @ rotation(angle[:, 0] + chance.normal(0.06, count, 1))
    along = turned[..., 0] * log_elongation.exp()
    across = turned[..., 1]
    log_frequency = (along**2 + across**2 + 4e-4).log() / 2
    log_frequency = log_frequency + chance.normal(0.1, count, 1, 1)
    log_amplitudes = -slope * log_frequency - sharpness * (log_frequency - peak.log()) ** 2
    field = _noise(chance, log_amplitudes.clamp(min=-30).exp())

    plain = standardize(field[:, :SIDE, :SIDE])
    blotches = (4 * (plain - 1.3 * sparsity)).sigmoid()
    specks = (plain - 0.5 - 1.3 * sparsity).relu()
    veins = plain.abs().sqrt()
    forms = torch.stack([plain, blotches, specks, veins], 1)
    return weight * standardize(forms[torch.arange(count), form.flatten().long()])


def _random_flaws(chance: Chance, count: int) -> Tensor:
    """count×8: the settings that `_draw_flaws` takes. A flaw is a few spots or lines."""
    spots = chance.coin(0.4, count)
    angle = _angles(chance, count)
    scatter = chance.coin(0.4, count) * 1.0  # Of the marks' directions.
    spot_length = chance.uniform(0, 0.3, count)
    line_length = chance.log_uniform(0.4, 2.2, count)
    wander = chance.coin(0.35, count) * chance.uniform(0.2, 0.7, count)  # As a crack does.
    spot_radius = chance.log_uniform(0.6, 4, count)
    line_radius = chance.log_uniform(0.35, 1.3, count)
    number = chance.log_uniform(1, MARKS, count)
    softness = chance.uniform(0, 1, count)
    depth = chance.coin(0.6, count) * chance.sign(count) * chance.log_uniform(1.5, 8, count)
    length = torch.where(spots, spot_length, line_length)
    radius = torch.where(spots, spot_radius, line_radius)
    return torch.stack([angle, scatter, length, wander, radius, number, softness, depth], 1)


def _draw_flaws(chance: Chance, flaws: Tensor) -> Tensor:
    count = len(flaws)
    settings = flaws.T[..., None, None]
    angle, scatter, length, wander, radius, number, softness, depth = settings

    # Each mark is a walk of MARK_POINTS steps.
    heading = angle + (scatter + 0.05) * chance.normal(1, count, MARKS, 1)
    heading = heading + wander * chance.normal(1, count, MARKS, MARK_POINTS).cumsum(2)
    step = length * chance.uniform(0.6, 1.2, count, MARKS, 1) / MARK_POINTS
    directions = torch.stack([heading.cos(), heading.sin()], 3)
    marks = (directions * step[..., None]).cumsum(2)
    centres = chance.uniform(-0.85, 0.85, count, MARKS, 1, 2)
    marks = marks - marks.mean(2, keepdim=True) + centres

    # Marks that are not shown lie on top of the first.
    shown = (number * chance.uniform(0.7, 1.4, count, 1, 1)).round()
    absent = torch.arange(MARKS)[:, None] >= shown
    marks = torch.where(absent[..., None], marks[:, :1], marks)

    roughness = clouds(chance, count)
    radius_in_view = radius * chance.log_uniform(0.8, 1.25, count, 1, 1)
    pixels_inside = radius_in_view * (1 + 0.25 * roughness) - distance_to(marks.flatten(1, 2))
    return depth * (pixels_inside / (1 + softness * radius) + 0.5).clamp(0, 1)


def _random_surfaces(chance: Chance, count: int) -> Tensor:
    """count×3×8: two grains and a flaw."""
    first_grain = _random_grains(chance, count)
    second_grain = _random_grains(chance, count)
    flaw = _random_flaws(chance, count)
    return torch.stack([first_grain, second_grain, flaw], 1)


def textures(chance: Chance, count: int, bank: GlyphBank) -> Tensor:
    """Two views are two places on one surface. A near miss has another grain or other flaws."""
    views = 2 * count
    surely_changed = torch.eye(3, dtype=torch.bool)[chance.pick([1, 1, 1], count)]
    changed = surely_changed | chance.coin(0.25, count, 3)
    originals = _random_surfaces(chance, count)
    spares = _random_surfaces(chance, count)
    surfaces = for_both_views(near_misses(originals, spares, changed))

    first_grain, second_grain, flaw = surfaces.unbind(1)
    relief = _draw_grains(chance, first_grain) + _draw_grains(chance, second_grain)
    relief = relief + _draw_flaws(chance, flaw)
    family_contrast = chance.log_uniform(0.02, 0.18, count // FAMILY, 1, 1)
    contrast = for_both_views(for_each_member(family_contrast))
    contrast = contrast * chance.log_uniform(0.65, 1.5, views, 1, 1)
    uneven_light = chance.uniform(0, 0.12, views, 1, 1) * ramp(chance, views)
    brightness = chance.uniform(0.2, 0.8, views, 1, 1)
    return brightness + uneven_light + contrast * relief
