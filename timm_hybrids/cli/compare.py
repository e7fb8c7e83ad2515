"""The compare command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import HybridsError, first_line
from . import flags, options
from .output import Result, result, table

SUMMARY = "a controlled comparison with intervals"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--models", nargs="+", metavar="M", help="the first is the control; NAME,KEY=VALUE sets arguments"
    )
    parser.add_argument("--seeds", type=flags.SEED, nargs="+", default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    parser.add_argument("--config", type=Path, metavar="YAML", help="defaults for DATA and these flags")
    flags.learning(parser, data_nargs="?")
    flags.loop(parser)


def _config_flags(path: Path) -> tuple[str | None, list[str]]:
    """A config's DATA, and its other keys as flags, so that the parser checks them like any others."""
    import yaml

    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # Every value stays text.
    except yaml.YAMLError as error:
        raise HybridsError(f"{path} is not valid YAML: {first_line(error)}") from error
    if not isinstance(config, dict):
        raise HybridsError(f"{path} must map flag names to values, such as `epochs: 10`.")
    data, words = config.pop("data", None), []
    for key, value in config.items():
        flag = "--" + key.replace("_", "-")
        if not value:
            raise HybridsError(f"{path}: {key} has no value; give one or remove the line.")
        if key in ("flip", "pretrained") and str(value).lower() in ("true", "yes", "false", "no"):
            words += [flag] * (value.lower() in ("true", "yes"))
        else:
            words += [flag, *map(str, value if isinstance(value, list) else [value])]
    return data and str(data), words


def run(args: Namespace) -> Result:
    from ..studies.compare import compare as run_comparison
    from ..studies.report import accuracy_table, difference_table
    from .parser import make_parser

    if args.config:
        source, words = _config_flags(args.config)
        try:
            defaults = make_parser().parse_args(["compare", *words, "--out", str(args.out)])
        except HybridsError as error:
            raise HybridsError(f"{args.config}: {error}") from error
        typed = {word.partition("=")[0] for word in args.argv}
        for name, value in vars(defaults).items():
            if name != "data" and "--" + name.replace("_", "-") not in typed:
                setattr(args, name, value)
        args.data = args.data or source
    if not args.data or not args.models:
        raise HybridsError("compare needs DATA and --models, on the command line or in --config.")
    report = run_comparison(
        options.data(args),
        [(spec, options.choice(args, *options.name_and_keywords(spec))) for spec in args.models],
        args.out,
        options.recipe(args),
        args.seeds,
        split_seed=args.seed,
        max_labels=args.max_labels,
        force=args.force,
    )
    return result(
        report, table(*accuracy_table(report)), "", table(*difference_table(report)), f"wrote {args.out}/report.md"
    )
