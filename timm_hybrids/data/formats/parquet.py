"""Parquet files as the Hugging Face Hub holds them: encoded images, with class names apart."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import HybridsError, some
from ..arrays import Part, reading
from ..dataset import require_memory, require_rows
from ..labels import Label, TagList
from .columns import Columns, Table, heading_key
from .label_cells import labels_beside_pixels
from .rows import Row, as_cell

if TYPE_CHECKING:
    from pyarrow import DataType, Schema
    from pyarrow.parquet import ParquetFile


def _is_encoded(column_type: "DataType") -> bool:
    import pyarrow as arrow

    if arrow.types.is_struct(column_type) and column_type.get_field_index("bytes") >= 0:
        column_type = column_type.field("bytes").type
    return column_type in (arrow.binary(), arrow.large_binary(), arrow.binary_view())


def _class_names(schema: "Schema") -> dict[str, list[str]]:
    """The names that the whole numbers of a column stand for, alone or in lists."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {}
    for heading, feature in notes.get("info", {}).get("features", {}).items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            names = feature.get("feature", feature).get("names")
            if isinstance(names, list) and names:
                class_names[heading_key(heading)] = list(map(str, names))
    return class_names


def _contents(file: "ParquetFile", path: Path) -> tuple[list[bytes], Table]:
    """The images, and the other columns."""
    require_rows(file.metadata.num_rows, str(path))
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    require_memory(sum(group.total_byte_size for group in row_groups), str(path))
    encoded = [field.name for field in file.schema_arrow if _is_encoded(field.type)]
    others = [name for name in file.schema_arrow.names if name not in encoded]
    if not encoded or not file.metadata.num_rows:
        raise HybridsError(
            f"{path} has no encoded images, only {some(others)}; "
            "load its arrays in Python and call timm_hybrids.fit(images, labels)."
        )
    column = "image" if "image" in encoded else encoded[0]

    images: list[bytes] = []
    rows: list[Row] = []
    size = 0
    # Parquet stores a repeated value once, so a small file can hold very many.
    distinct: dict[bytes, bytes] = {}
    for batch in file.iter_batches(16, columns=[column, *others], use_threads=False):
        size += batch.nbytes
        require_memory(size, str(path))
        for record in batch.to_pylist():
            cell = record[column]
            content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
            rows.append((len(images), [as_cell(record[name]) for name in others]))
            images.append(distinct.setdefault(content, content))
    if not any(images):
        raise HybridsError(
            f"{path} holds the paths of images, not their bytes; pass the folder of images instead."
        )
    table = Table(path, others, rows, counted="row")
    if len(encoded) > 1:
        table.notes.append(f"of the columns of images ({some(encoded)}), only {column} is read")
    return images, table


def _with_tag_names(labels: list[Label], names: list[str]) -> list[Label]:
    by_position = {str(position): name for position, name in enumerate(names)}
    return [
        TagList.of((by_position.get(tag, tag) for tag in label.tags), tuple(names))
        if isinstance(label, TagList)
        else label
        for label in labels
    ]


def read_parquet(path: Path, columns: Columns) -> list[Part]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise HybridsError(
            f"Reading {path} needs pyarrow; run `pip install pyarrow`, or install the parquet "
            "extra from a clone or a wheel."
        ) from None
    with reading(path), path.open("rb") as stream, ParquetFile(stream) as file:
        images, table = _contents(file, path)
        named_columns = _class_names(file.schema_arrow)
    if len(named_columns) == 1 and not columns.label and "label" not in table.headings:
        columns = replace(columns, label=next(iter(named_columns)))
    labels = labels_beside_pixels(table, columns)
    class_names = named_columns.get(table.label_column(columns) or "")
    if class_names and any(isinstance(label, TagList) for label in labels):
        labels = _with_tag_names(labels, class_names)
        class_names = None
    part = Part(
        images=images,
        labels=labels,
        split=table.splits(),
        groups=table.groups(columns),
        class_names=class_names,
    )
    return [part]
