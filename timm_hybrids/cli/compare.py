"""The compare command."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import cast

from ..errors import HybridsError, some
from . import flags, options
from .output import Result, result, say, table

SUMMARY = "a controlled comparison with intervals"

_SWITCHES = ("--flip", "--pretrained", "--force")
_LISTS = ("--models", "--seeds", "--img-size")
_ONLY_TYPED = ("--out", "--json")
_MEANINGLESS = ("--config", "--help", "--no-pretrained")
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
    flags.learning(parser, data_nargs="?", seed_is_for="the splits")
    flags.loop(parser)
    flags.device(parser, "auto")


def _read_config(path: Path) -> dict[str, object]:
    """Every value stays text, for the parser to read as it reads a flag's."""
    import yaml

    content = path.read_bytes()
    try:
        config = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise HybridsError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise HybridsError(f"{path} must map flag names to values, such as `epochs: 10`.")
    # Loading keeps only the last value of a key, so repeats are looked for in the parse tree.
    tree = cast(yaml.MappingNode, yaml.compose(content, yaml.BaseLoader))
    counts = Counter(key.value.replace("_", "-") for key, _ in tree.value)
    repeated = [key for key, count in counts.items() if count > 1]
    if repeated:
        raise HybridsError(f"{path} gives {some(repeated)} more than once; keep one.")
    return config


def _is_on(path: Path, key: str, value: object) -> bool:
    word = str(value).lower()
    if word not in _TRUTH:
        raise HybridsError(f"{path}: {key} is {value}, but it must be true or false.")
    return _TRUTH[word]


def _is_value(word: object) -> bool:
    return isinstance(word, str) and not word.startswith("--") and word != "-h"


def _as_words(path: Path, key: str, value: object) -> list[str]:
    """One entry of a config, as it would be typed."""
    flag = "--" + key.replace("_", "-")
    if not value:
        raise HybridsError(f"{path}: {key} has no value; give one or remove the line.")
    if flag in _MEANINGLESS or not key.replace("-", "_").isidentifier():
        raise HybridsError(f"{path}: {key} has no meaning in a config; remove the line.")
    if flag in _ONLY_TYPED:
        raise HybridsError(f"{path}: remove {key}, and give {flag} on the command line.")
    if flag in _SWITCHES:
        return [flag] if _is_on(path, key, value) else []
    values = value if isinstance(value, list) else [value]
    if not all(_is_value(word) for word in values):
        raise HybridsError(
            f"{path}: {key} must be a value as its flag takes it, or a list of such values."
        )
    if len(values) > 1 and flag not in _LISTS:
        raise HybridsError(f"{path}: {key} takes one value, not {len(values)}.")
    return [flag, *values]


def _apply_config(args: Namespace) -> None:
    """Parses the config's flags and then the typed ones, so that the later, typed ones win."""
    from .parser import make_parser

    data = args.data
    config_words = []
    for key, value in _read_config(args.config).items():
        words = _as_words(args.config, key, value)
        if key == "data":
            data = data or words[1]
        else:
            config_words += words
    # --out ends any list of values, which would otherwise take in DATA.
    command = ["compare", *config_words, f"--out={args.out}", *args.argv[1:]]
    try:
        merged = make_parser().parse_args(command)
    except HybridsError as error:
        raise HybridsError(f"{args.config}: {error}") from error
    vars(args).update(vars(merged), data=data)


def run(args: Namespace) -> Result:
    from ..studies.compare import compare
    from ..studies.report import accuracy_table, difference_table

    if args.config:
        _apply_config(args)
    if not args.data or not args.models:
        raise HybridsError("compare needs DATA and --models, on the command line or in --config.")
    args.pretrained = bool(args.pretrained)  # All models start alike, by default at random.
    choices = []
    for spec in args.models:
        name, model_args = options.name_and_keywords(spec)
        choices.append((spec, options.choice(args, name, model_args)))
    report = options.call(compare, args, options.data(args), choices, options.recipe(args), log=say)
    accuracies = table(*accuracy_table(report))
    differences = table(*difference_table(report))
    return result(report, accuracies, "", differences, f"wrote {args.out}/report.md")
