"""The export command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ..errors import some
from . import flags, options
from .output import Result, result

if TYPE_CHECKING:
    from ..deploy.result import ExportResult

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
        help="the share of predictions that int8 may be expected to change "
        "(default: 0.015; 0.025 over 100 classes)",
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
        "--threshold",
        type=float,
        metavar="NOVELTY",
        help="add the flag, and raise it over this novelty whatever the rate",
    )
    parser.add_argument(
        "--untrained", action="store_true", help="export random weights, for timing"
    )
    flags.device(parser)
    # So that `export` can tell whether they were given, and refuse them where they have no use.
    parser.set_defaults(false_alarm_rate=None, device=None)


def _on_the_file(done: ExportResult) -> list[str]:
    lines = [
        f"wrote {done.out}, {done.bytes / 1000:,.0f} kB; "
        f"{done.runtime} differs from PyTorch by {done.max_error:.2g}"
    ]
    if done.undelegated:
        lines.append(f"outside XNNPACK, and so slow: {some(dict.fromkeys(done.undelegated))}")
    if done.precision == "int8":
        lines.append(f"{done.int8_layers} of {done.layers} eligible layers are int8")
    return lines


def _on_the_answers(done: ExportResult) -> list[str]:
    lines = []
    if done.agreement is not None:
        lines.append(f"agreement {done.agreement:.2%} on {done.images} images")
    if done.number_error is not None:
        lines.append(f"90% of {done.images} numbers are within {done.number_error:.3g} of PyTorch")
    if done.accuracy is not None and done.accuracy_change is not None:
        change = f"{100 * done.accuracy_change:+.2f} points from PyTorch"
        lines.append(f"accuracy {done.accuracy:.2%} on {done.accuracy_images} images, {change}")
    elif done.accuracy_change is not None:
        lines.append("no accuracy, since these are all training images")
    if done.flag_agreement is None:
        lines.append(
            "the file will answer for any image, even noise; "
            "--novelty adds a flag for unfamiliar ones"
        )
    else:
        lines.append(f"outputs: {', '.join(done.outputs)}")
        lines.append(
            f"the flag is raised over a novelty of {done.threshold:.4g}, "
            f"and is predict's on {done.flag_agreement:.1%} of images"
        )
    return lines


def _on_boards(done: ExportResult) -> list[str]:
    if not done.operators:
        return []
    lines = []
    if done.micro_agreement is not None:
        lines.append(f"agreement {done.micro_agreement:.1%} in TensorFlow Lite Micro")
    if done.arena_bytes is None:
        lines.append("not run in TensorFlow Lite Micro, so the arena was not measured")
    else:
        lines.append(
            f"arena: {done.arena_bytes:,} bytes on a Cortex-M, "
            f"and {done.esp32s3_arena_bytes:,} on an ESP32-S3"
        )
    lines.append(f"operators to register: {', '.join(done.operators)}")
    lines.append("a board needs Micro of October 2024 or later, or esp-tflite-micro 1.3.4 or later")
    return lines


def run(args: Namespace) -> Result:
    from ..api.export import export

    done = options.call(export, args, args.model, args.out)
    return result(done, *_on_the_file(done), *_on_the_answers(done), *_on_boards(done))
