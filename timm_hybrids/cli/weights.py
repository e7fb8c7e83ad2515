"""list and convert."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from ..conversion.convert import convert as convert_file
from ..data.dataset import nfc
from ..errors import HybridsError
from ..hub.resolve import contract
from ..models import ARCHITECTURES
from ..weights.fetch import WEIGHTS, download_path, local_folder
from ..weights.registry import Record, imagenet_labels, records_of
from . import options
from .output import Result, result, table


def _availability(record: Record | None) -> tuple[bool, str]:
    """Whether the weights are on this machine, and how to get them."""
    if record is None:
        return False, "no weights"
    if local_folder(record):
        return True, "shipped" if record.folder else "installed"
    if record.graft:
        cached = isinstance(try_to_load_from_cache(f"timm/{record.graft}", WEIGHTS), str)
        return cached, "cached" if cached else "downloads from the Hub"
    if record.url:
        cached = download_path(record.url).is_file()
        return cached, "cached" if cached else "downloads (link untested)"
    return False, "by hand, then convert --install"


def list_(args: Namespace) -> Result:
    rows: list[dict[str, Any]] = []
    for architecture in ARCHITECTURES:
        for record in records_of(architecture) or (None,):
            known = record.summary if record else contract(architecture)
            available, how = _availability(record)
            rows.append(
                {
                    "model": architecture,
                    "tag": known.tag,
                    "input": known.preprocessing.input_size,
                    "training_data": known.training_data if record else None,
                    "license": known.license if record else None,
                    "available": available,
                    "availability": how,
                }
            )
    cells = [
        (row["model"], row["tag"] or "", "×".join(map(str, row["input"])), row["license"] or "", row["availability"])
        for row in rows
    ]
    return result(rows, table(("model", "tag", "input", "licence", "weights"), cells))


def _labels(source: str | None) -> list[str] | None:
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


def convert(args: Namespace) -> Result:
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
