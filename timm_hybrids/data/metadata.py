"""metadata.csv: one row for each image of images.npy."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import HybridsError, some
from .dataset import nfc, standard_split

GROUP_COLUMNS = ("group", "group_id", "scene_id", "scene", "subject_id", "patient_id", "writer_id")
_POSITION_COLUMNS = ("index", "idx", "image_index", "row", "")
_MISSING = ("", "#N/A")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+([eE]\+?\d{1,2})?)?")


@dataclass
class Metadata:
    labels: list[str]
    splits: list[str] | None
    groups: list[str] | None


def _key(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())


def _whole_numbers(values: list[str]) -> list[str]:
    """pandas and spreadsheets write a column of whole numbers as 3.0 or 3.00E+00. Codes such as 007 stay."""
    if not all(_NUMBER.fullmatch(value) and float(value).is_integer() for value in set(values)):
        return values
    return [value if value.isascii() and value.isdigit() else str(int(float(value))) for value in values]


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The headings, and the rows below them with their line numbers."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [nfc(cell.strip()) for cell in row]) for row in reader if "".join(row).strip()]
            for position, (_, row) in enumerate(rows[:20]):
                if "label" in (headings := [_key(cell) for cell in row]):
                    return headings, rows[position + 1 :]
    except (UnicodeDecodeError, csv.Error) as error:
        raise HybridsError(f"{path} is not UTF-8 CSV ({error}); save it as CSV UTF-8.") from error
    raise HybridsError(f"{path} has no column named label; it must be UTF-8, split by commas, semicolons or tabs.")


def read_metadata(path: Path, count: int, group: str | None) -> Metadata:
    headings, rows = _table(path)
    if len(rows) != count:
        raise HybridsError(f"{path} has {len(rows)} rows for {count} images; give each image one row, in order.")
    for line, row in rows:
        if any(row[len(headings) :]):
            raise HybridsError(f"{path}, line {line}: more cells than headings; quote values that hold the separator.")

    def cells(name: str) -> list[str]:
        position = headings.index(name)
        return [row[position] if position < len(row) else "" for _, row in rows]

    def column(name: str) -> list[str]:
        if headings.count(name) != 1:
            raise HybridsError(f"{path} needs exactly one column named {name}; it has {some(headings, 10)}.")
        values = cells(name)
        if empty := [line for (line, _), value in zip(rows, values, strict=True) if value in _MISSING]:
            raise HybridsError(f"{path}: no {name} on line {some(empty)}; fill it in.")
        if garbled := [line for (line, _), value in zip(rows, values, strict=True) if _CONTROL.search(value)]:
            raise HybridsError(f"{path}: the {name} on line {some(garbled)} holds control characters; remove them.")
        return _whole_numbers(values)

    for name in set(_POSITION_COLUMNS) & set(headings):
        numbers = [int(cell) for cell in cells(name) if cell.isdecimal()]
        if numbers != sorted(numbers) and sorted(numbers) in (list(range(count)), list(range(1, count + 1))):
            raise HybridsError(
                f"{path} is not in the order of its column {name!r}, so labels may have left their images; "
                "sort it by that column, or remove the column if the rows do follow images.npy."
            )
    group = _key(group) if group else next((name for name in GROUP_COLUMNS if name in headings), None)
    splits = [standard_split(split) or split.lower() for split in column("split")] if "split" in headings else None
    return Metadata(column("label"), splits, column(group) if group else None)
