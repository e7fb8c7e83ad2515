"""What a checkpoint of timm's train.py says about its run."""

import argparse
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import yaml
from timm.data.readers.class_map import load_class_map
from timm.data.readers.reader_image_folder import find_images_and_targets

from ..contracts import UNKNOWN, Contract, Preprocessing, derive, parent_terms
from ..data.dataset import label_name
from ..errors import HybridsError, first_line
from ..hub.resolve import contract
from ..weights.checkpoint import Checkpoint

Run = Mapping[str, Any]


def find_run(checkpoint: Checkpoint, path: Path) -> Run | None:
    """The arguments inside the file outrank an args.yaml beside it, which a later run may have replaced."""
    args = checkpoint.extras.get("args")
    args = vars(args) if isinstance(args, argparse.Namespace) else args
    beside = path.with_name("args.yaml")
    if args is None and "arch" in checkpoint.extras and beside.is_file():
        try:
            args = yaml.safe_load(beside.read_bytes())
        except yaml.YAMLError as error:
            raise HybridsError(f"{beside} is not valid YAML ({first_line(error)}); mend or remove it.") from error
    return args if isinstance(args, Mapping) and "model" in args and "class_map" in args else None


def run_arguments(run: Run, cfg: Mapping[str, Any]) -> dict[str, Any]:
    args = dict(run.get("model_kwargs") or {})
    size = tuple(timm.data.resolve_data_config(dict(run), pretrained_cfg=cfg)["input_size"][1:])
    if cfg.get("fixed_input_size") and not args.get("dynamic_img_size"):
        args.setdefault("img_size", size)
    return args | {"global_pool": run["gp"]} if run.get("gp") else args


def _class_numbers(run: Run, folder: Path) -> Mapping[str, int] | None:
    class_map, root = run["class_map"], Path(run.get("data_dir") or run.get("data") or "")
    if isinstance(class_map, Mapping):
        return class_map
    if class_map:
        places = (Path(class_map), root / class_map, folder / Path(class_map).name)
        found = next((place for place in places if place.is_file() and place.suffix == ".txt"), None)
        return load_class_map(str(found)) if found else None
    train = root / run.get("train_split", "train")
    if root == Path() or not root.is_dir() or run.get("dataset"):
        return None
    return find_images_and_targets(str(train if train.is_dir() else root))[1]


def run_labels(run: Run, folder: Path, classes: int) -> tuple[str, ...] | None:
    numbers = _class_numbers(run, folder)
    if not numbers or max(numbers.values()) >= classes or (not run["class_map"] and len(numbers) != classes):
        warnings.warn("The run's class names cannot be recovered; give them with --labels.", stacklevel=2)
        return None
    names = {number: label_name(str(name)) for name, number in numbers.items()}
    return tuple(names.get(number, f"unused output {number}") for number in range(classes))


def run_contract(run: Run, model: Any) -> Contract:
    """The preprocessing as train.py resolved it, and the licence of the weights that it started from."""
    resolved = Preprocessing.from_cfg(timm.data.resolve_data_config(dict(run), model=model))
    # train.py validates on a centre crop. A run that never crops had whole images, as `prepare` pads them.
    whole = resolved.crop_pct == 1 and list(run.get("scale") or ()) == [1, 1]
    preprocessing = replace(resolved.for_input(model.in_chans), crop_mode="border" if whole else "center")
    result = Contract(model.pretrained_cfg["architecture"], preprocessing, model.num_classes, status="trained")
    if run.get("pretrained") and not run.get("pretrained_path"):
        try:
            parent = derive(contract(run["model"]))
            result = replace(result, parent=parent.parent, license=parent.license, notes=parent_terms(parent))
        except HybridsError:
            warnings.warn(f"The run started from {run['model']}, which is gone; its licence is unknown.", stacklevel=2)
    return replace(result, training_data=Path(run.get("data_dir") or "").name or UNKNOWN)
