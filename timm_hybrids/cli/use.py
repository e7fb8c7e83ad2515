"""predict, check and export."""

import sys
from argparse import Namespace
from dataclasses import asdict
from itertools import chain
from typing import Any

from .. import plots
from ..api.predict import Predictions
from ..data.reader import read_data
from ..drift.batch import check_data
from ..drift.plot import shift_plot
from ..files import check_output, staged_file
from ..hub.resolve import open_model, require_weights
from ..markup import write_csv
from ..progress import say
from . import options
from .output import Result, result, scores


def predict(args: Namespace) -> Result:
    data = read_data(args.data, args.group)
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


def check(args: Namespace) -> Result:
    if args.plot:
        check_output(args.plot, args.force, folder=False)
    data, model, background = read_data(args.data, args.group), open_model(args.model), options.background(args)
    rows = options.rows(data, args.split)
    report = check_data(model, data, rows, args.false_alarm_rate, background)
    if args.plot:
        with staged_file(args.plot, args.force) as draft:
            plots.write(shift_plot(model, data, rows, background), draft)
    return result(asdict(report), str(report), status=int(args.fail_on_shift and bool(report.shifted)))


def export(args: Namespace) -> Result:
    from ..deploy.export import export

    check_output(args.out, args.force, folder=False)
    model = open_model(args.model, pretrained=not args.untrained)
    if not args.untrained:
        require_weights(model)
    data = read_data(args.data) if args.data else None
    report = export(
        model,
        args.out,
        args.precision,
        data,
        built_in_normalization=args.normalize,
        max_disagreement=args.max_disagreement,
        force=args.force,
    )
    lines = [f"wrote {args.out}; ONNX Runtime differs from PyTorch by {report['max_error']:.2g}"]
    if args.precision == "int8":
        lines.append(f"{report['int8_layers']} of {report['layers']} eligible layers are int8")
    if report["agreement"] is not None:
        lines.append(f"top-1 agreement {report['agreement']:.2%} on {report['images']} images")
    if report["accuracy"] is not None:
        lines.append(f"accuracy {report['accuracy']:.2%}, {100 * report['accuracy_change']:+.2f} points from PyTorch")
    return result(report, *lines)
