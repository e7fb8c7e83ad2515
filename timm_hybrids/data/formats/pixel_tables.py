"""Tables that hold the images: a column for each pixel, or one column of spaced values."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import HybridsError, option
from ..arrays import Part, square_images
from ..dataset import pixel_order, require_memory
from .columns import Columns, Table, heading_key
from .idx import upright
from .label_cells import labels_beside_pixels
from .rows import FEWEST_PIXELS, NUMBER, Row, open_rows

_PUNCTUATION = str.maketrans("[],", "   ")
_VALUES_AT_ONCE = 2**18


def _is_square(count: int) -> bool:
    return count >= FEWEST_PIXELS and math.isqrt(count) ** 2 == count


def _is_spaced_pixels(cell: str) -> bool:
    values = cell.translate(_PUNCTUATION).split()
    return len(values) >= FEWEST_PIXELS and all(map(NUMBER.fullmatch, values[:FEWEST_PIXELS]))


def _pixel_columns(headings: list[str] | None, cells: list[str]) -> list[int]:
    """One column of spaced values, or the many whose headings differ only in their numbers."""
    for position, cell in enumerate(cells):
        if _is_spaced_pixels(cell):
            return [position]
    if headings is None:
        numbers = [position for position, cell in enumerate(cells) if NUMBER.fullmatch(cell)]
        return numbers if len(numbers) >= FEWEST_PIXELS else []

    keys = [heading_key(heading) for heading in headings]
    stems = [re.sub(r"[0-9]{1,9}", "#", key) for key in keys]
    counts = Counter(stem for stem in stems if "#" in stem)
    if max(counts.values(), default=0) < FEWEST_PIXELS:
        return []
    [(commonest, _)] = counts.most_common(1)
    positions = [position for position, stem in enumerate(stems) if stem == commonest]
    return [positions[index] for index in pixel_order([keys[at] for at in positions])]


def holds_pixels(path: Path) -> bool:
    with open_rows(path) as opened:
        _, first_cells = next(opened.rows, (0, []))
    return bool(_pixel_columns(opened.headings, first_cells))


def _parse(
    rows: Sequence[tuple[int, str]], delimiter: str | None, count: int, path: Path
) -> np.ndarray:
    """The text of some rows as `count` numbers each, and as bytes if they are."""
    texts = [text.replace(",", ".").replace("\n", " ").strip() or "nan" for _, text in rows]
    # Integers are parsed several times sooner.
    only_digits = not "".join(texts).encode().translate(None, b"0123456789; ")
    dtype = np.int64 if only_digits else np.float32
    try:
        values = np.loadtxt(texts, dtype, comments=None, delimiter=delimiter, ndmin=2)
    except ValueError:
        values = np.empty(0)
    if values.shape == (len(rows), count) and np.isfinite(values).all():
        as_bytes = values.clip(0, 255).astype(np.uint8)
        return as_bytes if (as_bytes == values).all() else values.astype(np.float32)
    if len(rows) > 1:  # One by one, to name the row that is wrong.
        return np.concatenate([_parse([row], delimiter, count, path) for row in rows])
    [(line, _)] = rows
    raise HybridsError(f"{path}, line {line}: expected {count} numbers for the pixels; repair it.")


def _pixels_and_rest(
    path: Path, columns: Columns, headings: list[str], span: range
) -> tuple[np.ndarray, Table]:
    """The pixels and the other columns. The text of the pixels is never held whole."""
    is_spaced = len(span) == 1
    count = len(span)
    blocks: list[np.ndarray] = []
    rest: list[Row] = []
    with open_rows(path, columns.label, span) as opened:
        batch = list(islice(opened.rows, 1))
        while batch:
            texts = []
            for line, cells in batch:
                text = "".join(cells[span.start : span.start + 1])
                texts.append((line, text.translate(_PUNCTUATION) if is_spaced else text))
                rest.append((line, cells[: span.start] + cells[span.start + 1 :]))
            if is_spaced and not blocks:
                count = len(texts[0][1].split()) or 1
            blocks.append(_parse(texts, None if is_spaced else ";", count, path))
            require_memory(len(rest) * count * blocks[-1].itemsize, str(path))
            batch = list(islice(opened.rows, _VALUES_AT_ONCE // count + 1))
    other_headings = headings[: span.start] + headings[span.stop :]
    return np.concatenate(blocks), Table(path, other_headings, rest, delimiter=opened.delimiter)


def _as_pixels(table: Table, end: str) -> np.ndarray:
    cells = (unicodedata.normalize("NFKC", cell) for cell in table.cells(end))
    return _parse(list(zip(table.numbers, cells, strict=True)), ";", 1, table.path)[:, 0]


def _holds_numbers(table: Table, end: str) -> bool:
    return all(map(NUMBER.fullmatch, set(table.cells(end))))


def _is_pixel(table: Table, end: str, neighbour: np.ndarray) -> bool:
    """Whether a column is constant, has fractions or follows its neighbour."""
    values = _as_pixels(table, end).astype(float)
    neighbour = neighbour.astype(float)
    follows = 2 * np.abs(values - neighbour).mean() < neighbour.std()
    return bool(not values.std() or (values % 1).any() or follows)


def _label_end(table: Table, inner: np.ndarray, columns: Columns) -> str:
    """Which end of unnamed columns holds the labels: the first, if the last is plainly a pixel."""
    if columns.label in ("first", "last"):
        return columns.label
    for end in ("first", "last"):
        if not _holds_numbers(table, end):
            return end
    problem = f"{table.path} does not name its columns"
    flags = f"{option('label_column', 'first')} or {option('label_column', 'last')}"
    if _is_pixel(table, "first", inner[:, 0]) or not _is_pixel(table, "last", inner[:, -1]):
        raise HybridsError(
            f"{problem}, and either end may hold the labels; say which with {flags}."
        )
    warnings.warn(
        f"{problem}, so the first is read as the labels; {flags} says where they are.", stacklevel=2
    )
    return "first"


def _headings_and_pixels(path: Path, columns: Columns) -> tuple[list[str], list[int]]:
    """The headings, which are numbers if the table has none, and the columns of pixels."""
    with open_rows(path, columns.label) as opened:
        sample = [cells for _, cells in islice(opened.rows, 20)]
    headings = opened.headings
    width = len(headings) if headings else None
    pixels = _pixel_columns(headings, sample[0][:width]) if sample else []
    if not pixels:
        raise HybridsError(f"{path} has no rows of pixels under its headings.")
    if headings is not None:
        return headings, pixels
    filled = [position for cells in sample for position, cell in enumerate(cells) if cell.strip()]
    used = list(range(min(filled), max(filled) + 1))
    headings = [""] * used[0] + [str(position + 1) for position in used]
    return headings, pixels if len(pixels) == 1 else used


def read_pixel_table(path: Path, columns: Columns) -> list[Part]:
    headings, pixels = _headings_and_pixels(path, columns)
    # With one unnamed column too many for a square, one of the two ends holds the labels.
    label_at_an_end = _is_square(len(pixels) - 1) and headings[pixels[0]].strip().isdecimal()
    if label_at_an_end:
        headings[pixels.pop(0)] = "first"
        headings[pixels.pop()] = "last"
    span = range(min(pixels), max(pixels) + 1)
    side_by_side = len({headings[at] for at in pixels}) == len(span)
    if not side_by_side or not (label_at_an_end or len(span) == 1 or _is_square(len(span))):
        raise HybridsError(
            f"{path} has {len(pixels)} columns of pixels, which make no square grey image or are "
            "not side by side; reshape them in Python and call timm_hybrids.fit(images, labels)."
        )

    values, table = _pixels_and_rest(path, columns, headings, span)
    if pixels != list(span):
        values = values[:, np.array(pixels) - span.start]
    if label_at_an_end:
        columns = replace(columns, label=_label_end(table, values, columns), required=True)
        if columns.label == "first":
            values = np.column_stack([values, _as_pixels(table, "last")])
        else:
            values = np.column_stack([_as_pixels(table, "first"), values])
    part = Part(
        images=upright(square_images(values, str(path)), path),
        labels=labels_beside_pixels(table, columns),
        split=table.splits(),
        groups=table.groups(columns),
    )
    return [part]
