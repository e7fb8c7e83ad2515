"""Parquet files as the Hugging Face Hub holds them: a column of encoded images, and class names in the schema."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import HybridsError, some
from ..arrays import Part, reading
from ..dataset import require_memory, require_rows
from .columns import Columns, Table, heading_key
from .rows import as_cell


def _is_encoded(kind: Any) -> bool:
    import pyarrow as arrow

    if arrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return kind in (arrow.binary(), arrow.large_binary(), arrow.binary_view())


def _class_names(schema: Any) -> dict[str, list[str]]:
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        .get("info", {})
        .get("features", {})
    )
    listed = {
        heading_key(name): feature.get("names")
        for name, feature in features.items()
        if isinstance(feature, dict)
    }
    return {name: list(map(str, names)) for name, names in listed.items() if names}


def _contents(file: Any, path: Path) -> tuple[list[bytes], Table]:
    """The images, and the other columns."""
    require_rows(file.metadata.num_rows, str(path))
    stored = sum(
        file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)
    )
    require_memory(stored, str(path))
    encoded = [field.name for field in file.schema_arrow if _is_encoded(field.type)]
    others = [name for name in file.schema_arrow.names if name not in encoded]
    if not encoded or not file.metadata.num_rows:
        raise HybridsError(
            f"{path} has no encoded images, only {some(others)}; "
            "load its arrays in Python and call timm_hybrids.fit(images, labels)."
        )
    column = "image" if "image" in encoded else encoded[0]
    if len(encoded) > 1:
        warnings.warn(
            f"{path}: of the columns of images ({some(encoded)}), only {column} is read.",
            stacklevel=2,
        )
    images: list[bytes] = []
    rows, size = [], 0
    distinct: dict[
        bytes, bytes
    ] = {}  # Parquet stores a repeated value once, so a small file can hold very many.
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
    return images, Table(path, others, rows, unit="row")


def read_parquet(path: Path, columns: Columns) -> list[Part]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise HybridsError(
            f"Reading {path} needs pyarrow; run: pip install 'timm-hybrids[parquet]'"
        ) from None
    with reading(path), path.open("rb") as stream, ParquetFile(stream) as file:
        images, table = _contents(file, path)
        listed = _class_names(file.schema_arrow)
    if len(listed) == 1 and not columns.label and "label" not in table.headings:
        columns = replace(columns, label=next(iter(listed)))
    labels, class_names = table.labels(columns), listed.get(table.label_column(columns) or "")
    return [Part(images, labels, table.splits(), table.groups(columns), class_names)]
