"""The convert command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import HybridsError
from . import flags, options
from .output import Result, result

SUMMARY = "turn any checkpoint into a Hub folder"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a checkpoint, or a Hub folder")
    flags.output(parser, "DIR", required=False)
    parser.add_argument("--model", help="the architecture (default: read from the file)")
    parser.add_argument("--ema", action="store_true", help="take the EMA weights")
    parser.add_argument("--install", action="store_true", help="store a publisher's file for pretrained=True")
    parser.add_argument("--labels", metavar="FILE", help="a text file with one class name a line, or: imagenet")
    parser.add_argument("--img-size", type=flags.SIDE, nargs="+", metavar="PX", help="the size that training used")
    parser.add_argument("--mean", type=float, nargs="+", help="one value, or one a channel")
    parser.add_argument("--std", type=float, nargs="+", help="one value, or one a channel")
    parser.add_argument("--crop-pct", type=flags.number(float, 0.1, 2))
    parser.add_argument("--crop-mode", choices=("center", "border", "squash"))
    parser.add_argument("--interpolation", choices=("bicubic", "bilinear", "nearest", "lanczos"))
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
        raise HybridsError(f"{source} is not UTF-8 text; save it as UTF-8, one class name a line.") from error
    labels = [nfc(line.strip()) for line in lines]
    if "" in labels:
        raise HybridsError(f"{source}, line {labels.index('') + 1} is empty; give each output one name.")
    return labels


def run(args: Namespace) -> Result:
    from ..conversion.convert import convert as convert_file
    from ..hub.resolve import contract

    if not (args.out or args.install or (args.push and args.file.is_dir())) or (args.push and args.install):
        raise HybridsError("Give --out DIR (with --push if you like), or --install.")
    if not (args.out or args.install):
        if args.labels or args.license or not (args.file / "contract.json").is_file():
            raise HybridsError(f"{args.file} must be rewritten before it is pushed; add --out DIR.")
        known, folders = contract(args.file), [args.file]
    else:
        fields = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
        size = options.size(args.img_size)
        known, folders = convert_file(
            args.file,
            args.out,
            model=args.model,
            ema=args.ema,
            install=args.install,
            model_args=options.keywords(args.model_kwargs) | ({"img_size": size} if size else {}),
            stated={name: getattr(args, name) for name in fields if getattr(args, name)},
            labels=_labels(args.labels),
            license=args.license,
            force=args.force,
        )
    lines = [
        f"{known.name}: {known.num_classes} classes, input {'×'.join(map(str, known.preprocessing.input_size))}, "
        f"labels {'known' if known.labels else 'unknown'}, licence {known.license}",
        *(f"wrote {folder}" for folder in folders if folder != args.file),
        *options.push(args, folders[0]),
    ]
    return result({"out": str(folders[0]), "contract": known.to_dict()}, *lines)
