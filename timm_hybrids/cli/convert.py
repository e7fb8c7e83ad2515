"""The convert command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import HybridsError
from . import flags, options
from .output import Result, result

if TYPE_CHECKING:
    from ..hub.conversion.convert import Converted

SUMMARY = "turn any checkpoint into a Hub folder"
_PREPROCESSING = ("mean", "std", "crop_pct", "crop_mode", "interpolation")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=f"a checkpoint, {flags.MODEL}")
    flags.output(parser, "DIR", required=False)
    parser.add_argument("--model", help="the architecture (default: read from the file)")
    parser.add_argument("--ema", action="store_true", help="take the EMA weights")
    parser.add_argument(
        "--prefix",
        help="what the model's tensor names start with, if the file holds several models",
    )
    parser.add_argument(
        "--install",
        action="store_true",
        help="store a publisher's file, archive or folder for pretrained=True",
    )
    parser.add_argument(
        "--labels", metavar="FILE", help="a text file with one class name a line, or: imagenet"
    )
    parser.add_argument(
        "--img-size", type=flags.SIDE, nargs="+", metavar="PX", help="the size that training used"
    )
    parser.add_argument("--mean", type=float, nargs="+", help="one value, or one a channel")
    parser.add_argument("--std", type=float, nargs="+", help="one value, or one a channel")
    parser.add_argument("--crop-pct", type=flags.number(float, 0.1, 2))
    parser.add_argument("--crop-mode", choices=("center", "border", "squash"))
    parser.add_argument("--interpolation", choices=("bicubic", "bilinear", "nearest", "lanczos"))
    parser.add_argument(
        "--reference", metavar="DATA", help="images that it has not learnt, for shift warnings"
    )
    flags.device(parser)
    flags.model_kwargs(parser)
    flags.publishing(parser)


def _labels(source: str | None) -> list[str] | None:
    from ..data.dataset import nfc
    from ..weights.registry import imagenet_labels

    if source in (None, "imagenet"):
        return list(imagenet_labels().values()) if source else None
    try:
        lines = Path(str(source)).read_text(encoding="utf-8-sig").rstrip().split("\n")
    except UnicodeDecodeError as error:
        raise HybridsError(
            f"{source} is not UTF-8 text; save it as UTF-8, one class name a line."
        ) from error
    labels = [nfc(line.strip()) for line in lines]
    if "" in labels:
        raise HybridsError(
            f"{source}, line {labels.index('') + 1} is empty; give each output one name."
        )
    return labels


def _convert(args: Namespace) -> "list[Converted]":
    from ..data.reader import as_dataset
    from ..hub.conversion.convert import convert
    from ..hub.conversion.install import holds_several, install_all
    from ..hub.conversion.opening import Choices
    from ..training.settings import image_size

    model_args = options.keywords(args.model_kwargs)
    if size := image_size(args.img_size):
        model_args["img_size"] = size
    stated = {name: getattr(args, name) for name in _PREPROCESSING if getattr(args, name)}
    choices = Choices(args.model, args.ema, args.prefix, model_args, stated)
    if args.install and holds_several(Path(args.file)):
        if args.out or args.labels or args.license or args.reference:
            raise HybridsError(
                "--out, --labels, --license and --reference are for one checkpoint; name that file."
            )
        return install_all(Path(args.file), choices, args.force)
    converted = convert(
        args.file,
        args.out,
        choices,
        install=args.install,
        labels=_labels(args.labels),
        license=args.license,
        reference=as_dataset(args.reference) if args.reference else None,
        device=args.device,
        force=args.force,
        inputs=[Path(args.labels)] if args.labels else [],
    )
    return [converted]


def _as_it_is(args: Namespace) -> "Converted":
    """A Hub folder that is only to be pushed."""
    from ..contracts import read_contract
    from ..hub.conversion.convert import Converted
    from ..hub.paths import without_paths
    from ..hub.resolve import contract, open_model
    from ..weights.filenames import CONTRACT
    from ..weights.provenance import origin_of

    folder = Path(args.file)
    known = contract(folder)
    current = (folder / CONTRACT).is_file() and read_contract(folder / CONTRACT) == without_paths(
        known
    )
    restated = any(
        getattr(args, name)
        for name in ("labels", "license", "reference", "img_size", *_PREPROCESSING)
    )
    if restated or not current:
        raise HybridsError(f"{folder} must be rewritten before it is pushed; add --out DIR.")
    return Converted(known, (folder,), origin_of(open_model(folder)).reference)


def _summary(converted: "Converted") -> str:
    from ..hub.conversion.convert import flags_images

    known = converted.contract
    partial = "a reference for `check` alone" if converted.reference else "no shift reference"
    return (
        f"{known.name}: {known.num_classes} classes, input {'×'.join(map(str, known.preprocessing.input_size))}, "
        f"labels {'known' if known.labels else 'unknown'}, licence {known.license}, "
        f"{'with a shift reference' if flags_images(converted.reference) else partial}"
    )


def run(args: Namespace) -> Result:
    writes = args.out or args.install
    if not (writes or (args.push and Path(args.file).is_dir())) or (args.push and args.install):
        raise HybridsError("Give --out DIR (with --push if you like), or --install.")
    options.check_push(args)
    done = _convert(args) if writes else [_as_it_is(args)]
    folder, lines = done[0].folders[0], []
    for converted in done:
        lines += [_summary(converted), *(f"wrote {place}" for place in converted.folders if writes)]
    fields = {"out": str(folder), "contract": done[0].contract.to_dict()}
    installed = (
        {"installed": [converted.contract.name for converted in done]} if args.install else {}
    )
    return result(fields | installed, *lines, *options.push(args, folder))
