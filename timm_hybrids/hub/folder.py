"""The one way to write a Hub folder."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from ..contracts import CFG_FIELDS, Contract
from ..errors import HybridsError
from ..files import Inputs, staged_folder
from ..inference.run import logits, relative_error, sample_images
from ..models.folding import is_fused
from ..weights.checkpoint import require_finite, sha256
from ..weights.filenames import CONTRACT, FOLDER, REFERENCE, WEIGHTS
from ..weights.provenance import bare, origin_of, sync_cfg
from .cards import card
from .push import upload
from .resolve import open_model

Extras = Mapping[str, Callable[[Path], object]]


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    packed = {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    path.write_bytes(safetensors.torch.save(packed, {"format": "pt"}))


def _config(model: Any, contract: Contract) -> dict[str, Any]:
    cfg = timm.models.filter_pretrained_cfg(model.pretrained_cfg, remove_source=True)
    for outdated in ("state_dict", "label_descriptions", "label_offset", "test_input_size", "test_crop_pct", "tag"):
        cfg.pop(outdated, None)
    sync_cfg(cfg, contract)
    cfg |= {"custom_load": False, **({"tag": contract.tag} if contract.tag else {})}
    args = timm.models.get_model_args(model)
    args.pop("num_classes", None)  # transformers passes its own.
    config = {"architecture": cfg.pop("architecture"), "num_classes": contract.num_classes}
    if labels := cfg.pop("label_names", None):
        config["label_names"] = labels
    elif timm.data.infer_imagenet_subset(config):  # Or transformers would call these outputs ImageNet's classes.
        config["label_names"] = [f"LABEL_{index}" for index in range(contract.num_classes)]
    return config | {"num_features": model.num_features, "model_args": args, "pretrained_cfg": cfg}


def _verify(folder: Path, model: nn.Module, contract: Contract) -> None:
    images = sample_images(contract.preprocessing)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            reloaded = open_model(folder)
            error = relative_error(*(logits(one, images, contract.preprocessing) for one in (reloaded, model)))
    except HybridsError as failure:
        raise HybridsError(f"Nothing was saved: the model does not reload from its arguments. {failure}") from failure
    if error > 1e-4:
        raise HybridsError(
            f"Nothing was saved: the reloaded model's outputs differ by {error:.2g}. "
            "A layer was replaced by hand, or the outputs are not finite."
        )


def write_folder(
    model: nn.Module,
    out: Path,
    contract: Contract,
    reference: Mapping[str, Tensor] | None = None,
    *,
    force: bool = False,
    extras: Extras | None = None,
    inputs: Inputs = (),
) -> Contract:
    """Write aside, reload and compare, then move into place. `extras` maps more file names to their writers."""
    if is_fused(model):
        raise HybridsError("A fused or optimized model is for inference only; save the model that it was made from.")
    if not hasattr(model, "num_features"):
        raise HybridsError("A features_only model has no Hub form; save the whole model, or its state dict.")
    require_finite(model.state_dict())
    model, extras = deepcopy(model).to("cpu", torch.float32), extras or {}
    with staged_folder(out, force, FOLDER, inputs=inputs) as folder:
        write_tensors(folder / WEIGHTS, model.state_dict())
        contract = replace(contract, checksum=sha256(folder / WEIGHTS))
        try:
            write_json(folder / "config.json", _config(model, contract))
        except TypeError as error:
            raise HybridsError(f"A constructor argument cannot be saved ({error}); give layers by name.") from error
        write_json(folder / CONTRACT, contract.to_dict())
        if reference:
            write_tensors(folder / REFERENCE, reference)
        for name, write in extras.items():
            write(folder / name)
        card(contract, "local-dir:.", pictures=[name for name in extras if name.endswith(".png")]).save(
            folder / "README.md"
        )
        _verify(folder, model, contract)
    return contract


def described(contract: Contract, labels: Sequence[str] | None = None, **facts: str | None) -> Contract:
    """The contract with what a user states about it."""
    if labels is not None:
        if isinstance(labels, str) or len(set(labels)) != len(labels):
            raise HybridsError("labels must be a list of distinct names, one for each output.")
        contract = replace(contract, labels=tuple(map(str, labels)), label_type="text")
    stated: dict[str, Any] = {name: value for name, value in facts.items() if value}
    return replace(contract, **stated)


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    labels: Sequence[str] | None = None,
    license: str | None = None,
    training_data: str | None = None,
    data_config: Mapping[str, Any] | None = None,
    force: bool = False,
    push: str | None = None,
    private: bool = True,
) -> Path:
    """Write a Hub folder with its card and contract, and upload it to the repository `push` if given.

    `data_config` states the preprocessing that training used, in timm's fields, where it is not the model's own.
    """
    origin = origin_of(model)
    if data_config:
        if strays := sorted(set(data_config) - set(CFG_FIELDS)):
            raise HybridsError(f"data_config has no field {strays[0]}; its fields are {', '.join(CFG_FIELDS)}.")
        origin = origin.with_preprocessing(origin.contract.preprocessing.with_cfg(data_config))
    contract = described(origin.contract, labels, license=license, training_data=training_data)
    write_folder(bare(model), Path(folder), contract, origin.reference, force=force)
    if push:
        upload(Path(folder), push, private)
    return Path(folder)
