"""The embed command."""

from argparse import ArgumentParser, Namespace
from typing import Any

from . import flags, options
from .output import Result, result

SUMMARY = "write a vector for each image to an .npz file"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    flags.output(parser, "FILE")
    flags.device(parser)


def run(args: Namespace) -> Result:
    import numpy as np

    from ..api.embed import embed
    from ..api.running import inputs_of
    from ..data.dataset import select_rows
    from ..output.files import check_file, staged_file

    data = options.data(args)
    rows, inputs = select_rows(data, args.split), inputs_of(args.model, data)
    check_file(args.out, args.force, inputs=inputs)
    vectors = options.call(embed, args, args.model, data)
    arrays: dict[str, Any] = {
        "embeddings": vectors,
        "names": np.array([data.names[row] for row in rows]),
    }
    labels = [data.labels[row] or "" for row in rows]
    if any(labels):
        integers = data.label_type == "integer" and all(labels)
        arrays["labels"] = np.array([int(label) for label in labels] if integers else labels)
    with staged_file(args.out, args.force, inputs=inputs) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)
    images, dimensions = vectors.shape
    document = {"out": args.out, "images": images, "dimensions": dimensions}
    return result(document, f"wrote {images} embeddings of {dimensions} values to {args.out}")
