"""metadata.csv beside images.npy: one row for each image, in order."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ...errors import HybridsError, option, some
from ..arrays import Part
from ..dataset import natural_order
from .columns import FILE_COLUMNS, POSITION_COLUMNS, Columns, Table, whole_numbers
from .rows import open_rows


def _in_order(cells: list[str]) -> bool:
    return cells in (sorted(cells), natural_order(cells))


def _require_order(table: Table, label: str) -> None:
    """Sorting a table in a spreadsheet parts every label from its image; a column that named the rows shows it."""
    labels = table.cells(label)
    runs = [list(rows) for _, rows in groupby(range(len(table)), labels.__getitem__)]
    by_label = 1 < len(runs) == len(set(labels)) < len(table)
    for name in dict.fromkeys(table.headings):
        cells = whole_numbers(table.cells(name))
        if name == label or len(set(cells)) < len(table) or cells == natural_order(cells):
            continue
        counts = any(
            set(cells) == set(map(str, range(first, first + len(table)))) for first in (0, 1)
        )
        names_rows = name in (*POSITION_COLUMNS, *FILE_COLUMNS) or (
            len(table) > 3 * len(runs)
            and all(_in_order([cells[row] for row in rows]) for rows in runs)
        )
        if counts or (by_label and names_rows and not _in_order(cells)):
            raise HybridsError(
                f"{table.path} is not in the order of its column {name!r}, so labels may have left their images; "
                "sort it by that column, or remove the column if the rows are in the images' order."
            )


def with_metadata(part: Part, path: Path, columns: Columns) -> Part:
    with open_rows(path, columns.label) as (headings, rows):
        table = Table(path, headings or [], rows if headings else ())
    if not (label := table.label_column(replace(columns, required=True))):
        raise HybridsError(
            f"{path} has no column named label, only {some(table.headings, 10) or 'data'}; "
            f"add one, or name another with {option('label_column')}."
        )
    if len(table) != len(part.images):
        raise HybridsError(
            f"{path} has {len(table)} rows for {len(part.images)} images; give each image one row, in order."
        )
    table.column(
        label
    )  # An empty label here is more likely a slipped row than an unlabelled image.
    _require_order(table, label)
    return replace(
        part,
        labels=table.labels(Columns(label)),
        split=table.splits(),
        groups=table.groups(columns),
    )
