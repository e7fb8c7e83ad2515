"""The centre lines of glyphs, by Zhang and Suen's thinning."""

import numpy as np
from scipy import ndimage

_INK_ABOVE = 96
_ROUNDS = 5
# Steps down and right to a pixel's neighbours, clockwise from the top.
_CLOCKWISE = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))


def _neighbours(ink: np.ndarray) -> list[np.ndarray]:
    return [np.roll(ink, (-down, -right), (1, 2)) for down, right in _CLOCKWISE]


def _branches(neighbours: list[np.ndarray]) -> np.ndarray:
    """How many separate runs of ink lie round each pixel."""
    run_starts = [~neighbours[index - 1] & neighbours[index] for index in range(8)]
    return np.add.reduce(run_starts, dtype=np.uint8)


def _peel(ink: np.ndarray, from_top_left: bool) -> np.ndarray:
    """Takes the outermost pixels off two sides, but none that ends or connects a line."""
    neighbours = _neighbours(ink)
    north, east, south, west = neighbours[::2]
    if from_top_left:
        sheltered = west & north & (south | east)
    else:
        sheltered = east & south & (north | west)
    inked = np.add.reduce(neighbours, dtype=np.uint8)
    on_edge = (inked >= 3) & (inked <= 6) & (_branches(neighbours) == 1)
    return ink & ~(on_edge & ~sheltered)


def centre_lines(bitmaps: np.ndarray, points: int) -> np.ndarray:
    """N×points×3 bytes: x, y and the number of the piece between junctions."""
    ink = bitmaps > _INK_ABOVE
    for _ in range(_ROUNDS):
        ink = _peel(ink, from_top_left=False)
        ink = _peel(ink, from_top_left=True)
    junctions = ink & (_branches(_neighbours(ink)) > 2)
    junctions = ndimage.maximum_filter(junctions, (1, 3, 3))

    lines = np.zeros((len(ink), points, 3), np.uint8)
    for index, thin in enumerate(ink):
        pieces, _ = ndimage.label(thin & ~junctions[index], np.ones((3, 3)))
        pieces = ndimage.maximum_filter(pieces, 3)  # A junction goes with a piece beside it.
        y, x = np.nonzero(thin if thin.any() else bitmaps[index])
        chosen = np.linspace(0, len(x) - 1, points).round().astype(int)
        lines[index] = np.stack([x, y, pieces[y, x]], 1)[chosen]
    return lines
