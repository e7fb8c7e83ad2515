"""The labels in a table: names, numbers, lists, or a column of zeros and ones for each name."""

import ast
import json
import re
from collections.abc import Collection, Sequence

import numpy as np

from ...errors import HybridsError, option, some
from ..labels import Label, Reading, from_flags, from_lists
from ..targets import parse_number
from ..vocabulary import may_mean_missing
from .columns import Columns, Table

_ONE = re.compile(r"(?i)1([.,]0*)?(e[+-]?0+)?|true|yes")
_ZERO = re.compile(r"(?i)0([.,]0*)?(e[+-]?0+)?|false|no")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")


class UnclearLabelsError(HybridsError):
    """Several columns could hold the labels."""


def _holds_flags(table: Table, heading: str) -> bool:
    filled = set(table.cells(heading)) - {""}
    return all(_ONE.fullmatch(cell) or _ZERO.fullmatch(cell) for cell in filled)


def label_columns(table: Table, columns: Columns, taken: Collection[str] = ()) -> list[str]:
    """The labels' own column, the only column left, or a column for each class or tag."""
    named = table.label_column(columns)
    if named or columns.label:
        return [named] if named else []
    filled = table.filled_spare_columns(columns, taken)
    flags = [heading for heading in filled if _holds_flags(table, heading)]
    if flags and columns.task == "tags":
        return flags
    if len(filled) > 1 and flags != filled:
        raise UnclearLabelsError(
            f"{table.path}: any of {some(filled, 10)} could hold the labels, and they are not all "
            f"0 or 1; name one with {option('label_column')}, or move the table away."
        )
    return filled


def _from_flag_columns(table: Table, headings: Sequence[str], columns: Columns) -> list[Label]:
    """A row of zeros has no tag. A row of empty cells has no label yet."""
    cells = np.array([table.cells(heading) for heading in headings], object).T
    ones = np.isin(cells, [cell for cell in set(cells.flat) if _ONE.fullmatch(cell)])
    filled = cells != ""
    unlabelled = ~filled.any(1)
    if unlabelled.any() and (ones == filled).all() and columns.task != "classes":
        raise HybridsError(
            f"{table.path}: nothing is marked on {table.where(unlabelled)}, which could mean no "
            "tag or no label yet; write 0 in the rows without a tag, or remove those without a "
            "label."
        )
    labels = from_flags(ones, [table.as_written[heading].strip() for heading in headings])
    return [None if skip else label for label, skip in zip(labels, unlabelled, strict=True)]


def _as_list(cell: str) -> list[object] | None:
    """A list as JSON or pandas writes it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list):
            return items
    return None


def _lists_among(table: Table, cells: list[str]) -> dict[str, list[object]]:
    """The items of each cell that holds a list."""
    parsed = {cell: _as_list(cell) for cell in set(cells)}
    lists = {cell: items for cell, items in parsed.items() if items is not None}
    where = table.where(
        cell[:1] + cell[-1:] in ("[]", "{}") and "," in cell and cell not in lists for cell in cells
    )
    if where:
        raise HybridsError(
            f'{table.path}: several labels on {where}; give one, or a list such as ["a", "b"].'
        )
    return lists


def _refuse_thousands(table: Table, distinct: Collection[str]) -> None:
    """Where semicolons part the cells, a comma is a decimal one."""
    with_comma = sorted(cell for cell in distinct if "," in cell)
    if with_comma and all(map(_THOUSANDS.fullmatch, with_comma)) and table.delimiter != ";":
        raise HybridsError(
            f"{table.path}: the comma in {with_comma[0]} could mark thousands or decimals; write "
            "the numbers with a decimal point and no separator."
        )


def _readings(table: Table, heading: str, cells: list[str], columns: Columns) -> dict[str, Label]:
    """The cells that are measurements, if the column is one of numbers."""
    given = [cell for cell in cells if cell and not may_mean_missing(cell)]
    values = {cell: parse_number(cell) for cell in set(cells)}
    numbers = {cell: value for cell, value in values.items() if value is not None}
    words = sum(cell not in numbers for cell in given)
    has_fractions = not all(value.is_integer() for value in numbers.values())
    # A few words among many fractions are slips, which the task of numbers then names.
    if columns.task != "numbers" and (columns.task or 5 * words > len(given)):
        return {}
    _refuse_thousands(table, numbers)
    if columns.task is None and not has_fractions:
        return {cell: int(value) for cell, value in numbers.items() if "," in cell}
    name = table.as_written[heading].strip()
    return {cell: Reading.of(cell, value, name) for cell, value in numbers.items()}


def _from_column(table: Table, heading: str, columns: Columns) -> list[Label]:
    cells = table.column(heading, gaps=True)
    where = table.where("\n" in cell for cell in cells)
    if where:
        raise HybridsError(
            f"{table.path}: the label that ends on {where} spans lines; look for an open quote."
        )
    lists = _lists_among(table, cells)
    if any(len(items) != 1 for items in lists.values()):
        rows = [lists.get(cell, [cell]) if cell else None for cell in cells]
        return list(from_lists(rows, f"The labels of {table.path}"))
    cells = [str(lists[cell][0]) if cell in lists else cell for cell in cells]

    typed = _readings(table, heading, cells, columns)
    untyped = set(cells) - typed.keys() - {""}
    integers = set(filter(_INTEGER.fullmatch, untyped))
    if all(map(may_mean_missing, untyped - integers)):
        typed |= {cell: int(cell) for cell in integers}
    return [typed.get(cell, cell or None) for cell in cells]


def labels_in(table: Table, columns: Columns, taken: Collection[str] = ()) -> list[Label]:
    """The label of each row. `taken` are columns that are known to have another job."""
    headings = label_columns(table, columns, taken)
    if not headings:
        return [None] * len(table)
    if len(headings) > 1:
        return _from_flag_columns(table, headings, columns)
    (heading,) = headings
    if not table.label_column(columns):
        flag = option("label_column")
        table.notes.append(f"column {heading} is read as the labels; {flag} silences this")
    is_one_tag = columns.task == "tags" and heading in table.headings and any(table.cells(heading))
    if is_one_tag and _holds_flags(table, heading):
        return _from_flag_columns(table, headings, columns)
    return _from_column(table, heading, columns)


def labels_beside_pixels(table: Table, columns: Columns) -> list[Label]:
    """For a table that holds its images, and is of use without labels too."""
    try:
        labels = labels_in(table, columns)
    except UnclearLabelsError:
        spare = some(table.filled_spare_columns(columns), 10)
        table.notes.append(
            f"no labels are read, since any of {spare} could hold them; name one with "
            f"{option('label_column')}"
        )
        labels = [None] * len(table)
    table.warn()
    return labels
