"""metadata.csv beside images.npy: one row for each image, in order."""

import warnings
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ...errors import HybridsError, option, some
from ..arrays import Part
from ..dataset import natural_order
from .columns import FILE_COLUMNS, POSITION_COLUMNS, Columns, Table, whole_numbers
from .rows import open_rows


def _check_order(table: Table, labels: list[str | int | None]) -> None:
    """Sorting a table in a spreadsheet parts every label from its image; a column that counted the rows shows it."""
    by_label = len(list(groupby(labels))) == len(set(labels)) > 1
    for name in dict.fromkeys(table.headings):
        cells = whole_numbers(table.cells(name))
        if len(set(cells)) < len(table) or cells == natural_order(cells):
            continue
        counts = any(set(cells) == set(map(str, range(first, first + len(table)))) for first in (0, 1))
        problem = f"{table.path} is not in the order of its column {name!r}, so labels may have left their images"
        if counts and name in POSITION_COLUMNS:
            raise HybridsError(f"{problem}; sort it by that column, or remove the column if the rows are in order.")
        names_rows = name in (*POSITION_COLUMNS, *FILE_COLUMNS)
        if cells != list(map(str, labels)) and (counts or (by_label and names_rows and cells != sorted(cells))):
            warnings.warn(f"{problem}; rows are matched to images by position.", stacklevel=2)


def with_metadata(part: Part, path: Path, columns: Columns) -> Part:
    with open_rows(path, columns.label) as file:
        table = Table(path, file.headings or [], file.rows if file.headings else ())
    if not (label := table.label_column(replace(columns, required=True), guess=False)):
        raise HybridsError(
            f"{path} has no column named label, only {some(table.headings, 10) or 'data'}; "
            f"add one, or name another with {option('label_column')}."
        )
    if len(table) != len(part.images):
        raise HybridsError(
            f"{path} has {len(table)} rows for {len(part.images)} images; give each image one row, in order."
        )
    labels = table.labels(label, gaps=False)
    _check_order(table, labels)
    return replace(part, labels=labels, split=table.splits(), groups=table.groups(columns))
