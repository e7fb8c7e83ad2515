"""metadata.csv beside images.npy: one row for each image, in order."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ...errors import HybridsError, option, some
from ..arrays import Part
from ..dataset import natural_order
from .columns import FILE_COLUMNS, POSITION_COLUMNS, Columns, Table, whole_numbers
from .label_cells import UnclearLabelsError, label_columns, labels_in
from .rows import open_rows


def _in_order(cells: list[str]) -> bool:
    return cells in (sorted(cells), natural_order(cells))


def _counts_rows(cells: list[str]) -> bool:
    numbers = [str(number) for number in range(len(cells) + 1)]
    return set(cells) in (set(numbers[:-1]), set(numbers[1:]))


def _require_order(table: Table, label_headings: list[str]) -> None:
    """Sorting a table parts every label from its image. A column that named the rows shows it."""
    labels = list(zip(*map(table.cells, label_headings), strict=True))
    runs = [list(rows) for _, rows in groupby(range(len(table)), labels.__getitem__)]
    sorted_by_label = 1 < len(runs) == len(set(labels)) < len(table)
    for heading in dict.fromkeys(table.headings):
        cells = whole_numbers(table.cells(heading))
        all_differ = len(set(cells)) == len(table)
        if heading in label_headings or not all_differ or cells == natural_order(cells):
            continue
        rises_in_each_run = len(table) > 3 * len(runs) and all(
            _in_order([cells[row] for row in rows]) for rows in runs
        )
        names_rows = heading in (*POSITION_COLUMNS, *FILE_COLUMNS) or rises_in_each_run
        if _counts_rows(cells) or (sorted_by_label and names_rows and not _in_order(cells)):
            raise HybridsError(
                f"{table.path} is not in the order of its column {heading!r}, so labels may have "
                "left their images; sort it by that column, or remove the column if the rows are "
                "in the images' order."
            )


def _label_headings(table: Table, columns: Columns) -> list[str]:
    """A column that is named for labels, or a column for each class or tag."""
    try:
        headings = label_columns(table, columns)
    except UnclearLabelsError:
        headings = []
    is_sure = (
        len(headings) > 1 or table.label_column(columns) or columns.task in ("numbers", "tags")
    )
    if not (headings and is_sure):
        raise HybridsError(
            f"{table.path} has no column named label, only {some(table.headings, 10) or 'data'}; "
            f"add one, or name another with {option('label_column')}."
        )
    return headings


def with_metadata(part: Part, path: Path, columns: Columns) -> Part:
    with open_rows(path, columns.label) as opened:
        rows = opened.rows if opened.headings else ()
        table = Table(path, opened.headings or [], rows, delimiter=opened.delimiter)
    required = replace(columns, required=True)
    headings = _label_headings(table, required)
    if len(table) != len(part.images):
        raise HybridsError(
            f"{path} has {len(table)} rows for {len(part.images)} images; give each image one "
            "row, in order."
        )
    if len(headings) == 1:
        # This refuses an empty label, which here is more likely a slipped row than unlabelled.
        table.column(headings[0])
    _require_order(table, headings)
    labels = labels_in(table, required)
    return replace(part, labels=labels, split=table.splits(), groups=table.groups(columns))
