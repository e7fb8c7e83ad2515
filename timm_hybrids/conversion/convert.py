"""From a checkpoint in any known layout to a model, a Hub folder or the local store."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.layers import to_2tuple
from torch import nn

from ..contracts import Contract, Preprocessing
from ..errors import HybridsError
from ..files import check_output
from ..hub.folder import described, write_folder
from ..hub.resolve import config_of, create, open_model, timm_name
from ..models.builder import load_weights
from ..weights.checkpoint import Checkpoint, read_checkpoint
from ..weights.fetch import WEIGHTS, Weights, file_contract, store
from ..weights.provenance import origin_of
from ..weights.registry import records_of
from .identify import identify, stored_arguments, stored_size
from .train_run import Run, find_run, run_arguments, run_contract, run_labels


def _architecture(checkpoint: Checkpoint, path: Path, name: str | None, run: Run | None) -> str:
    if name:
        return timm_name(name)
    return timm_name(run["model"]) if run else identify(checkpoint.tensors, str(path))


def _build(checkpoint: Checkpoint, name: str, run: Run | None, args: Mapping[str, Any]) -> Any:
    cfg, _ = config_of(name)
    args = {**(run_arguments(run, cfg) if run else {}), **stored_arguments(checkpoint.tensors, cfg), **args}
    if "img_size" not in args and (size := stored_size(name, args, checkpoint.tensors)):
        args = {**args, "img_size": size}
    return create(name, **args)


def _open(
    path: Path, name: str | None, ema: bool, args: Mapping[str, Any], stated: Mapping[str, Any], want_labels: bool
) -> tuple[Any, str | None]:
    """The model with its origin recorded, and the name of the file's published layout."""
    if path.is_dir() or (path.name == WEIGHTS and path.with_name("config.json").is_file()):
        if name or ema or args or stated:
            raise HybridsError(f"{path} is a Hub folder, which states its own model and preprocessing; pass neither.")
        return open_model(path if path.is_dir() else path.parent), None
    checkpoint = read_checkpoint(path, ema=ema)
    run = find_run(checkpoint, path)
    model = _build(checkpoint, _architecture(checkpoint, path, name, run), run, args)
    loose = file_contract(checkpoint, model.pretrained_cfg, path)
    contract = replace(loose, num_classes=model.num_classes, labels=None) if not loose.labels else loose
    if run:
        labels = run_labels(run, path.parent, model.num_classes) if want_labels else None
        contract = replace(run_contract(run, model), labels=labels)
    known = contract.preprocessing.for_input(model.in_chans, args.get("img_size") and to_2tuple(args["img_size"]))
    if stated:
        for field in ("mean", "std"):
            if len(stated.get(field, "1")) not in (1, known.channels):
                raise HybridsError(f"--{field} needs 1 or {known.channels} values.")
        assumed = known.assumed and not {"mean", "std"} <= set(stated)
        known = replace(Preprocessing.from_cfg({**known.to_cfg(), **stated}), assumed=assumed)
    notes = (*contract.notes, f"Converted from the checkpoint's {'EMA' if ema else 'plain (not EMA)'} weights.")
    contract = replace(contract, preprocessing=known, source=f"{path.name} ({loose.checksum})", notes=notes)
    load_weights(model, Weights(checkpoint.tensors, contract), known.size)
    return model.eval(), checkpoint.layout


def load_checkpoint(
    file: str | os.PathLike[str], model: str | None = None, *, ema: bool = False, **model_args: Any
) -> nn.Module:
    """A model in eval mode from a checkpoint in any known layout.

    The architecture, classes, channels and size are read from the file; `model` and `model_args` settle the rest.
    """
    return _open(Path(file), model, ema, model_args, {}, want_labels=True)[0]


def _as_published(contract: Contract, layout: str | None) -> Contract:
    """The contract of the tag that the user says this file is, if its layout and shapes agree."""
    for record in records_of(contract.architecture):
        published = record.contract
        same = published.num_classes == contract.num_classes and published.preprocessing == replace(
            contract.preprocessing, assumed=False
        )
        if layout and record.layout == layout and same:
            note = f"Installed from {contract.source}, which is taken on trust to be the publisher's file."
            return replace(published, notes=(*published.notes, *contract.notes, note))
    raise HybridsError(
        f"--install is for the publishers' ImageNet files (CeiT's own, or EasyCV's EdgeViT), and this "
        f"{contract.architecture} checkpoint is none of them; use --out and load it as local-dir:DIR."
    )


def convert(
    file: Path,
    out: Path | None,
    *,
    model: str | None = None,
    ema: bool = False,
    install: bool = False,
    model_args: Mapping[str, Any] | None = None,
    stated: Mapping[str, Any] | None = None,
    labels: Sequence[str] | None = None,
    license: str | None = None,
    force: bool = False,
) -> tuple[Contract, list[Path]]:
    """Returns the contract and the folders written. `stated` holds preprocessing fields given by flag."""
    net, layout = _open(file, model, ema, model_args or {}, stated or {}, want_labels=labels is None)
    origin = origin_of(net)
    contract, native = origin.contract, config_of(origin.contract.architecture)[0]["input_size"][0]
    if contract.preprocessing.assumed and contract.preprocessing.channels != native:
        raise HybridsError(
            f"{file} takes {contract.preprocessing.channels} channel(s) and does not say how they were normalised; "
            "give --mean and --std."
        )
    if install:
        contract = _as_published(contract, layout)
    elif contract.preprocessing.assumed:
        warnings.warn(
            "The file states no preprocessing, so its family's is assumed; see --mean and --std.", stacklevel=2
        )
    contract = described(contract, labels, license=license)
    targets = [*([out] if out else []), *([store() / contract.name] if install else [])]
    for target in targets:
        check_output(target, force)
    for target in targets:
        contract = write_folder(net, target, contract, origin.reference, force=force)
    return contract, targets
