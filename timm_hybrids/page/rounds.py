"""Which images the page shows next: suggested ones, and some that are drawn at random."""

from collections.abc import Sequence

import numpy as np

ROUND = 12
DRAWN_IN_A_ROUND = 4


class Rounds:
    """Deals images a round at a time, so that the grid holds still while the user works.

    Args:
        shuffled: The rows that may be shown, in random order.
    """

    def __init__(self, shuffled: Sequence[int]) -> None:
        self._shuffled = shuffled
        self._mixer = np.random.RandomState(0)
        self.number = 0
        self.rows: list[int] = []
        self.skipped: set[int] = set()
        self.drawn: set[int] = set()  # Those that were shown by chance, whatever a model thinks.

    def is_open(self, row: int, labels: Sequence[str | None]) -> bool:
        return labels[row] is None and row not in self.skipped

    def _draw(self, count: int, labels: Sequence[str | None], but: Sequence[int]) -> list[int]:
        rows: list[int] = []
        for row in self._shuffled:
            if len(rows) == count:
                break
            if self.is_open(row, labels) and row not in but:
                rows.append(row)
        self.drawn.update(rows)
        return rows

    def deal_if_done(self, labels: Sequence[str | None], suggested: Sequence[int]) -> None:
        """Random images also stand in for suggestions, while there are too few."""
        if any(self.is_open(row, labels) for row in self.rows):
            return
        # These come first, or they would be drawn only from the images that the model finds easy.
        rows = self._draw(DRAWN_IN_A_ROUND, labels, but=[])
        rows += [row for row in suggested if self.is_open(row, labels) and row not in rows]
        rows = rows[:ROUND]
        rows += self._draw(ROUND - len(rows), labels, but=rows)
        if rows or self.rows:
            # Mixed, so that the drawn images are labelled with the same care as the others.
            self.rows = self._mixer.permutation(rows).tolist()
            self.number += 1

    def bring_back(self, rows: Sequence[int], labels: Sequence[str | None]) -> None:
        """Shows images again that an undo has opened, in front of the round's open ones."""
        missing = [row for row in rows if self.is_open(row, labels) and row not in self.rows]
        if missing:
            still_open = [row for row in self.rows if self.is_open(row, labels)]
            self.rows = [*missing[:ROUND], *still_open]
            self.number += 1
