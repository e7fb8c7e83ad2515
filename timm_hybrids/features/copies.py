"""Exact and near copies: frames of one scene, files that were saved again, small changes of brightness.

An image's sketch is a random projection of its thumbnail, less brightness and contrast. Copies have close sketches.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import Dataset
from ..data.preprocess import decode, to_floats
from ..data.spec import measure_spec
from ..data.splits import for_training
from .views import raw_input

SIDE, WIDTH, STEP = 16, 64, 256
# Sketches have about length 1, so 0.2 is a correlation of 0.98.
WIDEST_RADIUS, SURE_RADIUS, ROUNDING = 0.2, 0.06, 3e-3
# An image that turns up in more of the user's groups than this, as a blank one may, is commonplace and no leak.
MOST_GROUPS_LINKED = 3


@cache
def _projection(width: int) -> Tensor:
    directions, _ = np.linalg.qr(np.random.RandomState(0).standard_normal((width, WIDTH)))
    return torch.from_numpy(directions * (width / WIDTH) ** 0.5).float()


def _sketch(images: Tensor) -> Tensor:
    small = F.adaptive_avg_pool2d(to_floats(images), SIDE)
    grey = small.mean(1, keepdim=True)
    brightness = grey.mean((1, 2, 3), keepdim=True)
    parts = [
        F.normalize((grey - brightness).flatten(1), dim=1, eps=1e-2),
        0.3 * brightness.flatten(1),
    ]
    if images.shape[1] > 1:
        parts.append(F.avg_pool2d(small - grey, 4).flatten(1) / (4 * brightness.flatten(1) + 0.4))
    joined = torch.cat(parts, dim=1)
    return joined @ _projection(joined.shape[1])


def sketch(images: Tensor) -> Tensor:
    return torch.cat([_sketch(batch) for batch in images.split(STEP)])


def copy_radius(sketches: Tensor, classes: np.ndarray | None = None) -> float:
    """Well under the distances within a class, since aligned parts are all alike; less among many, which crowd."""
    rows = np.random.RandomState(0).permutation(len(sketches))[:500]
    distances, pairs = (
        torch.cdist(sketches[rows], sketches[rows]).numpy(),
        ~np.eye(len(rows), dtype=bool),
    )
    within = pairs if classes is None else pairs & (classes[rows, None] == classes[rows])
    alike, overall = (
        float(np.quantile(distances[own], 0.75)) if own.any() else 0.0 for own in (within, pairs)
    )
    radius = min(WIDEST_RADIUS, max(0.2 * alike, min(SURE_RADIUS, 0.15 * overall)))
    return max(ROUNDING, radius * min(1, 200 / len(sketches)) ** (1 / 8))


def find_copies(sketches: Tensor, known: Tensor | None, radius: float) -> np.ndarray:
    """For each sketch, the position of a known one that it copies, or -1. Without `known`, of an earlier one."""
    others = sketches if known is None else known
    lengths, found = others.square().sum(1), np.full(len(sketches), -1)
    for start in range(0, len(sketches), STEP):
        batch = sketches[start : start + STEP]
        end = start + len(batch) if known is None else len(others)
        squares = torch.addmm(lengths[:end], batch, others[:end].T, alpha=-2)
        if known is None:
            squares[:, start:] += 9 * torch.ones(len(batch), len(batch)).triu()
        close = np.flatnonzero(squares.amin(1) + batch.square().sum(1) <= radius**2)
        found[start + close] = squares[close].argmin(1)
    return found


def _components(count: int, *links: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """A number for each of `count` things, shared by those that are linked, and counted in order of appearance."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = tuple(np.concatenate(side) for side in zip(*links, strict=True))
    return connected_components(
        coo_array((np.ones(len(ends[0]), bool), ends), (count, count)), directed=False
    )[1]


def _to_first(keys: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Links each of these rows to the first that has its key."""
    _, first, which = np.unique(keys[rows], return_index=True, return_inverse=True)
    return rows, rows[first[which]]


def copy_numbers(sketches: Tensor, radius: float) -> np.ndarray:
    """A number for each image, shared by its copies."""
    earlier = find_copies(sketches, None, radius)
    return _components(len(earlier), (np.flatnonzero(earlier >= 0), earlier[earlier >= 0]))


def with_groups(copies: np.ndarray, data: Dataset, rows: np.ndarray) -> np.ndarray:
    """The independent units of these rows: a number that is shared by copies, and by the images of a group."""
    if data.groups is None:
        return copies
    groups, positions = (
        np.unique([data.groups[row] for row in rows], return_inverse=True)[1],
        np.arange(len(rows)),
    )
    spans = np.bincount(np.unique(np.stack([copies, groups]), axis=1)[0])
    # A group of one image says nothing about where it came from.
    linked = (spans[copies] <= MOST_GROUPS_LINKED) | (np.bincount(groups)[groups] == 1)
    return _components(
        len(rows), _to_first(groups, positions), _to_first(copies, positions[linked])
    )


def grouped_by(data: Dataset, rows: np.ndarray, units: np.ndarray) -> Dataset:
    """The data with these rows' units as its groups."""
    if len(np.unique(units)) == len(units):
        return replace(data, groups=None)
    numbers = np.arange(len(data)) + len(rows)
    numbers[rows] = units
    return replace(data, groups=[f"{number:09d}" for number in numbers.tolist()])


def with_copies_grouped(data: Dataset) -> Dataset:
    """The data with groups that also keep copies together, for splits that are made before any decoding."""
    rows = np.arange(len(data))
    small = measure_spec(data, rows).onto(raw_input(3, (2 * SIDE, 2 * SIDE)))
    parts = np.array_split(rows, len(rows) // 10_000 + 1)
    sketches = torch.cat([sketch(decode(data, part, small, warn=False)) for part in parts])
    # From the training images alone, or a test label could change what is learnt.
    learnt = rows[for_training(data)].tolist() or rows.tolist()
    copies = copy_numbers(
        sketches, copy_radius(sketches[learnt], np.array(data.labels, str)[learnt])
    )
    return (
        data
        if copies.max() + 1 == len(rows)
        else grouped_by(data, rows, with_groups(copies, data, rows))
    )


def digests(contents: Iterable[Any]) -> Tensor:
    """Eight bytes for each, by which it is known again."""
    joined = b"".join(blake2b(content, digest_size=8).digest() for content in contents)
    return torch.from_numpy(np.frombuffer(joined, "<i8").astype(np.int64))
