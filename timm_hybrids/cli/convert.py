"""The convert command."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import HybridsError
from . import flags, options
from .output import Result, result

if TYPE_CHECKING:
    from ..hub.conversion.convert import Converted
    from ..hub.conversion.opening import ReadingOptions

SUMMARY = "turn any checkpoint into a Hub folder"
_PREPROCESSING_FLAGS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
_READING_FLAGS = ("model", "ema", "prefix", "model_kwargs", "img_size", *_PREPROCESSING_FLAGS)
_DESCRIBING_FLAGS = ("labels", "license", "reference")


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


def _any_given(args: Namespace, names: tuple[str, ...]) -> bool:
    return any(getattr(args, name) for name in names)


def _describes_model(args: Namespace) -> bool:
    """Whether a flag adds to one model's folder. --device is for making its shift reference."""
    return _any_given(args, _DESCRIBING_FLAGS) or args.device != "cpu"


def _labels(source: str | None) -> list[str] | None:
    from ..data.dataset import nfc
    from ..weights.registry import imagenet_labels

    if source is None:
        return None
    if source == "imagenet":
        return list(imagenet_labels().values())
    try:
        text = Path(source).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HybridsError(
            f"{source} is not UTF-8 text; save it as UTF-8, one class name a line."
        ) from error
    labels = [nfc(line.strip()) for line in text.rstrip().split("\n")]
    if "" in labels:
        line_number = labels.index("") + 1
        raise HybridsError(f"{source}, line {line_number} is empty; give each output one name.")
    return labels


def _reading_options(args: Namespace) -> ReadingOptions:
    from ..api.keywords import image_size
    from ..hub.conversion.opening import ReadingOptions

    model_args = options.keywords(args.model_kwargs)
    if args.img_size:
        if "img_size" in model_args:
            raise HybridsError("Give the size with --img-size or with --model-kwargs, not both.")
        model_args["img_size"] = image_size(args.img_size)
    data_config = {
        name: getattr(args, name) for name in _PREPROCESSING_FLAGS if getattr(args, name)
    }
    return ReadingOptions(
        model=args.model,
        ema=args.ema,
        prefix=args.prefix,
        model_args=model_args,
        data_config=data_config,
    )


def _convert(args: Namespace) -> list[Converted]:
    from ..data.reader import as_dataset
    from ..hub.conversion.convert import convert
    from ..hub.conversion.install import holds_several, install_all

    reading = _reading_options(args)
    if args.install and holds_several(Path(args.file)):
        if args.out or _describes_model(args):
            raise HybridsError(
                "--out, --labels, --license, --reference and --device are for one checkpoint; "
                "name that file."
            )
        return install_all(Path(args.file), reading, args.force)
    converted = convert(
        args.file,
        args.out,
        reading,
        install=args.install,
        labels=_labels(args.labels),
        license=args.license,
        reference=as_dataset(args.reference) if args.reference else None,
        device=args.device,
        force=args.force,
        inputs=[Path(args.labels)] if args.labels else [],
    )
    return [converted]


def _folder_to_push(args: Namespace) -> Converted:
    """A Hub folder that is pushed as it is, so it must be current and name no path."""
    from ..hub.conversion.convert import Converted
    from ..hub.paths import without_paths
    from ..hub.resolve import contract, open_model
    from ..weights.contract_file import read_contract
    from ..weights.filenames import CONTRACT
    from ..weights.provenance import origin_of

    folder = Path(args.file)
    current = contract(folder)
    stored = read_contract(folder / CONTRACT) if (folder / CONTRACT).is_file() else None
    is_changed = _any_given(args, _READING_FLAGS) or _describes_model(args)
    if is_changed or stored != without_paths(current):
        raise HybridsError(f"{folder} must be rewritten before it is pushed; add --out DIR.")
    reference = origin_of(open_model(folder)).reference
    return Converted(contract=current, folders=(folder,), reference=reference)


def _summary(converted: Converted) -> str:
    from ..hub.conversion.convert import flags_images

    if flags_images(converted.reference):
        reference = "with a shift reference"
    elif converted.reference:
        reference = "a reference for `check` alone"
    else:
        reference = "no shift reference"
    contract = converted.contract
    input_size = "×".join(map(str, contract.preprocessing.input_size))
    labels = "known" if contract.labels else "unknown"
    return (
        f"{contract.name}: {contract.num_classes} classes, input {input_size}, labels {labels}, "
        f"licence {contract.license}, {reference}"
    )


def run(args: Namespace) -> Result:
    writes = args.out or args.install
    pushes_folder = args.push and Path(args.file).is_dir()
    if not (writes or pushes_folder) or (args.push and args.install):
        raise HybridsError("Give --out DIR (with --push if you like), or --install.")
    options.check_push(args)
    models = _convert(args) if writes else [_folder_to_push(args)]

    lines = []
    for converted in models:
        lines.append(_summary(converted))
        if writes:
            lines += [f"wrote {folder}" for folder in converted.folders]
    folder = models[0].folders[0]
    lines += options.push(args, folder)

    document: dict[str, object] = {"out": str(folder), "contract": models[0].contract.to_dict()}
    if args.install:
        document["installed"] = [converted.contract.name for converted in models]
    return result(document, *lines)
