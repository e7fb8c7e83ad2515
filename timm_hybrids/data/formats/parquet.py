"""Parquet files as the Hugging Face Hub holds them: a column of encoded images, and class names in the schema."""

import json
import warnings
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
    return arrow.types.is_binary(kind) or arrow.types.is_large_binary(kind)


def _class_names(schema: Any) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    listed = {
        heading_key(name): feature.get("names") for name, feature in features.items() if isinstance(feature, dict)
    }
    return {name: list(map(str, names)) for name, names in listed.items() if names}


def _contents(file: Any, path: Path) -> tuple[list[bytes], Table]:
    """The images, and the other columns."""
    require_rows(file.metadata.num_rows, str(path))
    stored = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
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
        warnings.warn(f"{path}: of the columns of images ({some(encoded)}), only {column} is read.", stacklevel=2)
    images: list[bytes] = []
    rows, size = [], 0
    distinct: dict[bytes, bytes] = {}  # Parquet stores a repeated value once, so a small file can hold very many.
    for batch in file.iter_batches(16, columns=[column, *others], use_threads=False):
        size += batch.nbytes
        require_memory(size, str(path))
        for record in batch.to_pylist():
            cell = record[column]
            content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
            rows.append((len(images), [as_cell(record[name]) for name in others]))
            images.append(distinct.setdefault(content, content))
    if not any(images):
        raise HybridsError(f"{path} holds the paths of images, not their bytes; pass the folder of images instead.")
    return images, Table(path, [heading_key(name) for name in others], rows, unit="row")


def read_parquet(path: Path, columns: Columns) -> list[Part]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise HybridsError(f"Reading {path} needs pyarrow; run: pip install 'timm-hybrids[parquet]'") from None
    with reading(path), path.open("rb") as stream, ParquetFile(stream) as file:
        images, table = _contents(file, path)
        listed = _class_names(file.schema_arrow)
    only_listed = len(listed) == 1 and not columns.label and "label" not in table.headings
    name = next(iter(listed)) if only_listed else table.label_column(columns)
    labels, class_names = table.labels(name), listed.get(name or "")
    if class_names and -1 in labels:
        warnings.warn(f"{path}: {labels.count(-1)} image(s) have the label -1, and so are unlabelled.", stacklevel=2)
        labels = [None if label == -1 else label for label in labels]
    return [Part(images, labels, table.splits(), table.groups(columns), class_names)]
