"""Tables that hold the images: a column for each pixel, or one column of spaced values."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from ...errors import HybridsError, option
from ..arrays import Part, square_images
from ..dataset import require_memory
from .columns import Columns, Table
from .idx import upright
from .rows import FEWEST_PIXELS, NUMBER, Row, open_rows

_PUNCTUATION = str.maketrans("[],", "   ")


def _is_square(count: int) -> bool:
    return count >= FEWEST_PIXELS and math.isqrt(count) ** 2 == count


def _spaced_column(cells: list[str]) -> list[int]:
    for position, cell in enumerate(cells):
        values = cell.translate(_PUNCTUATION).split()
        if len(values) >= FEWEST_PIXELS and all(map(NUMBER.fullmatch, values[:FEWEST_PIXELS])):
            return [position]
    return []


def _numbered_columns(headings: list[str]) -> list[int]:
    """The many columns whose headings differ only in a number, in the order of that number."""
    stems = [re.sub(r"[0-9]{1,9}", "#", heading) for heading in headings]
    stem, count = Counter(stem for stem in stems if "#" in stem).most_common(1)[0] if "#" in "".join(stems) else ("", 0)
    positions = [position for position, own in enumerate(stems) if own == stem and count >= FEWEST_PIXELS]
    if stem.count("#") == 1:
        positions.sort(key=lambda position: (len(headings[position]), headings[position]))
    return positions


def holds_pixels(path: Path) -> bool:
    with open_rows(path) as file:
        headings, (_, cells) = file.headings, next(file.rows, (0, []))
    if headings is None and sum(bool(NUMBER.fullmatch(cell)) for cell in cells[:100]) >= FEWEST_PIXELS:
        return True
    return bool(_spaced_column(cells) or _numbered_columns(headings or []))


def _likeness(sample: Sequence[list[str]], position: int, neighbour: int) -> float | None:
    """How much a column looks like pixels, which follow their neighbours; None for one that can only be labels."""
    try:
        own, beside = (np.array([float(cells[at]) for cells in sample]) for at in (position, neighbour))
    except (ValueError, IndexError):
        return 0 if NUMBER.fullmatch("".join(sample[0][position : position + 1]) or "0") else None
    with np.errstate(all="ignore"):
        if not own.std() or (own % 1).any():
            return 1
        return float(np.nan_to_num(((own - own.mean()) * (beside - beside.mean())).mean() / own.std() / beside.std()))


def _label_end(path: Path, sample: Sequence[list[str]], span: Sequence[int], columns: Columns) -> str:
    """Which end of unnamed columns holds the labels."""
    if columns.label in ("first", "last"):
        return columns.label
    first, last = _likeness(sample, span[0], span[1]), _likeness(sample, span[-1], span[-2])
    if first is None or last is None:
        return "first" if first is None else "last"
    if first > max(0.5, last):
        raise HybridsError(
            f"{path} does not name its columns, and the first may be pixels; say where the labels are with "
            f"{option('label_column', 'first')} or {option('label_column', 'last')}."
        )
    warnings.warn(
        f"{path} does not name its columns, so the first is read as the labels; "
        f"{option('label_column', 'first')} or {option('label_column', 'last')} says where they are.",
        stacklevel=2,
    )
    return "first"


def _layout(
    path: Path, headings: list[str] | None, sample: Sequence[list[str]], columns: Columns
) -> tuple[list[str], list[int]]:
    """The headings, made up where there are none, and the positions of the pixels."""
    used = {position for cells in sample for position, cell in enumerate(cells) if cell.strip()} or {0}
    start, width = min(used), max(used) + 1
    names = list(headings or map(str, range(1, width + 1)))
    if spaced := _spaced_column(sample[0][: len(names)]):
        return names, spaced
    pixels = _numbered_columns(headings) if headings else list(range(start, width))
    if headings is None:
        names[:start] = [""] * start
    if _is_square(len(pixels) - 1) and names[pixels[0]].isdecimal() and max(pixels) < width:
        end = _label_end(path, sample, pixels, columns)
        names[pixels.pop(0 if end == "first" else -1)] = end if columns.label == end else "label"
    if not _is_square(len(pixels)) or len({names[position] for position in pixels}) < len(pixels):
        raise HybridsError(
            f"{path} has {len(pixels)} columns of pixels, which make no square grey image; "
            "reshape them in Python and call timm_hybrids.fit(images, labels)."
        )
    return names, pixels


def _parse(texts: Sequence[str], delimiter: str | None) -> np.ndarray:
    # Before 2.3, numpy reads 0.5 as the integer 0, with only a warning.
    with warnings.catch_warnings(action="error"):
        with suppress(ValueError, Warning):
            return np.loadtxt(texts, np.uint8, comments=None, delimiter=delimiter, ndmin=2)
        return np.loadtxt([text.replace(",", ".") for text in texts], np.float32, None, delimiter, ndmin=2)


class _Joined(list[str]):
    """A row whose pixels are one cell."""


class _Pixels:
    """Parses the pixels as the rows pass, a block at a time, so that their text is never held whole."""

    def __init__(self, path: Path, positions: list[int], width: int, first: list[str]) -> None:
        self.path, self.positions, self.width, self.spaced = path, positions, width, len(positions) == 1
        self.others = sorted(set(range(width)) - set(positions))
        self.in_order = positions == list(range(positions[0], positions[0] + len(positions)))
        self.pick = itemgetter(slice(positions[0], positions[-1] + 1)) if self.in_order else itemgetter(*positions)
        self.count = len(self._text(first).split()) if self.spaced else len(positions)
        self.blocks: list[np.ndarray] = []
        self.size = 0

    def split(self, line: str, delimiter: str) -> list[str] | None:
        """A regular line with all its pixels in their first cell, which spares making a string of each."""
        if not self.in_order or line.count(delimiter) != self.width - 1 or not line.strip(f"{delimiter} \t\n"):
            return None
        *before, rest = line.split(delimiter, self.positions[0])
        text, *after = rest.rsplit(delimiter, self.width - 1 - self.positions[-1])
        return _Joined([*before, text.replace(delimiter, ";"), *after])

    def _text(self, cells: list[str]) -> str:
        text = cells[self.positions[0]] if isinstance(cells, _Joined) else ";".join(self.pick(cells))
        return (text.translate(_PUNCTUATION) if self.spaced else text).replace("\n", " ")

    def _block(self, rows: Sequence[tuple[int, str]]) -> np.ndarray:
        with suppress(ValueError, Warning):
            block = _parse([text for _, text in rows], None if self.spaced else ";")
            if block.shape == (len(rows), self.count) and np.isfinite(block).all():
                return block
        if len(rows) > 1:
            return np.concatenate([self._block([row]) for row in rows])
        raise HybridsError(f"{self.path}, line {rows[0][0]}: expected {self.count} numbers for the pixels; repair it.")

    def take(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows without their pixels."""
        pending = []
        for number, cells in rows:
            if isinstance(cells, _Joined):
                rest = cells[: self.positions[0]] + cells[self.positions[0] + 1 :]
            else:
                cells += [""] * (self.width - len(cells))
                rest = [cells[position] for position in self.others] + cells[self.width :]
            pending.append((number, self._text(cells)))
            yield number, rest
            if len(pending) * self.count > 2**19:
                self._add(pending)
                pending = []
        if pending:
            self._add(pending)

    def _add(self, rows: Sequence[tuple[int, str]]) -> None:
        block = self._block(rows)
        if block.dtype != np.uint8 and ((block >= 0) & (block <= 255) & (block == block.round())).all():
            block = block.astype(np.uint8)
        self.blocks.append(block)
        self.size += block.nbytes
        require_memory(self.size, str(self.path))


def read_pixel_table(path: Path, columns: Columns) -> list[Part]:
    with open_rows(path, columns.label) as file:
        sample = list(islice(file.rows, 1))
        if not sample:
            raise HybridsError(f"{path} has no rows of data.")
        sample += islice(file.rows, min(200, 2**20 // len(sample[0][1])))
        names, positions = _layout(path, file.headings, [cells for _, cells in sample], columns)
        pixels = _Pixels(path, positions, len(names), sample[0][1])
        file.use(pixels.split)
        table = Table(path, [names[at] for at in pixels.others], pixels.take(chain(sample, file.rows)))
    images = upright(square_images(np.concatenate(pixels.blocks), str(path)), path)
    return [Part(images, table.labels(table.label_column(columns)), table.splits(), table.groups(columns))]
