"""Boxes round the faults in a detector's map."""

from dataclasses import dataclass

import numpy as np

# A region reaches from where the map passes the threshold down to this share of it. Otherwise a
# fault that is only just caught would get a box of a few pixels.
EDGE_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class Region:
    """A place at which a detector sees a fault.

    Args:
        box: Left, top, right and bottom, in the image's own pixels, as Pillow's `crop` takes them.
        novelty: The highest value of the map there.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> zeros = load_digits(n_class=1).images / 16
        >>> detector = fit(zeros[:40], method="one-class").model
        >>> zeros[40, 2:6, 3:5] = 1
        >>> left, top, right, bottom = predict(detector, zeros[40:41]).regions[0][0].box
        >>> left <= 4 < right and top <= 4 < bottom
        True
    """

    box: tuple[int, int, int, int]
    novelty: float


def regions_of(values: np.ndarray, threshold: float) -> list[Region]:
    """Those of an H×W map, the oddest first."""
    from scipy import ndimage

    numbers, _ = ndimage.label(values > min(threshold, EDGE_SHARE * threshold), np.ones((3, 3)))
    regions = []
    for number, (rows, columns) in enumerate(ndimage.find_objects(numbers), 1):
        highest = values[rows, columns][numbers[rows, columns] == number].max()
        if highest > threshold:
            box = (columns.start, rows.start, columns.stop, rows.stop)
            regions.append(Region(box=box, novelty=float(highest)))
    return sorted(regions, key=lambda region: -region.novelty)
