"""The inspect command."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from ..errors import HybridsError
from . import flags, options
from .output import Result, result

SUMMARY = "plot position embeddings and attention"


def add_flags(parser: ArgumentParser) -> None:
    flags.model_and_data(parser)
    flags.output(parser, "DIR")
    parser.add_argument("--index", type=flags.number(int, 0), default=0, help="which image of DATA (default: 0)")


def run(args: Namespace) -> Result:
    from .. import plots
    from ..data.preprocess import decode
    from ..files import check_output, staged_folder
    from ..hub.resolve import open_model, require_weights
    from ..studies.inside import pictures

    check_output(args.out, args.force)
    data, model = options.data(args), open_model(args.model)
    known, rows = require_weights(model).preprocessing, options.rows(data, args.split)
    if args.index >= len(rows):
        raise HybridsError(f"--index {args.index} is past the last of {len(rows)} images.")
    known = replace(known, background=options.background(args) or known.background)
    drawn = pictures(model, decode(data, [rows[args.index]], known)[0], known)
    if not drawn:
        raise HybridsError(f"{args.model} has no position embedding or attention that inspect can draw.")
    with staged_folder(
        args.out, args.force, stale=("attention.png", "layer_attention.png", "position_similarity.png")
    ) as folder:
        for name, canvas in drawn.items():
            plots.write(canvas, folder / name)
    files = [str(args.out / name) for name in drawn]
    return result({"files": files}, *(f"wrote {file}" for file in files))
