"""What a checkpoint of timm's train.py says about its run."""

import argparse
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path, PureWindowsPath
from typing import Any

import timm
import yaml
from timm.data.readers.class_map import load_class_map

from ...contracts import (
    UNKNOWN,
    Contract,
    LabelType,
    Metric,
    Preprocessing,
    derive,
    parent_terms,
    share_of_images,
)
from ...data.dataset import label_name
from ...errors import HybridsError, first_line, option
from .. import resolve

# What `prepare` knows of the data and train.py's config has no key for.
PREPARED = "prepared.json"
_CONSTRUCTOR_ARGUMENTS = {"gp": "global_pool", "bn_eps": "bn_eps", "bn_momentum": "bn_momentum"}
_SCORES = {"top1": "top-1 accuracy", "top5": "top-5 accuracy"}
_SETTINGS = (
    *(
        "epochs",
        "batch_size",
        "grad_accum_steps",
        "opt",
        "lr",
        "weight_decay",
        "layer_decay",
        "clip_grad",
    ),
    *(
        "sched",
        "warmup_epochs",
        "smoothing",
        "drop",
        "drop_path",
        "no_aug",
        "scale",
        "hflip",
        "vflip",
    ),
    *("color_jitter", "aa", "reprob", "mixup", "cutmix", "model_ema", "amp", "seed"),
)
# What follows the slash of a `--dataset` that only says how to read `--data-dir`.
_GENERIC_READERS = (
    "",
    "folder",
    "image_folder",
    "imagefolder",
    "parquet",
    "arrow",
    "csv",
    "json",
    "webdataset",
)


@dataclass(frozen=True)
class Run:
    """train.py's arguments, the rest of its checkpoint, and the folder that holds that."""

    args: Mapping[str, Any]
    extras: Mapping[str, Any]
    folder: Path

    @property
    def _data_dir(self) -> str:
        return str(self.args.get("data_dir") or self.args.get("data") or "")

    @property
    def _named_data(self) -> str | None:
        """The data set that `--dataset` names. The folder is then a mere cache, and otherwise the data itself."""
        reader, _, name = str(self.args.get("dataset") or "").partition("/")
        if name.lower() in _GENERIC_READERS:
            return None
        on_hub = reader.lower() in ("hfds", "hfids") and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
        # PureWindowsPath splits at either kind of slash, whichever system the run was on.
        return name if on_hub and not Path(name).exists() else PureWindowsPath(name).name

    def _split(self, name: str) -> Any:
        """timm's reader of a split of class folders as they are now, or None if there are none to read."""
        root = self.prepared_images or Path(self._data_dir)
        if self.args.get("dataset") or root == Path() or not root.is_dir():
            return None
        with suppress(RuntimeError):  # It has no images.
            return timm.data.create_dataset("", str(root), name).reader
        return None

    @cached_property
    def prepared_images(self) -> Path | None:
        """The images, if `prepare` wrote them and they are still in their place or were moved with the run."""
        if not isinstance(self.args["class_map"], Mapping):
            return None
        places = (
            self.folder.resolve().parent.parent / PureWindowsPath(self._data_dir).name,
            Path(self._data_dir),
        )
        for images in places:
            with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
                config = yaml.safe_load((images.parent / "train.yaml").read_bytes())
                same = (
                    config["class_map"] == self.args["class_map"]
                    and config["data_dir"] == self._data_dir
                )
                if same and images.is_dir():
                    return images
        return None

    @cached_property
    def _facts(self) -> Mapping[str, Any]:
        facts = {
            "title": self._named_data or PureWindowsPath(self._data_dir).name or UNKNOWN,
            "terms": UNKNOWN,
            "background": "white",
            "label_type": "text",
        }
        if self.prepared_images:
            with suppress(OSError, ValueError, TypeError):  # Release 0.1 wrote none.
                facts |= json.loads((self.prepared_images.parent / PREPARED).read_bytes())
        return facts

    def model_arguments(self, cfg: Mapping[str, Any]) -> Mapping[str, Any]:
        args = dict(self.args.get("model_kwargs") or {})
        args |= {
            ours: self.args[flag]
            for flag, ours in _CONSTRUCTOR_ARGUMENTS.items()
            if self.args.get(flag)
        }
        size = tuple(
            timm.data.resolve_data_config(dict(self.args), pretrained_cfg=cfg)["input_size"][1:]
        )
        if cfg.get("fixed_input_size") and not args.get("dynamic_img_size"):
            args.setdefault("img_size", size)
        return args

    def _class_numbers(self) -> Mapping[str, int] | None:
        class_map, root = self.args["class_map"], Path(self._data_dir)
        if isinstance(class_map, Mapping):
            return class_map
        if class_map:
            places = (
                Path(class_map),
                root / class_map,
                self.folder / PureWindowsPath(class_map).name,
            )
            found = next(
                (place for place in places if place.is_file() and place.suffix == ".txt"), None
            )
            return load_class_map(str(found)) if found else None
        train = self._split(self.args.get("train_split", "train"))
        return train.class_to_idx if train else None

    def labels(self, classes: int) -> tuple[tuple[str, ...] | None, LabelType]:
        numbers = self._class_numbers()
        if (
            not numbers
            or max(numbers.values()) >= classes
            or (not self.args["class_map"] and len(numbers) != classes)
        ):
            warnings.warn(
                f"The run's class names cannot be recovered; give them with {option('labels')}.",
                stacklevel=2,
            )
            return None, "text"
        names = {number: label_name(str(name)) for name, number in numbers.items()}
        labels = tuple(names.get(number, f"unused output {number}") for number in range(classes))
        return labels, self._facts["label_type"] if len(names) == classes else "text"

    def _preprocessing(self, model: Any) -> Preprocessing:
        resolved = Preprocessing.from_cfg(
            timm.data.resolve_data_config(dict(self.args), model=model)
        )
        # train.py validates on a centre crop. A run that never crops had whole images, as `prepare` pads them.
        whole = resolved.crop_pct == 1 and list(self.args.get("scale") or ()) == [1, 1]
        crop_mode = "border" if whole else "center"
        facts, known = self._facts, replace(resolved.for_input(model.in_chans), crop_mode=crop_mode)
        levels = facts.get("levels") and tuple(facts["levels"])
        return replace(
            known, background=facts["background"], levels=levels, pixel_type=facts.get("pixel_type")
        )

    def _metrics(self, averaged: bool) -> tuple[Metric, ...]:
        """The checkpoint's score, if it is one of these weights: with EMA, train.py keeps the average's alone."""
        value, name = self.extras.get("metric"), _SCORES.get(self.args.get("eval_metric", "top1"))
        of_average = bool(self.args.get("model_ema")) and not self.args.get("model_ema_force_cpu")
        validated = self.args.get("val_split", "validation")
        if not (
            isinstance(value, Real)
            and 0 <= float(value) <= 100
            and name
            and validated
            and averaged == of_average
        ):
            return ()
        share, split = float(value) / 100, self._split(validated)
        if split and Path(split.root) in (self.prepared_images, Path(self._data_dir)):
            return ()  # timm found no such split, and scored the training images.
        images = len(split) if split else self.args.get("val_num_samples") or 0
        if (
            abs(share * images - round(share * images)) > 0.02
        ):  # These are not the images that were scored.
            images = 0
        return (
            share_of_images(
                name, share, f"{self._facts['title']}, validation in train.py", "reported", images
            ),
        )

    def _settings(self) -> tuple[tuple[str, str], ...]:
        """Under the names of train.py's flags. Those that are off are left out."""
        settings = [("trainer", "timm's train.py")]
        if isinstance(epoch := self.extras.get("epoch"), int):
            settings.append(("checkpoint", f"after epoch {epoch + 1}"))
        for name in _SETTINGS:
            if (value := self.args.get(name)) or (value == 0 and name in ("seed", "hflip")):
                words = (
                    value if isinstance(value, list | tuple) else ["on" if value is True else value]
                )
                settings.append((f"--{name.replace('_', '-')}", " ".join(map(str, words))))
        if (processes := self.args.get("world_size", 1)) != 1:
            settings.append(("processes", str(processes)))
        return tuple(settings)

    def _cautions(self) -> tuple[str, ...]:
        """Arguments that changed what the outputs mean, and that a Hub folder cannot state."""
        cautions = []
        if (mode := self.args.get("input_img_mode")) not in (None, "RGB", "L"):
            cautions.append(
                f"The run read its images in Pillow's mode {mode}, and this model will get RGB or grey."
            )
        if self.args.get("naflex_loader"):
            cautions.append(
                "The run kept each image's shape (NaFlex), and this model will get one fixed size."
            )
        if self.args.get("bce_loss"):
            cautions.append(
                "The run used binary cross-entropy, so a softmax of the outputs is no sound probability."
            )
        return tuple(cautions)

    def contract(self, model: Any, averaged: bool) -> Contract:
        """The preprocessing as train.py resolved it, the score, the settings and the parent's terms."""
        result = Contract(
            model.pretrained_cfg["architecture"],
            self._preprocessing(model),
            model.num_classes,
            status="trained",
            training_data=self._facts["title"],
            data_terms=self._facts["terms"],
            metrics=self._metrics(averaged),
            notes=self._cautions(),
            settings=self._settings(),
        )
        for caution in result.notes:
            warnings.warn(caution, stacklevel=2)
        start = self.args["model"]
        if (
            not self.args.get("pretrained")
            or self.args.get("pretrained_path")
            or self.args.get("initial_checkpoint")
        ):
            return result
        try:
            parent = resolve.contract(start)
        except HybridsError:
            warnings.warn(
                f"The run started from {start}, which is gone; its licence is unknown.",
                stacklevel=2,
            )
            return result
        child, notes = derive(parent), result.notes + parent_terms(parent)
        return replace(
            result, parent=child.parent, parent_license=child.parent_license, notes=notes
        )


def stored_args(extras: Mapping[str, Any]) -> Mapping[str, Any]:
    """The command-line arguments that a trainer stored beside the weights."""
    args = extras.get("args")
    if isinstance(args, argparse.Namespace):
        return vars(args)
    return args if isinstance(args, Mapping) else {}


def find_run(extras: Mapping[str, Any], path: Path) -> Run | None:
    """The arguments inside the file outrank an args.yaml beside it, which a later run may have replaced."""
    args, beside = stored_args(extras), path.with_name("args.yaml")
    if not args and "arch" in extras and beside.is_file():
        try:
            args = stored_args({"args": yaml.safe_load(beside.read_bytes())})
        except yaml.YAMLError as error:
            raise HybridsError(
                f"{beside} is not valid YAML ({first_line(error)}); fix or remove it."
            ) from error
    return Run(args, extras, path.parent) if "model" in args and "class_map" in args else None
