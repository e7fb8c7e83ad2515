"""The embed command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from . import flags, options
from .output import Result, result

if TYPE_CHECKING:
    import numpy as np

    from ..data.dataset import Dataset

SUMMARY = "write a vector for each image to an .npz file"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser, group_help="a column to write to the file as `groups`")
    flags.output(parser, "FILE")
    flags.device(parser)


def _columns(
    data: Dataset, rows: np.ndarray, with_groups: bool
) -> dict[str, list[str] | list[int]]:
    """What the file says of each image, beside its vector."""
    columns: dict[str, list[str] | list[int]] = {"names": [data.names[row] for row in rows]}
    labels = [data.labels[row] or "" for row in rows]
    if data.label_type == "integer" and all(labels):
        columns["labels"] = [int(label) for label in labels]
    elif any(labels):
        columns["labels"] = labels
    if with_groups and data.groups is not None:
        columns["groups"] = [data.groups[row] for row in rows]
    return columns


def run(args: Namespace) -> Result:
    import numpy as np

    from ..api.embed import embed
    from ..api.running import inputs_of
    from ..data.dataset import select_rows
    from ..output.files import check_file, staged_file

    data = options.data(args)
    rows = select_rows(data, args.split)
    inputs = inputs_of(args.model, data)
    check_file(args.out, args.force, inputs=inputs)
    vectors = options.call(embed, args, args.model, data)
    arrays: dict[str, Any] = {"embeddings": vectors}
    arrays |= _columns(data, rows, with_groups=args.group is not None)
    with staged_file(args.out, args.force, inputs=inputs) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)
    images, dimensions = vectors.shape
    document = {"out": args.out, "images": images, "dimensions": dimensions}
    return result(document, f"wrote {images} embeddings of {dimensions} values to {args.out}")
