"""What a checkpoint of timm's train.py says about its run."""

import argparse
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from pathlib import Path, PureWindowsPath
from typing import Any

import timm
import yaml
from timm.data.readers.class_map import load_class_map
from timm.data.readers.reader_image_folder import ReaderImageFolder

from ...contracts import (
    UNKNOWN,
    Contract,
    LabelType,
    Metric,
    PixelType,
    Preprocessing,
    share_of_images,
)
from ...data.dataset import label_name
from ...errors import HybridsError, first_line, option
from ...weights.lineage import derive, parent_terms
from ...weights.timm_types import PretrainedCfg, TimmModel
from .. import resolve

# The file in which `prepare` leaves the `DataFacts`.
PREPARED = "prepared.json"

_ARGUMENT_OF_FLAG = {"gp": "global_pool", "bn_eps": "bn_eps", "bn_momentum": "bn_momentum"}
_METRIC_NAMES = {"top1": "top-1 accuracy", "top5": "top-5 accuracy"}
_REPORTED_FLAGS = (
    "epochs",
    "batch_size",
    "grad_accum_steps",
    "opt",
    "lr",
    "weight_decay",
    "layer_decay",
    "clip_grad",
    "sched",
    "warmup_epochs",
    "smoothing",
    "drop",
    "drop_path",
    "no_aug",
    "scale",
    "hflip",
    "vflip",
    "color_jitter",
    "aa",
    "reprob",
    "mixup",
    "cutmix",
    "model_ema",
    "amp",
    "seed",
)
_REPORTED_AT_ZERO = ("seed", "hflip")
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
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class DataFacts:
    """What `prepare` knows of the data, and train.py's config has no key for."""

    title: str
    terms: str = UNKNOWN
    background: str = "white"
    label_type: LabelType = "text"
    levels: Sequence[float] | None = None
    pixel_type: PixelType | None = None


def _last_name(path: str) -> str:
    """PureWindowsPath splits at either kind of slash, whichever system the run was on."""
    return PureWindowsPath(path).name


def _as_typed(value: object) -> str:
    """A flag's value as the card shows it."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "on" if value is True else str(value)


@dataclass(frozen=True)
class TrainRun:
    """train.py's arguments, the rest of its checkpoint, and the folder that holds that."""

    args: Mapping[str, Any]
    extras: Mapping[str, object]
    folder: Path

    def model_arguments(self, cfg: PretrainedCfg) -> dict[str, object]:
        """The constructor arguments that the run's flags stand for."""
        model_args = dict(self.args.get("model_kwargs") or {})
        for flag, name in _ARGUMENT_OF_FLAG.items():
            if self.args.get(flag):
                model_args[name] = self.args[flag]
        data_config = timm.data.resolve_data_config(dict(self.args), pretrained_cfg=cfg)
        if cfg.get("fixed_input_size") and not model_args.get("dynamic_img_size"):
            model_args.setdefault("img_size", tuple(data_config["input_size"][1:]))
        return model_args

    def contract(self, model: TimmModel, averaged: bool) -> Contract:
        """The preprocessing as train.py resolved it, the score, settings and parent's terms."""
        cautions = self._cautions()
        contract = Contract(
            architecture=model.pretrained_cfg["architecture"],
            preprocessing=self._preprocessing(model),
            num_classes=model.num_classes,
            status="trained",
            training_data=self._facts.title,
            data_terms=self._facts.terms,
            metrics=self._metrics(averaged),
            notes=cautions,
            settings=self._settings(),
        )
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        parent = self._parent()
        if parent is None:
            return contract
        lineage = derive(parent)
        return replace(
            contract,
            parent=lineage.parent,
            parent_license=lineage.parent_license,
            notes=cautions + parent_terms(parent),
        )

    def labels(self, classes: int) -> tuple[tuple[str, ...] | None, LabelType]:
        """The name of each of the model's outputs, if they can be recovered."""
        number_of_name = self._class_numbers() or {}
        fit_the_head = bool(number_of_name) and max(number_of_name.values()) < classes
        # A class map may leave outputs unused. Too few folders are no longer the run's.
        are_complete = self.args["class_map"] or len(number_of_name) == classes
        if not (fit_the_head and are_complete):
            warnings.warn(
                f"The run's class names cannot be recovered; give them with {option('labels')}.",
                stacklevel=2,
            )
            return None, "text"
        names = {number: label_name(str(name)) for name, number in number_of_name.items()}
        labels = tuple(names.get(number, f"unused output {number}") for number in range(classes))
        label_type = self._facts.label_type if len(names) == classes else "text"
        return labels, label_type

    @property
    def foreign_image_mode(self) -> str | None:
        """Pillow's mode in which the run read its images, unless that was RGB or grey."""
        mode = self.args.get("input_img_mode")
        return None if mode in ("RGB", "L") else mode

    @cached_property
    def prepared_images(self) -> Path | None:
        """The images that `prepare` wrote, if they were moved with the run or are still there."""
        if not isinstance(self.args["class_map"], Mapping):
            return None
        moved = self.folder.resolve().parent.parent / _last_name(self._data_dir)
        for images in (moved, Path(self._data_dir)):
            if self._was_prepared_in(images.parent) and images.is_dir():
                return images
        return None

    def _was_prepared_in(self, folder: Path) -> bool:
        try:
            config = yaml.safe_load((folder / "train.yaml").read_bytes())
            same_classes = config["class_map"] == self.args["class_map"]
            return same_classes and config["data_dir"] == self._data_dir
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            return False

    @property
    def _data_dir(self) -> str:
        return str(self.args.get("data_dir") or self.args.get("data") or "")

    @property
    def _dataset_name(self) -> str | None:
        """The data set that `--dataset` names. `--data-dir` is then a mere cache."""
        reader, _, name = str(self.args.get("dataset") or "").partition("/")
        if name.lower() in _GENERIC_READERS:
            return None
        is_repository = reader.lower() in ("hfds", "hfids") and _HUB_REPOSITORY.fullmatch(name)
        if is_repository and not Path(name).exists():
            return name
        return _last_name(name)

    @cached_property
    def _facts(self) -> DataFacts:
        facts = DataFacts(title=self._dataset_name or _last_name(self._data_dir) or UNKNOWN)
        if self.prepared_images is None:
            return facts
        with suppress(OSError, ValueError, TypeError):  # Release 0.1 wrote none.
            stored = json.loads((self.prepared_images.parent / PREPARED).read_bytes())
            names = [field.name for field in fields(DataFacts) if field.name in stored]
            facts = replace(facts, **{name: stored[name] for name in names})
        return facts

    def _split_reader(self, split: str) -> ReaderImageFolder | None:
        """timm's reader of a split's class folders as they are now; None if there are none."""
        root = self.prepared_images or Path(self._data_dir)
        if self.args.get("dataset") or root == Path() or not root.is_dir():
            return None
        try:
            return timm.data.create_dataset("", str(root), split).reader
        except RuntimeError:  # It has no images.
            return None

    def _class_numbers(self) -> Mapping[str, int] | None:
        class_map = self.args["class_map"]
        if isinstance(class_map, Mapping):
            return class_map
        if not class_map:
            reader = self._split_reader(self.args.get("train_split", "train"))
            return reader.class_to_idx if reader else None
        places = (
            Path(class_map),
            Path(self._data_dir, class_map),
            self.folder / _last_name(class_map),
        )
        for file in places:
            if file.is_file() and file.suffix == ".txt":  # timm would unpickle the other kind.
                return load_class_map(str(file))
        return None

    def _preprocessing(self, model: TimmModel) -> Preprocessing:
        data_config = timm.data.resolve_data_config(dict(self.args), model=model)
        preprocessing = Preprocessing.from_cfg(data_config).for_input(model.in_chans)
        # train.py validates on a centre crop. A run that never crops had images that were padded.
        never_crops = preprocessing.crop_pct == 1 and list(self.args.get("scale") or ()) == [1, 1]
        levels = self._facts.levels
        return replace(
            preprocessing,
            crop_mode="border" if never_crops else "center",
            background=self._facts.background,
            levels=(levels[0], levels[1]) if levels else None,
            levels_last=bool(levels) and self._facts.pixel_type == "8-bit",
            pixel_type=self._facts.pixel_type,
        )

    def _score(self, averaged: bool) -> float | None:
        """The stored score as a share, if it is of these weights. With EMA it is the average's."""
        percent = self.extras.get("metric")
        if not isinstance(percent, Real) or not 0 <= float(percent) <= 100:
            return None
        is_of_average = self.args.get("model_ema") and not self.args.get("model_ema_force_cpu")
        return float(percent) / 100 if averaged == bool(is_of_average) else None

    def _metrics(self, averaged: bool) -> tuple[Metric, ...]:
        score = self._score(averaged)
        name = _METRIC_NAMES.get(self.args.get("eval_metric", "top1"))
        split = self.args.get("val_split", "validation")
        if score is None or not name or not split:
            return ()
        reader = self._split_reader(split)
        if reader and Path(reader.root) in (self.prepared_images, Path(self._data_dir)):
            return ()  # timm found no such split, and scored the training images.

        images = len(reader) if reader else self.args.get("val_num_samples") or 0
        correct = score * images
        if abs(correct - round(correct)) > 0.02:  # So these are not the images that were scored.
            images = 0
        data = f"{self._facts.title}, validation in train.py"
        return (share_of_images(name, score, data, "reported", images),)

    def _settings(self) -> tuple[tuple[str, str], ...]:
        """Under the names of train.py's flags. Those that are off are left out."""
        settings = [("trainer", "timm's train.py")]
        epoch = self.extras.get("epoch")
        if isinstance(epoch, int):
            settings.append(("checkpoint", f"after epoch {epoch + 1}"))
        for name in _REPORTED_FLAGS:
            value = self.args.get(name)
            if value or (value == 0 and name in _REPORTED_AT_ZERO):
                settings.append((f"--{name.replace('_', '-')}", _as_typed(value)))
        processes = self.args.get("world_size", 1)
        if processes != 1:
            settings.append(("processes", str(processes)))
        return tuple(settings)

    def _cautions(self) -> tuple[str, ...]:
        """Arguments that changed what the outputs mean, and that a Hub folder cannot state."""
        cautions = []
        if self.foreign_image_mode:
            cautions.append(
                f"The run read its images in Pillow's mode {self.foreign_image_mode}, "
                "and this model will get RGB or grey."
            )
        if self.args.get("naflex_loader"):
            cautions.append(
                "The run kept each image's shape (NaFlex), and this model will get one fixed size."
            )
        if self.args.get("bce_loss"):
            cautions.append(
                "The run used binary cross-entropy, "
                "so a softmax of the outputs is no sound probability."
            )
        return tuple(cautions)

    def _parent(self) -> Contract | None:
        """The contract of the pretrained weights that the run started from, if they are known."""
        started_from_file = self.args.get("pretrained_path") or self.args.get("initial_checkpoint")
        if not self.args.get("pretrained") or started_from_file:
            return None
        name = self.args["model"]
        try:
            return resolve.contract(name)
        except HybridsError:
            warnings.warn(
                f"The run started from {name}, which is gone; its licence is unknown.", stacklevel=3
            )
            return None


def stored_args(extras: Mapping[str, object]) -> Mapping[str, Any]:
    """The command-line arguments that a trainer stored beside the weights."""
    args = extras.get("args")
    if isinstance(args, argparse.Namespace):
        return vars(args)
    return args if isinstance(args, Mapping) else {}


def _args_in_yaml(file: Path) -> Mapping[str, Any]:
    try:
        args = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise HybridsError(
            f"{file} is not valid YAML ({first_line(error)}); fix or remove it."
        ) from error
    return args if isinstance(args, Mapping) else {}


def find_run(extras: Mapping[str, object], checkpoint: Path) -> TrainRun | None:
    """The run of train.py that wrote a checkpoint, if one did."""
    args = stored_args(extras)
    # args.yaml comes second, since a later run may have replaced it.
    args_file = checkpoint.with_name("args.yaml")
    if not args and "arch" in extras and args_file.is_file():
        args = _args_in_yaml(args_file)
    if "model" in args and "class_map" in args:
        return TrainRun(args=args, extras=extras, folder=checkpoint.parent)
    return None
