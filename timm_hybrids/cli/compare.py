"""The compare command."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import cast

from ..errors import HybridsError, some
from . import flags, options
from .output import Result, result, say, table

SUMMARY = "a controlled comparison with intervals"
_SWITCHES, _LISTS = (
    ("--flip", "--pretrained", "--force", "--json"),
    ("--models", "--seeds", "--img-size"),
)
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="M",
        help="the first is the control; NAME,KEY=VALUE sets arguments",
    )
    parser.add_argument(
        "--seeds", type=flags.SEED, nargs="+", default=[0, 1, 2], metavar="N", help="default: 0 1 2"
    )
    parser.add_argument(
        "--config", type=Path, metavar="YAML", help="defaults for DATA and these flags"
    )
    flags.learning(parser, data_nargs="?")
    flags.loop(parser)
    flags.device(parser, "auto")


def _switch(path: Path, key: str, value: object) -> bool:
    if str(value).lower() not in _TRUTH:
        raise HybridsError(f"{path}: {key} is {value}, but it must be true or false.")
    return _TRUTH[str(value).lower()]


def _config_flags(path: Path) -> tuple[str | None, list[str]]:
    """A config's DATA, and its other keys as flags, so that the parser checks them like any others."""
    import yaml

    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # Every value stays text.
    except (yaml.YAMLError, RecursionError) as error:
        raise HybridsError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise HybridsError(f"{path} must map flag names to values, such as `epochs: 10`.")
    pairs = cast(
        yaml.MappingNode, yaml.compose(path.read_bytes())
    ).value  # Loading keeps only a key's last value.
    keys = Counter(key.value.replace("_", "-") for key, _ in pairs)
    if twice := [key for key, count in keys.items() if count > 1]:
        raise HybridsError(f"{path} gives {some(twice)} more than once; keep one.")
    words = []
    for key, value in config.items():
        flag, values = "--" + key.replace("_", "-"), value if isinstance(value, list) else [value]
        if not value:
            raise HybridsError(f"{path}: {key} has no value; give one or remove the line.")
        if flag in ("--config", "--help", "--no-pretrained"):
            raise HybridsError(f"{path}: {key} has no meaning in a config; remove the line.")
        if flag in _SWITCHES:
            words += [flag] if _switch(path, key, value) else []
        elif not all(isinstance(one, str) and not one.startswith("--") for one in values):
            raise HybridsError(
                f"{path}: {key} must be a value as its flag takes it, or a list of such values."
            )
        elif len(values) > 1 and flag not in _LISTS:
            raise HybridsError(f"{path}: {key} takes one value, not {len(values)}.")
        elif key != "data":
            words += [flag, *values]
    source = config.get("data")
    return source[0] if isinstance(source, list) else source, words


def _apply_config(args: Namespace) -> None:
    """Parses the config's flags and then the typed ones, so that the later, typed ones win."""
    from .parser import make_parser

    source, words = _config_flags(args.config)
    try:
        # --out ends any list of values, which would otherwise take in DATA.
        both = make_parser().parse_args(["compare", *words, f"--out={args.out}", *args.argv[1:]])
    except HybridsError as error:
        raise HybridsError(f"{args.config}: {error}") from error
    vars(args).update(vars(both), data=args.data or source)


def run(args: Namespace) -> Result:
    from ..studies.compare import compare
    from ..studies.report import accuracy_table, difference_table

    if args.config:
        _apply_config(args)
    if not args.data or not args.models:
        raise HybridsError("compare needs DATA and --models, on the command line or in --config.")
    args.pretrained = bool(args.pretrained)  # All models start alike, by default at random.
    choices = [
        (spec, options.choice(args, *options.name_and_keywords(spec))) for spec in args.models
    ]
    report = options.call(compare, args, options.data(args), choices, options.recipe(args), log=say)
    accuracies, differences = table(*accuracy_table(report)), table(*difference_table(report))
    return result(report, accuracies, "", differences, f"wrote {args.out}/report.md")
