"""The export command."""

from argparse import ArgumentParser, Namespace

from ..errors import some
from . import flags, options
from .output import Result, result

SUMMARY = "write a verified file: ONNX, LiteRT (.tflite, .h) or ExecuTorch (.pte)"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    flags.output(parser, "FILE")
    parser.add_argument(
        "--precision", choices=("fp32", "int8"), default="fp32", help="int8 needs --data"
    )
    parser.add_argument(
        "--data", metavar="DATA", help="images to calibrate on and to measure agreement with"
    )
    parser.add_argument(
        "--label", metavar="COLUMN", help="the table's column of labels (default: label etc.)"
    )
    parser.add_argument(
        "--max-disagreement",
        type=flags.number(float, 0),
        metavar="P",
        help="the share of predictions that int8 may be expected to change (default: 0.015; 0.025 over 100 classes)",
    )
    parser.add_argument(
        "--normalize", action="store_true", help="build normalisation in: the input is 0..1"
    )
    parser.add_argument(
        "--preprocess",
        action="store_true",
        help="build resizing in too: the input is N×H×W×C bytes (ONNX only)",
    )
    parser.add_argument(
        "--novelty",
        action="store_true",
        help="add the outputs novelty and unfamiliar, as in predict",
    )
    flags.false_alarm_rate(parser, "the share of usual images that the file may call unfamiliar")
    parser.add_argument(
        "--untrained", action="store_true", help="export random weights, for timing"
    )
    flags.device(parser)


def run(args: Namespace) -> Result:
    from ..api.export import export

    done = options.call(export, args, args.model, args.out)
    lines = [
        f"wrote {done.out}, {done.bytes / 1000:,.0f} kB; {done.runtime} differs from PyTorch by {done.max_error:.2g}"
    ]
    if done.undelegated:
        lines.append(f"outside XNNPACK, and so slow: {some(dict.fromkeys(done.undelegated))}")
    if done.precision == "int8":
        lines.append(f"{done.int8_layers} of {done.layers} eligible layers are int8")
    if done.agreement is not None:
        lines.append(f"top-1 agreement {done.agreement:.2%} on {done.images} images")
    if done.accuracy is not None and done.accuracy_change is not None:
        change = f"{100 * done.accuracy_change:+.2f} points from PyTorch"
        lines.append(f"accuracy {done.accuracy:.2%} on {done.accuracy_images} images, {change}")
    elif done.accuracy_change is not None:
        lines.append("no accuracy, since these are all training images")
    if done.flag_agreement is None:
        lines.append(
            "the file will answer for any image, even noise; --novelty adds a flag for unfamiliar ones"
        )
    else:
        lines.append(
            f"outputs: {', '.join(done.outputs)}; the flag is predict's on {done.flag_agreement:.1%} of images"
        )
    if done.arena_bytes:
        agreement = (
            "" if done.micro_agreement is None else f", with {done.micro_agreement:.1%} agreement"
        )
        lines.append(
            f"TensorFlow Lite Micro ran it in an arena of {done.arena_bytes:,} bytes{agreement}"
        )
    elif done.operators:
        lines.append("not run in TensorFlow Lite Micro, so the arena's size is unknown")
    if done.operators:
        lines.append(f"operators to register: {', '.join(done.operators)}")
    return result(done, *lines)
