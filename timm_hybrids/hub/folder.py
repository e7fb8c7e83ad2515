"""The one way to write a Hub folder."""

import io
import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from ..contracts import CFG_FIELDS, Contract
from ..data.memory import Images
from ..data.reader import as_dataset
from ..errors import HybridsError, quiet_loading
from ..inference.process import torch_defaults
from ..inference.run import logits, relative_error, sample_images
from ..models.builder import TAKES_RGB
from ..models.folding import is_fused
from ..output.files import Inputs, check_output, staged_folder
from ..weights.alterations import replaced_head, require_plain
from ..weights.checkpoint import sha256
from ..weights.configs import placeholder_labels, sync_cfg, travelling_copy
from ..weights.filenames import (
    CARD,
    CONFIG,
    CONTRACT,
    GITIGNORE,
    LEARNT,
    PICTURES,
    REFERENCE,
    TRAINING_IMAGES,
    WEIGHTS,
)
from ..weights.fingerprints import fingerprint_of
from ..weights.provenance import origin_of
from ..weights.state_dicts import require_finite
from .cards import card
from .layout import FOLDER
from .paths import without_paths
from .push import check_push, upload
from .resolve import ModelLike, as_model, is_ours, model_sources, open_model
from .statements import Labels, described, reference_of

Extras = Mapping[str, Callable[[Path], object]]
# Fields of a `pretrained_cfg` that describe the weights which the model started from.
_OUTDATED = (
    *("state_dict", "hf_hub_filename", "tag"),
    *("label_descriptions", "label_offset", "test_input_size", "test_crop_pct"),
)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    packed = {
        key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()
    }
    path.write_bytes(safetensors.torch.save(packed, {"format": "pt"}))


def _write_config(path: Path, model: Any, contract: Contract) -> None:
    cfg = timm.models.filter_pretrained_cfg(model.pretrained_cfg, remove_source=True)
    for outdated in _OUTDATED:
        cfg.pop(outdated, None)
    sync_cfg(cfg, contract)
    cfg["custom_load"] = False
    if contract.tag:
        cfg["tag"] = contract.tag
    args = timm.models.get_model_args(model)
    args.pop("num_classes", None)  # transformers passes its own.
    if is_ours(cfg["architecture"]) and contract.preprocessing.channels == 1:
        args[TAKES_RGB] = True
    config = {"architecture": cfg.pop("architecture"), "num_classes": contract.num_classes}
    if labels := cfg.pop("label_names", None):
        config["label_names"] = labels
    elif timm.data.infer_imagenet_subset(
        config
    ):  # Or transformers would call these outputs ImageNet's classes.
        config["label_names"] = placeholder_labels(contract.num_classes)
    config |= {"num_features": model.num_features, "model_args": args, "pretrained_cfg": cfg}
    try:
        write_json(
            path, config | travelling_copy(contract, fingerprint_of(model.state_dict(), cfg))
        )
    except TypeError as error:
        raise HybridsError(
            f"A constructor argument cannot be saved ({error}); give layers by name."
        ) from error


def _require_savable(model: Any) -> None:
    if is_fused(model):
        raise HybridsError(
            "A fused or optimized model is for inference only; save the model that it was made from."
        )
    if not hasattr(model, "num_features"):
        raise HybridsError(
            "A features_only model has no Hub form; save the whole model, or its state dict."
        )
    state = model.state_dict()
    require_plain(state)
    require_finite(state)
    if cause := replaced_head(state, model.pretrained_cfg):
        raise HybridsError(
            f"{cause}; use reset_classifier for a head that can be saved, or save the state dict."
        )


def _verify(folder: Path, model: nn.Module, contract: Contract) -> None:
    images = sample_images(contract.preprocessing)
    try:
        with quiet_loading():
            reloaded = open_model(folder)
            error = relative_error(
                *(logits(one, images, contract.preprocessing) for one in (reloaded, model))
            )
    except HybridsError as failure:
        raise HybridsError(
            f"Nothing was saved: the model does not reload from its arguments. {failure}"
        ) from failure
    if error > 1e-4:
        raise HybridsError(
            f"Nothing was saved: the reloaded model's outputs differ by {error:.2g}. "
            "A layer was replaced by hand, or the outputs are not finite."
        )


def _ignore_training_images(gitignore: Path) -> None:
    """Adds a line, so that a user's own rules stay."""
    if gitignore.is_symlink():
        raise HybridsError(
            f"{gitignore} is a link, which git does not follow; make it a file, or move it away."
        )
    rules = gitignore.read_bytes() if gitignore.exists() else b""
    if TRAINING_IMAGES.encode() not in rules.splitlines():
        with gitignore.open("ab") as file:
            file.write(b"\n" * (rules[-1:] not in b"\n") + TRAINING_IMAGES.encode() + b"\n")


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
    """Write aside, reload and compare, then move into place.

    `extras` maps more file names to their writers, and `inputs` are files that must not be replaced.
    """
    _require_savable(model)
    model, extras = deepcopy(model).to("cpu", torch.float32), extras or {}
    with staged_folder(out, force, FOLDER, inputs=inputs) as folder:
        write_tensors(folder / WEIGHTS, model.state_dict())
        contract = replace(without_paths(contract), checksum=sha256(folder / WEIGHTS))
        _write_config(folder / CONFIG, model, contract)
        write_json(folder / CONTRACT, contract.to_dict())
        for name, private in ((REFERENCE, False), (TRAINING_IMAGES, True)):
            if part := {
                key: value
                for key, value in (reference or {}).items()
                if key.startswith(LEARNT) == private
            }:
                write_tensors(folder / name, part)
        for name, write in extras.items():
            write(folder / name)
        card(contract, "local-dir:.", pictures=[name for name in PICTURES if name in extras]).save(
            folder / CARD
        )
        _verify(folder, model, contract)
        if (folder / TRAINING_IMAGES).exists():
            _ignore_training_images(
                out / GITIGNORE if os.path.lexists(out / GITIGNORE) else folder / GITIGNORE
            )
    return contract


def to_bytes(model: nn.Module) -> bytes:
    """The model's Hub folder as a zip, with what can confirm its training images. It holds no dates."""
    content = io.BytesIO()
    with torch_defaults(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        live, folder = as_model(model), Path(scratch, "model")
        origin = origin_of(live)
        write_folder(live, folder, origin.contract, origin.reference)
        with zipfile.ZipFile(content, "w") as archive:
            for path in sorted(folder.iterdir()):
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes())
    return content.getvalue()


def from_bytes(content: bytes) -> nn.Module:
    """The model that `to_bytes` packed, in eval mode."""
    with (
        torch_defaults(),
        quiet_loading(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                # Only our own names, and nothing compressed, which could fill the disk.
                for name in set(archive.namelist()) & set(FOLDER.renews):
                    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                        raise zipfile.BadZipFile(f"{name} is compressed")
                    archive.extract(name, scratch)
        except (zipfile.BadZipFile, EOFError) as error:
            raise HybridsError(
                f"The stored model is damaged ({error}); restore it, or fit again."
            ) from error
        model = open_model(Path(scratch))
    for gone in ("file", "source"):
        model.pretrained_cfg.pop(gone, None)
    return model


def save(
    model: ModelLike,
    folder: str | os.PathLike[str],
    *,
    labels: Labels | None = None,
    license: str | None = None,
    training_data: str | None = None,
    data_config: Mapping[str, Any] | None = None,
    force: bool = False,
    push: str | None = None,
    private: bool = True,
    reference: Images | None = None,
    progress: bool = True,
) -> Path:
    """Write a Hub folder: the weights, their config, contract and card, as timm and transformers load them.

    Args:
        model: A model, a registry name, a Hub folder or `hf-hub:REPO`.
        folder: Where to write.
        labels: The classes' names in the order of the outputs, or a dict between outputs and names.
        license: The licence of the weights. Those that you trained or changed have none unless you choose one.
        training_data: The name of the data that the model learnt from.
        data_config: The preprocessing that training used, in timm's fields, where it is not the model's own.
        force: Replace a model that is already in the folder, or in the repository.
        push: A repository on the Hugging Face Hub to upload the folder to.
        private: Whether that repository is private.
        reference: Images like the training data that the model has not learnt, in any form. `check` and `predict`
            then flag images that are unlike them.
        progress: Whether long work may show a progress bar.

    Returns:
        The folder.

    Example:
        >>> import timm
        >>> model = timm.create_model("ceit_nano_24", pretrained=True)
        >>> contract(save(model, "runs/copy", labels=list("abcdefghij"))).labels[0]
        'a'
    """
    out = Path(folder)
    if push:
        check_push(push, private, force)
    with torch_defaults(progress):
        live = as_model(model)
        _require_savable(live)
        origin = origin_of(live)
        if data_config:
            if strays := sorted(set(data_config) - set(CFG_FIELDS)):
                raise HybridsError(
                    f"data_config has no field {strays[0]}; its fields are {', '.join(CFG_FIELDS)}."
                )
            origin = origin.with_preprocessing(origin.contract.preprocessing.with_cfg(data_config))
        contract = described(origin.contract, labels, license=license, training_data=training_data)
        inputs, statistics = model_sources(model), origin.reference
        if reference is not None:
            data = as_dataset(reference)
            inputs += data.sources
            check_output(out, force, FOLDER, inputs=inputs)
            # In float32, as the folder will hold it.
            statistics = reference_of(deepcopy(live).float().eval(), data, contract.preprocessing)
        write_folder(live, out, contract, statistics, force=force, inputs=inputs)
        if push:
            upload(out, push, private, force)
    return out
