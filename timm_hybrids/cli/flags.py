"""Flags that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path

DATA = "class folders, images, a table, .npz, .npy, IDX files, or digits, fashion-mnist or glyphs"
MODEL = "a registry name, a Hub folder or hf-hub:REPO"
_GROUP = "the column whose groups stay together (default: scene_id etc.)"


def number(
    kind: type[int] | type[float], low: float, high: float = math.inf
) -> Callable[[str], float]:
    """A `type` for argparse that takes an int or a float from `low` up to, but not, `high`."""

    def parse(text: str) -> float:
        value = kind(text)
        if low <= value < high:
            return value
        upper_limit = f" and under {high:g}" if high < math.inf else ""
        raise ArgumentTypeError(f"{text} must be at least {low:g}{upper_limit}")

    parse.__name__ = kind.__name__  # argparse's message names it: "invalid int value".
    return parse


COUNT = number(int, 1)
SEED = number(int, 0, 2**32)
SIDE = number(int, 1, 4097)


def output(parser: ArgumentParser, what: str, required: bool = True) -> None:
    parser.add_argument(
        "--out", type=Path, required=required, metavar=what, help=f"the {what.lower()} to write"
    )
    force(parser)


def force(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace existing output")


def device(parser: ArgumentParser, default: str = "cpu") -> None:
    parser.add_argument(
        "--device",
        default=default,
        help="cpu, cuda, cuda:N, mps, or auto for the best there is (default: %(default)s)",
    )


def reading(parser: ArgumentParser, background: str, group_help: str | None = _GROUP) -> None:
    """How DATA is read. `background` describes the default; without its help, --group is absent."""
    if group_help:
        parser.add_argument("--group", metavar="COLUMN", help=group_help)
    parser.add_argument(
        "--label", metavar="COLUMN", help="the table's column of labels (default: label etc.)"
    )
    parser.add_argument(
        "--background", metavar="COLOUR", help=f"behind transparency (default: {background})"
    )


def learning(
    parser: ArgumentParser,
    data_nargs: str | None = None,
    seed_is_for: str = "the splits and for training",
) -> None:
    """DATA, --out, and what every command that learns from labels takes."""
    parser.add_argument("data", metavar="DATA", nargs=data_nargs, help=DATA)
    output(parser, "DIR")
    reading(parser, "white, unless that erases the images")
    parser.add_argument("--seed", type=SEED, default=0, help=f"for {seed_is_for} (default: 0)")
    parser.add_argument(
        "--max-labels", type=COUNT, metavar="N", help="learn from at most N training images"
    )
    parser.add_argument(
        "--img-size", type=SIDE, nargs="+", metavar="PX", help="a side, or height and width"
    )


def recipe(parser: ArgumentParser) -> None:
    """The settings of training that timm's train.py shares with our loop."""
    parser.add_argument(
        "--pretrained",
        action=BooleanOptionalAction,
        help="start from the model's weights, or from random ones",
    )
    parser.add_argument(
        "--in-chans", type=int, choices=(1, 3), help="grey or RGB (default: the model's own)"
    )
    parser.add_argument(
        "--epochs",
        type=COUNT,
        metavar="N",
        help="passes over the training images (default: by their number)",
    )
    parser.add_argument(
        "--batch-size", type=number(int, 2), metavar="N", help="default: by the data and the model"
    )
    parser.add_argument("--lr", type=number(float, 1e-9), help="default: by the data and the model")
    parser.add_argument(
        "--flip", action="store_true", help="mirror images at random; wrong for most glyphs"
    )


def loop(parser: ArgumentParser) -> None:
    """The flags of `recipe`, and those that only our own loop has."""
    recipe(parser)
    parser.add_argument(
        "--shift",
        type=number(int, 0),
        metavar="PX",
        help="the largest random shift (default: by the image size)",
    )
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 is faster where native"
    )
    parser.add_argument(
        "--optimizer",
        choices=("adamw", "muon"),
        default="adamw",
        help="default: adamw; muon for the default model on many labels",
    )


def publishing(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--license", help="the licence of the weights (default: none, if you trained them)"
    )
    parser.add_argument("--push", metavar="REPO", help="upload the folder to the Hub, privately")
    parser.add_argument("--public", action="store_true", help="with --push: make it public")


def false_alarm_rate(parser: ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--false-alarm-rate", type=float, default=0.01, metavar="P", help=f"{what} (default: 0.01)"
    )


def model_and_data(parser: ArgumentParser, group_help: str | None = _GROUP) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.add_argument("--split", help="only this split of DATA")
    reading(parser, "the model's", group_help)


def model_kwargs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model-kwargs", nargs="+", default=[], metavar="KEY=VALUE", help="constructor arguments"
    )
