"""The export command."""

from argparse import ArgumentParser, Namespace

from . import flags
from .output import Result, result

SUMMARY = "write a verified ONNX file"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    flags.output(parser, "FILE")
    parser.add_argument("--precision", choices=("fp32", "int8"), default="fp32", help="int8 needs --data")
    parser.add_argument("--data", metavar="DATA", help="images to calibrate on and to measure agreement with")
    parser.add_argument(
        "--max-disagreement",
        type=flags.number(float, 0),
        default=0.015,
        metavar="P",
        help="the share of predictions that int8 may be expected to change (default: 0.015)",
    )
    parser.add_argument("--normalize", action="store_true", help="build normalisation in: the input is 0..1")
    parser.add_argument("--untrained", action="store_true", help="export random weights, for timing")


def run(args: Namespace) -> Result:
    from ..data.reader import read_data
    from ..deploy.export import export
    from ..files import check_output
    from ..hub.resolve import open_model, require_weights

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
