"""Tables that hold the images: a column for each pixel, or one column of spaced values."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import HybridsError, option
from ..arrays import Part, square_images
from ..dataset import require_memory
from .columns import Columns, Table, heading_key
from .idx import upright
from .rows import FEWEST_PIXELS, NUMBER, Row, open_rows

_PUNCTUATION = str.maketrans("[],", "   ")


def _is_square(count: int) -> bool:
    return count >= FEWEST_PIXELS and math.isqrt(count) ** 2 == count


def _pixel_columns(headings: list[str] | None, cells: list[str]) -> list[int]:
    """One column of spaced values, or the many whose headings differ only in a number, in the order of that number."""
    for position, cell in enumerate(cells):
        values = cell.translate(_PUNCTUATION).split()
        if len(values) >= FEWEST_PIXELS and all(map(NUMBER.fullmatch, values[:FEWEST_PIXELS])):
            return [position]
    if headings is None:
        numbers = [position for position, cell in enumerate(cells) if NUMBER.fullmatch(cell)]
        return numbers if len(numbers) >= FEWEST_PIXELS else []
    keys = [heading_key(heading) for heading in headings]
    stems = [re.sub(r"[0-9]{1,9}", "#", key) for key in keys]
    [(stem, count)] = Counter(stem for stem in stems if "#" in stem).most_common(1) or [("", 0)]
    positions = [
        position for position, own in enumerate(stems) if own == stem and count >= FEWEST_PIXELS
    ]
    return (
        sorted(positions, key=lambda at: (len(keys[at]), keys[at]))
        if stem.count("#") == 1
        else positions
    )


def holds_pixels(path: Path) -> bool:
    with open_rows(path) as (headings, rows):
        return bool(_pixel_columns(headings, next(rows, (0, []))[1]))


def _parse(
    rows: Sequence[tuple[int, str]], delimiter: str | None, count: int, path: Path
) -> np.ndarray:
    """A block of rows as numbers, and as bytes if they are."""
    texts = [text.replace(",", ".").replace("\n", " ").strip() or "nan" for _, text in rows]
    digits = (
        not "".join(texts).encode().translate(None, b"0123456789; ")
    )  # Integers are parsed several times sooner.
    try:
        block = np.loadtxt(
            texts, np.int64 if digits else np.float32, comments=None, delimiter=delimiter, ndmin=2
        )
    except ValueError:
        block = np.empty(0)
    if block.shape == (len(rows), count) and np.isfinite(block).all():
        as_bytes = block.clip(0, 255).astype(np.uint8)
        return as_bytes if (as_bytes == block).all() else block.astype(np.float32)
    if len(rows) > 1:
        return np.concatenate([_parse([row], delimiter, count, path) for row in rows])
    raise HybridsError(
        f"{path}, line {rows[0][0]}: expected {count} numbers for the pixels; repair it."
    )


def _divide(
    path: Path, columns: Columns, headings: list[str], span: range
) -> tuple[np.ndarray, Table]:
    """The pixels and the other columns. The text of the pixels is never held whole."""
    spaced, count, blocks, rest = len(span) == 1, len(span), list[np.ndarray](), list[Row]()
    with open_rows(path, columns.label, span) as (_, rows):
        while batch := list(islice(rows, 2**18 // count + 1 if blocks else 1)):
            texts = [
                (number, "".join(cells[span.start : span.start + 1])) for number, cells in batch
            ]
            rest += (
                (number, cells[: span.start] + cells[span.start + 1 :]) for number, cells in batch
            )
            if spaced:
                texts = [(number, text.translate(_PUNCTUATION)) for number, text in texts]
                count = count if blocks else len(texts[0][1].split()) or 1
            blocks.append(_parse(texts, None if spaced else ";", count, path))
            require_memory(len(rest) * count * blocks[-1].itemsize, str(path))
    return np.concatenate(blocks), Table(path, headings[: span.start] + headings[span.stop :], rest)


def _as_pixels(table: Table, end: str) -> np.ndarray:
    cells = (unicodedata.normalize("NFKC", cell) for cell in table.cells(end))
    return _parse(list(zip(table.numbers, cells, strict=True)), ";", 1, table.path)[:, 0]


def _is_pixel(table: Table, end: str, neighbour: np.ndarray) -> bool | None:
    """True for a column that is constant, has fractions or follows its neighbour; None for one that holds text."""
    if not all(map(NUMBER.fullmatch, set(table.cells(end)))):
        return None
    own, neighbour = _as_pixels(table, end).astype(float), neighbour.astype(float)
    return bool(
        not own.std() or (own % 1).any() or 2 * np.abs(own - neighbour).mean() < neighbour.std()
    )


def _label_end(table: Table, inner: np.ndarray, columns: Columns) -> str:
    """Which end of unnamed columns holds the labels. It is the first only if the last is plainly a pixel."""
    if columns.label in ("first", "last"):
        return columns.label
    first, last = _is_pixel(table, "first", inner[:, 0]), _is_pixel(table, "last", inner[:, -1])
    if first is None or last is None:
        return "first" if first is None else "last"
    problem = f"{table.path} does not name its columns"
    flags = f"{option('label_column', 'first')} or {option('label_column', 'last')}"
    if first or not last:
        raise HybridsError(
            f"{problem}, and either end may hold the labels; say which with {flags}."
        )
    warnings.warn(
        f"{problem}, so the first is read as the labels; {flags} says where they are.", stacklevel=2
    )
    return "first"


def read_pixel_table(path: Path, columns: Columns) -> list[Part]:
    with open_rows(path, columns.label) as (headings, rows):
        sample = [cells for _, cells in islice(rows, 20)]
    if not sample or not (
        pixels := _pixel_columns(headings, sample[0][: len(headings) if headings else None])
    ):
        raise HybridsError(f"{path} has no rows of pixels under its headings.")
    if headings is None:
        used = [position for cells in sample for position, cell in enumerate(cells) if cell.strip()]
        headings = [""] * min(used) + [
            str(position + 1) for position in range(min(used), max(used) + 1)
        ]
        pixels = pixels if len(pixels) == 1 else list(range(min(used), max(used) + 1))
    if unnamed := _is_square(len(pixels) - 1) and headings[pixels[0]].strip().isdecimal():
        headings[pixels.pop(0)], headings[pixels.pop()] = "first", "last"
    span = range(min(pixels), max(pixels) + 1)
    if len({headings[at] for at in pixels}) < len(span) or not (
        unnamed or len(span) == 1 or _is_square(len(span))
    ):
        raise HybridsError(
            f"{path} has {len(pixels)} columns of pixels, which make no square grey image or are not side by side; "
            "reshape them in Python and call timm_hybrids.fit(images, labels)."
        )
    values, table = _divide(path, columns, headings, span)
    if pixels != list(span):
        values = values[:, np.array(pixels) - span.start]
    if unnamed:
        end = _label_end(table, values, columns)
        ends = (
            [values, _as_pixels(table, "last")]
            if end == "first"
            else [_as_pixels(table, "first"), values]
        )
        values, columns = np.column_stack(ends), Columns(end, columns.group)
    images = upright(square_images(values, str(path)), path)
    return [Part(images, table.labels(columns), table.splits(), table.groups(columns))]
