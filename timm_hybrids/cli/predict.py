"""The predict command."""

import sys
from argparse import ArgumentParser, Namespace
from itertools import chain
from typing import Any

from . import flags, options
from .output import Result, scores

SUMMARY = "one row per image, and scores where DATA has labels"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    parser.add_argument("--format", choices=("table", "csv"), default="table")


def run(args: Namespace) -> Result:
    from ..api.predict import Predictions
    from ..hub.resolve import open_model
    from ..markup import write_csv
    from ..progress import say

    data = options.data(args)
    found = Predictions(open_model(args.model), data, options.rows(data, args.split), options.background(args))

    def document() -> dict[str, Any]:
        rows = list(found)
        totals = {"accuracy": found.accuracy, "accuracy_by_split": found.accuracy_by_split}
        return {"predictions": rows, **totals, "shifted": found.shift.shifted}

    def show() -> None:
        if args.format == "csv":
            write_csv(sys.stdout, chain([("image", "label", "probability")], (list(row.values()) for row in found)))
        else:
            width = max(5, *(len(data.names[row]) for row in found.rows))
            print(f"{'image':{width}}  probability  label")
            for row in found:
                print(f"{row['image']:{width}}  {row['probability']:11.3f}  {row['label']}")
        if found.accuracy is not None:
            (say if args.format == "csv" else print)(scores({"overall": found.accuracy} | found.accuracy_by_split))

    return Result(document, show)
