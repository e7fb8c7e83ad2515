"""Every command and flag. Nothing here imports torch."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..errors import HybridsError, suggest

DATA = "class folders, images, .npz, IDX files, images.npy with metadata.csv, or digits, fashion-mnist or glyphs"
MODEL = "a registry name, a Hub folder or hf-hub:REPO"


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**kwargs, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HybridsError(f"{message}; see `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices and value not in action.choices and (hint := suggest(value, action.choices)):
            raise HybridsError(f"Unknown choice {value}.{hint}")
        super()._check_value(action, value)


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) < high:
            raise argparse.ArgumentTypeError(
                f"{text} must be at least {low:g}" + f" and under {high:g}" * (high < 1e99)
            )
        return value

    parse.__name__ = kind.__name__
    return parse


COUNT, SEED, SIDE = _number(int, 1), _number(int, 0, 2**32), _number(int, 1, 4097)


def _output(parser: Parser, what: str, required: bool = True) -> None:
    parser.add_argument("--out", type=Path, required=required, metavar=what, help=f"the {what.lower()} to write")
    _force(parser)


def _force(parser: Parser) -> None:
    parser.add_argument("--force", action="store_true", help="replace existing output")


def _reading(parser: Parser, background: str) -> None:
    parser.add_argument(
        "--group", metavar="COLUMN", help="the column whose groups stay together (default: scene_id etc.)"
    )
    parser.add_argument("--background", metavar="COLOUR", help=f"behind transparency (default: {background})")


def _learning(parser: Parser, data_nargs: str | None = None) -> None:
    parser.add_argument("data", metavar="DATA", nargs=data_nargs, help=DATA)
    _output(parser, "DIR")
    _reading(parser, "white")
    parser.add_argument("--seed", type=SEED, default=0, help="for the splits and for training (default: 0)")
    parser.add_argument("--max-labels", type=COUNT, metavar="N", help="learn from at most N training images")
    parser.add_argument("--img-size", type=SIDE, nargs="+", metavar="PX", help="a side, or height and width")


def _recipe(parser: Parser) -> None:
    parser.add_argument("--pretrained", action="store_true", help="start from the model's weights")
    parser.add_argument("--in-chans", type=int, choices=(1, 3), help="grey or RGB (default: the model's own)")
    parser.add_argument("--epochs", type=COUNT, metavar="N", help="default: 30, falling to 5 for large data sets")
    parser.add_argument("--batch-size", type=_number(int, 2), metavar="N", help="default: 64, or 32")
    parser.add_argument("--lr", type=_number(float, 1e-9), help="default: 3e-3, or 3e-4 from a million parameters")
    parser.add_argument("--flip", action="store_true", help="mirror images at random; wrong for most glyphs")


def _loop(parser: Parser) -> None:
    _recipe(parser)
    parser.add_argument("--shift", type=_number(int, 0), metavar="PX", help="random shifts (default: side / 12)")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 is faster where native")
    parser.add_argument("--optimizer", choices=("adamw", "muon"), default="adamw", help="default: adamw")


def _publishing(parser: Parser) -> None:
    parser.add_argument("--license", help="the licence of the weights (default: the parent's, or unknown)")
    parser.add_argument("--push", metavar="REPO", help="upload the folder to the Hub, privately")
    parser.add_argument("--public", action="store_true", help="with --push: make it public")


def _model_and_data(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.add_argument("--split", help="only this split of DATA")
    _reading(parser, "the model's")


def _model_kwargs(parser: Parser) -> None:
    parser.add_argument("--model-kwargs", nargs="+", default=[], metavar="KEY=VALUE", help="constructor arguments")


def make_parser() -> Parser:
    root = Parser(prog="timm-hybrids", description="Convolution-transformer hybrids for timm.")
    root.add_argument("--version", action="version", version=f"timm-hybrids {__version__}")
    commands = root.add_subparsers(metavar="COMMAND", required=True)

    def command(run: str, summary: str) -> Parser:
        parser = commands.add_parser(run.split(".")[1].strip("_"), help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")
        parser.set_defaults(run=run)
        return parser

    command("weights.list_", "models, weights, licences, and whether each can be had now")

    fit = command("learn.fit", "train on small images and write a Hub folder")
    fit.add_argument("--model", required=True, help=MODEL)
    for add in (_learning, _loop, _model_kwargs, _publishing):
        add(fit)

    predict = command("use.predict", "one row per image, and scores where DATA has labels")
    _model_and_data(predict)
    predict.add_argument("--format", choices=("table", "csv"), default="table")

    prepare = command("learn.prepare", "write DIR/train.yaml and images for timm's train.py -c")
    prepare.add_argument("--model", required=True, help=MODEL)
    for add in (_learning, _recipe, _model_kwargs):
        add(prepare)

    convert = command("weights.convert", "turn any checkpoint into a Hub folder")
    convert.add_argument("file", type=Path, metavar="FILE", help="a checkpoint, or a Hub folder")
    _output(convert, "DIR", required=False)
    convert.add_argument("--model", help="the architecture (default: read from the file)")
    convert.add_argument("--ema", action="store_true", help="take the EMA weights")
    convert.add_argument("--install", action="store_true", help="store a publisher's file for pretrained=True")
    convert.add_argument("--labels", metavar="FILE", help="a text file with one class name a line, or: imagenet")
    convert.add_argument("--img-size", type=SIDE, nargs="+", metavar="PX", help="the size that training used")
    convert.add_argument("--mean", type=float, nargs="+", help="one value, or one a channel")
    convert.add_argument("--std", type=float, nargs="+", help="one value, or one a channel")
    convert.add_argument("--crop-pct", type=_number(float, 0.1, 2))
    convert.add_argument("--crop-mode", choices=("center", "border", "squash"))
    convert.add_argument("--interpolation", choices=("bicubic", "bilinear", "nearest", "lanczos"))
    _model_kwargs(convert)
    _publishing(convert)

    check = command("use.check", "contract and domain-shift report")
    _model_and_data(check)
    check.add_argument("--false-alarm-rate", type=float, default=0.01, metavar="P", help="default: 0.01")
    check.add_argument("--fail-on-shift", action="store_true", help="exit with status 1 on a shift")
    check.add_argument("--plot", type=Path, metavar="PNG", help="draw the images' statistics beside the reference")
    _force(check)

    probe = command("learn.probe", "find the best adapter for the data and write a Hub folder")
    probe.add_argument("--model", required=True, help=f"the backbone: {MODEL}")
    for add in (_learning, _publishing):
        add(probe)

    export = command("use.export", "write a verified ONNX file")
    export.add_argument("model", metavar="MODEL", help=MODEL)
    _output(export, "FILE")
    export.add_argument("--precision", choices=("fp32", "int8"), default="fp32", help="int8 needs --data")
    export.add_argument("--data", metavar="DATA", help="images to calibrate on and to measure agreement with")
    export.add_argument(
        "--max-disagreement",
        type=_number(float, 0),
        default=0.015,
        metavar="P",
        help="the share of predictions that int8 may be expected to change (default: 0.015)",
    )
    export.add_argument("--normalize", action="store_true", help="build normalisation in: the input is 0..1")
    export.add_argument("--untrained", action="store_true", help="export random weights, for timing")

    sheet = command("study.sheet", "shapes and costs side by side")
    sheet.add_argument("models", nargs="*", metavar="MODEL", help=f"{MODEL}; NAME,KEY=VALUE sets arguments")
    sheet.add_argument("--input", type=SIDE, nargs=3, metavar=("C", "H", "W"), help="default: each model's own")
    sheet.add_argument("--latency", action="store_true", help="also time batch 1 on this machine")
    sheet.add_argument("--format", choices=("table", "markdown", "csv"), default="table")
    sheet.add_argument(
        "--patch", type=COUNT, nargs=3, metavar=("KERNEL", "STRIDE", "WIDTH"), help="size a bare patch embedding"
    )
    sheet.add_argument("--plot", type=Path, metavar="PNG", help="draw tokens and pairs against patch size")
    _force(sheet)

    compare = command("study.compare", "a controlled comparison with intervals")
    compare.add_argument(
        "--models", nargs="+", metavar="M", help="the first is the control; NAME,KEY=VALUE sets arguments"
    )
    compare.add_argument("--seeds", type=SEED, nargs="+", default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    compare.add_argument("--config", type=Path, metavar="YAML", help="defaults for DATA and these flags")
    _learning(compare, data_nargs="?")
    _loop(compare)

    inspect = command("study.inspect", "plot position embeddings and attention")
    _model_and_data(inspect)
    _output(inspect, "DIR")
    inspect.add_argument("--index", type=_number(int, 0), default=0, help="which image of DATA (default: 0)")

    glyphs = command("study.glyphs", "write the glyphs data set as images.npy and metadata.csv")
    _output(glyphs, "DIR")
    glyphs.add_argument("--seed", type=SEED, default=0)
    return root
