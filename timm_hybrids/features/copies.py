"""Exact and near copies: frames of one scene, files saved again, small changes of brightness.

An image's sketch is a random projection of its thumbnail, less brightness and contrast. Copies
have close sketches.
"""

import math
from collections.abc import Iterable
from functools import cache
from hashlib import blake2b

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import Dataset
from ..data.preprocess import to_floats

THUMBNAIL_SIDE = 16
SKETCH_WIDTH = 64
STEP = 256
# Sketches have about length 1, so 0.2 is a correlation of 0.98.
WIDEST_RADIUS = 0.2
SURE_RADIUS = 0.06
ROUNDING = 3e-3
# Images of fewer pixels are alike by chance, and would all be taken for copies.
FEWEST_PIXELS = 25
# An image that turns up in more of the user's groups than this, as a blank one may, is
# commonplace and no leak.
MOST_GROUPS_LINKED = 3

# Pairs of positions that belong together.
Links = tuple[np.ndarray, np.ndarray]


@cache
def _projection(width: int) -> Tensor:
    directions, _ = np.linalg.qr(np.random.RandomState(0).standard_normal((width, SKETCH_WIDTH)))
    return torch.from_numpy(directions * (width / SKETCH_WIDTH) ** 0.5).float()


def _sketch(images: Tensor) -> Tensor:
    small = F.adaptive_avg_pool2d(to_floats(images), THUMBNAIL_SIDE)
    grey = small.mean(1, keepdim=True)
    brightness = grey.mean((1, 2, 3), keepdim=True)
    pattern = F.normalize((grey - brightness).flatten(1), dim=1, eps=1e-2)
    parts = [pattern, 0.3 * brightness.flatten(1)]
    if images.shape[1] > 1:
        colours = F.avg_pool2d(small - grey, 4).flatten(1)
        parts.append(colours / (4 * brightness.flatten(1) + 0.4))
    joined = torch.cat(parts, dim=1)
    return joined @ _projection(joined.shape[1])


def sketch(images: Tensor) -> Tensor:
    return torch.cat([_sketch(batch) for batch in images.split(STEP)])


def _components(count: int, *links: Links) -> np.ndarray:
    """A number for each of `count` things, shared by linked ones, in order of appearance."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    starts = np.concatenate([link[0] for link in links])
    ends = np.concatenate([link[1] for link in links])
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), (count, count))
    return connected_components(graph, directed=False)[1]


def _are_one_cloud(distances: np.ndarray, classes: np.ndarray, radius: float) -> bool:
    """Whether most images hang together with much of their class, by steps of this length."""
    starts, ends = np.nonzero(distances <= radius)
    clouds = _components(len(classes), (starts, ends))
    cloud_sizes = np.bincount(clouds)[clouds]
    class_sizes = np.bincount(classes)[classes]
    return bool(np.mean((3 * cloud_sizes >= class_sizes) & (cloud_sizes > 3)) >= 1 / 3)


def _below_chance(distances: np.ndarray, classes: np.ndarray, radius: float) -> float:
    """A radius within which fresh images of an aligned part seldom fall.

    Such images fill one cloud evenly, so the number of close pairs grows with their distance.
    Copies come in clusters with a gap round them, or lie along a line, as a video's frames do.
    `distances` are infinite between classes, and from an image to itself.
    """
    if not _are_one_cloud(distances, classes, 2.5 * radius):
        return radius
    nearest = distances.min(1)
    while radius > ROUNDING and np.mean(nearest <= radius) > 0.05:
        if (distances <= 2 * radius).sum() < 2.5 * (distances <= radius).sum():
            break
        radius /= math.sqrt(2)
    return radius


def _upper_quartile(distances: np.ndarray) -> float:
    return float(np.quantile(distances, 0.75)) if len(distances) else 0.0


def copy_radius(sketches: Tensor, classes: np.ndarray | None = None) -> float:
    """The distance up to which two of these sketches, or others like them, are copies."""
    sample = np.random.RandomState(0).permutation(len(sketches))[:500]
    distances = torch.cdist(sketches[sample], sketches[sample]).numpy()
    classes = np.zeros(len(sample)) if classes is None else classes[sample]
    classes = np.unique(classes, return_inverse=True)[1]
    pairs = ~np.eye(len(sample), dtype=bool)
    same_class = pairs & (classes[:, None] == classes)
    # Well under the distances within a class, since the parts of one product are all alike.
    within_class = 0.2 * _upper_quartile(distances[same_class])
    sure = min(SURE_RADIUS, 0.15 * _upper_quartile(distances[pairs]))
    radius = min(WIDEST_RADIUS, max(within_class, sure))
    radius = _below_chance(np.where(same_class, distances, np.inf), classes, radius)
    crowding = min(1, 200 / len(sketches)) ** (1 / 8)
    return max(ROUNDING, radius * crowding)


def copy_radius_of(data: Dataset, rows: np.ndarray, sketches: Tensor) -> float:
    """`copy_radius` for these rows, by what their labels tell."""
    labels = np.array([data.labels[row] or "" for row in rows])
    if data.task != "numbers":
        return copy_radius(sketches, labels)
    # Two readings of one dial look alike, but with other values they are no copies.
    sample = np.random.RandomState(0).permutation(len(rows))[:2000]
    distances = torch.cdist(sketches[sample], sketches[sample]).numpy()
    nearest_other = np.where(labels[sample, None] == labels[sample], 9, distances).min(1)
    return max(ROUNDING, min(copy_radius(sketches), float(np.quantile(nearest_other, 0.1)) / 2))


def find_copies(sketches: Tensor, originals: Tensor | None, radius: float) -> np.ndarray:
    """For each sketch, the position of an original that it copies, or -1.

    Without `originals`, the position of an earlier sketch.
    """
    others = sketches if originals is None else originals
    lengths = others.square().sum(1)
    copied = np.full(len(sketches), -1)
    for start in range(0, len(sketches), STEP):
        batch = sketches[start : start + STEP]
        end = start + len(batch) if originals is None else len(others)
        squares = torch.addmm(lengths[:end], batch, others[:end].T, alpha=-2)
        if originals is None:  # Puts each sketch far from itself and from later ones.
            squares[:, start:] += 9 * torch.ones(len(batch), len(batch)).triu()
        close = np.flatnonzero(squares.amin(1) + batch.square().sum(1) <= radius**2)
        copied[start + close] = squares[close].argmin(1)
    return copied


def copy_numbers(sketches: Tensor, radius: float) -> np.ndarray:
    """A number for each image, shared by its copies."""
    earlier = find_copies(sketches, None, radius)
    copies = np.flatnonzero(earlier >= 0)
    return _components(len(earlier), (copies, earlier[copies]))


def can_be_copies(data: Dataset, rows: np.ndarray) -> bool:
    """Whether any of these images has enough pixels for a likeness to mean something."""
    sizes = (data.image(row, "white").size for row in rows.tolist())
    return any(math.prod(size) >= FEWEST_PIXELS for size in sizes)


def _to_first(keys: np.ndarray, positions: np.ndarray) -> Links:
    """Links each of these positions to the first that has its key."""
    _, first, which = np.unique(keys[positions], return_index=True, return_inverse=True)
    return positions, positions[first[which]]


def with_groups(copies: np.ndarray, data: Dataset, rows: np.ndarray) -> np.ndarray:
    """The independent groups of these rows: a number shared by copies, and by a user's group."""
    if data.groups is None:
        return copies
    groups = np.unique([data.groups[row] for row in rows], return_inverse=True)[1]
    positions = np.arange(len(rows))
    groups_spanned = np.bincount(np.unique(np.stack([copies, groups]), axis=1)[0])
    # A group of one image says nothing about where it came from.
    alone = np.bincount(groups)[groups] == 1
    linked = (groups_spanned[copies] <= MOST_GROUPS_LINKED) | alone
    return _components(
        len(rows), _to_first(groups, positions), _to_first(copies, positions[linked])
    )


def digests(contents: Iterable[bytes]) -> Tensor:
    """Eight bytes for each, by which it is known again."""
    joined = b"".join(blake2b(content, digest_size=8).digest() for content in contents)
    return torch.from_numpy(np.frombuffer(joined, "<i8").astype(np.int64))
