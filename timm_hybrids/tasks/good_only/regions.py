"""Where in an image a detector sees faults."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Region:
    """A part of a flagged image whose novelty is over the threshold.

    Args:
        box: Its left, top, right and bottom edge, in the image's own pixels.
        novelty: The highest inside it.

    Example:
        >>> Region(box=(10, 20, 30, 40), novelty=2.5).box
        (10, 20, 30, 40)
    """

    box: tuple[int, int, int, int]
    novelty: float
