"""From a checkpoint in any known layout to a model with its contract."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from timm.layers import to_2tuple
from torch import nn

from ...contracts import Contract, Preprocessing
from ...errors import HybridsError, option, some
from ...inference.process import torch_defaults
from ...models import ARCHITECTURES
from ...models.builder import load_weights
from ...weights.alterations import layer_names, replaced_head
from ...weights.checkpoint import load_file, parts_of
from ...weights.filenames import CONFIG, WEIGHT_SUFFIXES, WEIGHTS
from ...weights.find import file_contract
from ...weights.folders import Folder, Weights
from ...weights.lineage import with_labels, with_preprocessing
from ...weights.state_dicts import Checkpoint, unwrap
from ...weights.timm_types import TimmModel
from ..resolve import create, model_sources, open_model, pretrained_cfg_of, timm_name
from .identify import architecture_of, arguments_in_shapes, size_in_shapes
from .train_run import TrainRun, find_run

# Arguments of `timm.create_model` that name other weights than the checkpoint's.
_OTHER_WEIGHTS = ("pretrained", "checkpoint_path")


@dataclass(frozen=True)
class ReadingOptions:
    """What the user settles because the file cannot. `data_config` holds timm's fields."""

    model: str | None = None
    ema: bool = False
    prefix: str | None = None
    model_args: Mapping[str, object] = field(default_factory=dict)
    data_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        unusable = [name for name in _OTHER_WEIGHTS if self.model_args.get(name)]
        if unusable:
            raise HybridsError(
                f"{some(unusable)} has no effect, since the file gives the weights; leave it out."
            )


@dataclass(frozen=True)
class Opened:
    """A model with its origin recorded, and the files that it was read from."""

    model: TimmModel
    sources: tuple[Path, ...]
    checkpoint: Checkpoint | None = None
    run: TrainRun | None = None


def _first_convs(name: str | None) -> list[str]:
    """The first layer of the named model, or of each of ours."""
    layers: set[str] = set()
    for architecture in [name] if name else ARCHITECTURES:
        layers.update(layer_names(pretrained_cfg_of(architecture), "first_conv")[:1])
    return sorted(layers)


def _constructor_args(
    checkpoint: Checkpoint, name: str, run: TrainRun | None, given: Mapping[str, object]
) -> dict[str, object]:
    """The user's outrank those that the shapes show, which outrank the run's."""
    cfg = pretrained_cfg_of(name)
    cause = replaced_head(checkpoint.tensors, cfg)
    if cause and "num_classes" not in given:
        raise HybridsError(
            f"{cause}; retrain with its own classifier, or drop the head with num_classes=0."
        )
    args = run.model_arguments(cfg) if run else {}
    args.update(arguments_in_shapes(checkpoint.tensors, cfg))
    args.update(given)
    if "img_size" not in args:
        size = size_in_shapes(name, args, checkpoint.tensors)
        if size:
            args["img_size"] = size
    return args


def _with_data_config(
    preprocessing: Preprocessing, data_config: Mapping[str, Any]
) -> Preprocessing:
    for name in ("mean", "std"):
        if name in data_config and len(data_config[name]) not in (1, preprocessing.channels):
            raise HybridsError(f"{option(name)} needs 1 or {preprocessing.channels} values.")
    return preprocessing.with_cfg(data_config)


def _run_contract(
    run: TrainRun,
    model: TimmModel,
    checkpoint: Checkpoint,
    reading: ReadingOptions,
    want_labels: bool,
) -> Contract:
    contract = run.contract(model, checkpoint.averaged)
    if want_labels:
        labels, label_type = run.labels(model.num_classes)
        contract = with_labels(contract, labels, label_type)
    if reading.model_args:  # The run scored the model that it built itself.
        contract = replace(contract, metrics=())
    return contract


def _open_file(path: Path, reading: ReadingOptions, want_labels: bool) -> Opened:
    stored = load_file(path)
    run = find_run(stored.extras, path)
    name = reading.model or (run.args["model"] if run else None)
    if name:
        name = timm_name(name)
    checkpoint = unwrap(
        stored.content,
        str(path),
        first_convs=_first_convs(name),
        ema=reading.ema,
        prefix=reading.prefix,
    )
    checkpoint = replace(checkpoint, extras=stored.extras)

    name = name or architecture_of(checkpoint.tensors, str(path))
    args = _constructor_args(checkpoint, name, run, reading.model_args)
    model = create(name, **args)

    contract = file_contract(checkpoint, model.pretrained_cfg, path)
    source = f"{path.name} ({contract.checksum})"
    if run:
        contract = _run_contract(run, model, checkpoint, reading, want_labels)
    elif not contract.labels:
        contract = replace(contract, num_classes=model.num_classes)

    size = to_2tuple(args["img_size"]) if args.get("img_size") else None
    preprocessing = contract.preprocessing.for_input(model.in_chans, size)
    contract = with_preprocessing(contract, _with_data_config(preprocessing, reading.data_config))
    kind = "EMA or averaged" if checkpoint.averaged else "plain (not EMA)"
    note = f"Converted from the checkpoint's {kind} weights."
    contract = replace(contract, source=source, notes=(*contract.notes, note))

    load_weights(model, Weights(checkpoint.tensors, contract), contract.preprocessing.size)
    return Opened(model.eval(), sources=(path, *parts_of(path)), checkpoint=checkpoint, run=run)


def _is_model_name(source: str) -> bool:
    if Path(source).exists():
        return False
    if source.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return True
    return timm.is_model(source.partition(".")[0]) and not source.endswith(WEIGHT_SUFFIXES)


def _whole_model(source: str | Path) -> str | Path | None:
    """The name or Hub folder that `source` stands for; None if it is a mere checkpoint."""
    if isinstance(source, str) and _is_model_name(source):
        return source
    path = Path(source)
    folder = path.parent if path.name == WEIGHTS else path
    return folder if path.exists() and (folder / CONFIG).is_file() else None


def open_checkpoint(
    source: str | Path, reading: ReadingOptions, want_labels: bool = True
) -> Opened:
    """`source` is a checkpoint, a folder that holds one, a Hub folder, or, as text, a name."""
    whole_model = _whole_model(source)
    if whole_model is not None:
        if reading != ReadingOptions():
            raise HybridsError(f"{source} states its own model and preprocessing; pass neither.")
        return Opened(open_model(whole_model), sources=model_sources(whole_model))
    path = Path(source)
    if path.is_dir():
        path = Folder({"file": path}).weights_file
    return _open_file(path, reading, want_labels)


def load_checkpoint(
    file: str | os.PathLike[str],
    model: str | None = None,
    *,
    ema: bool = False,
    prefix: str | None = None,
    **model_args: Any,
) -> nn.Module:
    """A model in eval mode from a checkpoint in any known layout.

    The architecture, classes, channels and size are read from the file.

    Args:
        file: The checkpoint, pickled or safetensors, whole or in shards; or a Hub folder.
        model: The architecture, where the tensors match none of this package's.
        ema: Take the exponential moving average of the weights instead of the plain ones.
        prefix: What the model's tensor names start with, such as "student.", if the file holds
            several models.
        **model_args: Constructor arguments that shapes cannot show, such as `num_heads` or a
            rectangular `img_size`.

    Example:
        >>> import timm, torch
        >>> torch.save(timm.create_model("ceit_nano_24", pretrained=True).state_dict(), "mine.pth")
        >>> load_checkpoint("mine.pth").num_classes
        10
    """
    reading = ReadingOptions(model=model, ema=ema, prefix=prefix, model_args=model_args)
    with torch_defaults():
        return open_checkpoint(Path(file), reading).model
