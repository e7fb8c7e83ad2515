"""From a checkpoint in any known layout to a model with its contract."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from ...contracts import Contract, Preprocessing, with_labels, with_preprocessing
from ...errors import HybridsError, option
from ...inference.process import torch_defaults
from ...models import ARCHITECTURES
from ...models.builder import load_weights
from ...models.skeleton import shapes_only
from ...weights.alterations import layer_names, mismatch, replaced_head
from ...weights.checkpoint import load_file, parts_of
from ...weights.filenames import CONFIG, WEIGHT_SUFFIXES, WEIGHTS
from ...weights.find import file_contract
from ...weights.folders import Folder, Weights
from ...weights.load_state import head_weight, input_weight, square_side
from ...weights.state_dicts import Checkpoint, unwrap
from ..resolve import create, model_sources, open_model, pretrained_cfg_of, timm_name
from .train_run import Run, find_run

# With this share of their tensors in common, a checkpoint is taken for an altered form of an architecture.
_NEAR = 0.6


@dataclass(frozen=True)
class Choices:
    """What the user settles because the file cannot. `stated` holds fields of timm's data config."""

    model: str | None = None
    ema: bool = False
    prefix: str | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    stated: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Opened:
    """A model with its origin recorded, and the files that it was read from."""

    model: Any
    sources: tuple[Path, ...]
    checkpoint: Checkpoint | None = None
    run: Run | None = None


def _first_convs(name: str | None) -> set[str]:
    """The first layer of the named model, or of each of ours."""
    names = [name] if name else ARCHITECTURES
    return {
        layer for one in names for layer in layer_names(pretrained_cfg_of(one), "first_conv")[:1]
    }


def _stored_arguments(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> dict[str, int]:
    head, first = head_weight(tensors, cfg), input_weight(tensors, cfg)
    channels = {"in_chans": first.shape[1]} if first is not None and first.ndim == 4 else {}
    return {"num_classes": 0 if head is None else len(head), **channels}


def _shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {
        (key, value.shape)
        for key, value in tensors.items()
        if not key.endswith(("_tracked", "pos_embed"))
    }


def _skeleton(name: str, args: Mapping[str, Any]) -> Any:
    with shapes_only():
        return create(name, **args)


def _stored_size(
    name: str, args: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[int, int] | None:
    """The image size that the position embedding was made for, if it is not the architecture's own."""
    if "pos_embed" not in tensors or tensors["pos_embed"].ndim != 3:
        return None
    model = _skeleton(name, args)
    if (
        getattr(model, "pos_embed", None) is None
        or model.pos_embed.shape[1] == tensors["pos_embed"].shape[1]
    ):
        return None
    count = tensors["pos_embed"].shape[1] - model.pos_embed.shape[1] + model.patch_embed.num_patches
    return (square_side(count) * model.patch_embed.feat_ratio(),) * 2


def _identify(tensors: Mapping[str, Tensor], origin: str) -> str:
    stored, ranks, states = _shapes(tensors), {}, {}
    for name in ARCHITECTURES:
        cfg = pretrained_cfg_of(name)
        if input_weight(tensors, cfg) is not None:
            own = states[name] = _skeleton(name, _stored_arguments(tensors, cfg)).state_dict()
            same_grid = (
                "pos_embed" in tensors.keys() & own.keys()
                and own["pos_embed"].shape == tensors["pos_embed"].shape
            )
            ranks[name] = (len(stored & _shapes(own)) / len(stored | _shapes(own)), same_grid)
    nearest = max(ranks, key=ranks.__getitem__, default=None)
    if nearest is None or ranks[nearest][0] < _NEAR:
        raise HybridsError(
            f"The tensors of {origin} match no architecture of timm_hybrids; name one with {option('model')} "
            "(timm's own count too) to load them or to see which keys differ."
        )
    if ranks[nearest][0] < 1:
        raise HybridsError(
            f"{origin} is nearly a {nearest}. {mismatch(states[nearest], tensors)} If it was built with other "
            f"arguments, give {option('model')} and those."
        )
    return nearest


def _build(
    checkpoint: Checkpoint, name: str, run: Run | None, given: Mapping[str, Any]
) -> tuple[Any, Any]:
    """The model, and the image size that it was built for unless that is its own."""
    cfg = pretrained_cfg_of(name)
    if "num_classes" not in given and (cause := replaced_head(checkpoint.tensors, cfg)):
        raise HybridsError(
            f"{cause}; retrain with its own classifier, or drop the head with num_classes=0."
        )
    args = {
        **(run.model_arguments(cfg) if run else {}),
        **_stored_arguments(checkpoint.tensors, cfg),
        **given,
    }
    if "img_size" not in args and (size := _stored_size(name, args, checkpoint.tensors)):
        args["img_size"] = size
    return create(name, **args), args.get("img_size") and to_2tuple(args["img_size"])


def _as_stated(
    contract: Contract, preprocessing: Preprocessing, stated: Mapping[str, Any]
) -> Contract:
    for name in ("mean", "std"):
        if name in stated and len(stated[name]) not in (1, preprocessing.channels):
            raise HybridsError(f"{option(name)} needs 1 or {preprocessing.channels} values.")
    return with_preprocessing(contract, preprocessing.with_cfg(stated))


def _open_file(path: Path, choices: Choices, want_labels: bool) -> Opened:
    stored, extras = load_file(path)
    run = find_run(extras, path)
    name = timm_name(named) if (named := choices.model or (run and run.args["model"])) else None
    checkpoint = unwrap(
        stored, str(path), first_convs=_first_convs(name), ema=choices.ema, prefix=choices.prefix
    )
    checkpoint = replace(checkpoint, extras=extras)
    model, size = _build(
        checkpoint, name or _identify(checkpoint.tensors, str(path)), run, choices.model_args
    )

    contract = file_contract(checkpoint, model.pretrained_cfg, path)
    source = f"{path.name} ({contract.checksum})"
    if run:
        contract = run.contract(model, checkpoint.averaged)
        if want_labels:
            contract = with_labels(contract, *run.labels(model.num_classes))
        if choices.model_args:  # The run scored the model that it built itself.
            contract = replace(contract, metrics=())
    elif not contract.labels:
        contract = replace(contract, num_classes=model.num_classes)
    contract = _as_stated(
        contract, contract.preprocessing.for_input(model.in_chans, size), choices.stated
    )
    note = f"Converted from the checkpoint's {'EMA or averaged' if checkpoint.averaged else 'plain (not EMA)'} weights."
    contract = replace(contract, source=source, notes=(*contract.notes, note))
    load_weights(model, Weights(checkpoint.tensors, contract), contract.preprocessing.size)
    return Opened(model.eval(), (path, *parts_of(path)), checkpoint, run)


def _is_name(source: str) -> bool:
    registered = timm.is_model(source.partition(".")[0]) and not source.endswith(WEIGHT_SUFFIXES)
    return not Path(source).exists() and (
        registered or source.startswith(("hf-hub:", "hf_hub:", "local-dir:"))
    )


def open_checkpoint(source: str | Path, choices: Choices, want_labels: bool = True) -> Opened:
    """`source` is a checkpoint, a folder that holds one, a Hub folder, or as text the name of a model."""
    path = Path(source)
    folder = path.parent if path.name == WEIGHTS else path
    named = isinstance(source, str) and _is_name(source)
    if named or ((folder / CONFIG).is_file() and path.exists()):
        if choices != Choices():
            raise HybridsError(f"{source} states its own model and preprocessing; pass neither.")
        return Opened(
            open_model(source if named else folder), model_sources(source if named else folder)
        )
    return _open_file(
        Folder({"file": path}).weights_file if path.is_dir() else path, choices, want_labels
    )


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
        prefix: What the model's tensor names start with, such as "student.", if the file holds several models.
        **model_args: Constructor arguments that shapes cannot show, such as `num_heads` or a rectangular `img_size`.

    Example:
        >>> import timm, torch
        >>> torch.save(timm.create_model("ceit_nano_24", pretrained=True).state_dict(), "mine.pth")
        >>> load_checkpoint("mine.pth").num_classes
        10
    """
    with torch_defaults():
        return open_checkpoint(Path(file), Choices(model, ema, prefix, model_args)).model
