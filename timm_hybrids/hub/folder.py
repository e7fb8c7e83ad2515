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
from ..inference.shift.threshold import without_listed_images
from ..models.builder import TAKES_RGB
from ..models.folding import is_fused
from ..output.files import Inputs, check_output, staged_folder
from ..weights.alterations import replaced_head, require_plain
from ..weights.checkpoint import sha256
from ..weights.configs import HubConfig, placeholder_labels, sync_cfg, travelling_copy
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
from ..weights.provenance import Origin, bare, origin_of
from ..weights.state_dicts import require_finite
from ..weights.timm_types import PretrainedCfg, TimmModel
from .cards import card
from .layout import FOLDER
from .paths import without_paths
from .push import check_push, upload
from .resolve import ModelLike, as_model, is_ours, model_sources, open_model
from .statements import Labels, described, reference_of

Extras = Mapping[str, Callable[[Path], object]]

# Fields of a `pretrained_cfg` that describe the weights which the model started from.
_OUTDATED_FIELDS = (
    "state_dict",
    "hf_hub_filename",
    "tag",
    "label_descriptions",
    "label_offset",
    "test_input_size",
    "test_crop_pct",
)
_RELOAD_TOLERANCE = 1e-4


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors takes neither channels-last tensors nor two that share memory.
    copies = {
        key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
    }
    path.write_bytes(safetensors.torch.save(copies, {"format": "pt"}))


def _cfg_to_save(model: TimmModel, contract: Contract) -> PretrainedCfg:
    cfg = timm.models.filter_pretrained_cfg(model.pretrained_cfg, remove_source=True)
    for name in _OUTDATED_FIELDS:
        cfg.pop(name, None)
    sync_cfg(cfg, contract)
    cfg["custom_load"] = False
    if contract.tag:
        cfg["tag"] = contract.tag
    return cfg


def _config(model: TimmModel, contract: Contract) -> HubConfig:
    """The content of config.json."""
    cfg = _cfg_to_save(model, contract)
    architecture = cfg.pop("architecture")
    labels = cfg.pop("label_names", None)

    model_args = timm.models.get_model_args(model)
    model_args.pop("num_classes", None)  # transformers passes its own.
    if is_ours(architecture) and contract.preprocessing.channels == 1:
        model_args[TAKES_RGB] = True

    config = HubConfig(architecture=architecture, num_classes=contract.num_classes)
    if labels:
        config["label_names"] = labels
    elif timm.data.infer_imagenet_subset(config):
        # Or else transformers would call these outputs ImageNet's classes.
        config["label_names"] = placeholder_labels(contract.num_classes)
    config["num_features"] = model.num_features
    config["model_args"] = model_args
    config["pretrained_cfg"] = cfg
    return config | travelling_copy(contract, fingerprint_of(model.state_dict(), cfg))


def _write_config(path: Path, model: TimmModel, contract: Contract) -> None:
    config = _config(model, contract)
    try:
        write_json(path, config)
    except TypeError as error:
        raise HybridsError(
            f"A constructor argument cannot be saved ({error}); give layers by name."
        ) from error


def _write_reference(folder: Path, reference: Mapping[str, Tensor]) -> None:
    """What can confirm a training image goes into a file of its own."""
    reference = without_listed_images(reference)
    public = {key: tensor for key, tensor in reference.items() if not key.startswith(LEARNT)}
    private = {key: tensor for key, tensor in reference.items() if key.startswith(LEARNT)}
    if public:
        write_tensors(folder / REFERENCE, public)
    if private:
        write_tensors(folder / TRAINING_IMAGES, private)


def _require_savable(model: TimmModel) -> None:
    if is_fused(model):
        raise HybridsError(
            "A fused or optimized model is for inference only; "
            "save the model that it was made from."
        )
    if not hasattr(model, "num_features"):
        raise HybridsError(
            "A features_only model has no Hub form; save the whole model, or its state dict."
        )
    state = model.state_dict()
    require_plain(state)
    require_finite(state)
    cause = replaced_head(state, model.pretrained_cfg)
    if cause:
        raise HybridsError(
            f"{cause}; use reset_classifier for a head that can be saved, or save the state dict."
        )


def _require_same_outputs(folder: Path, model: nn.Module, contract: Contract) -> None:
    images = sample_images(contract.preprocessing)
    try:
        with quiet_loading():
            reloaded_outputs = logits(open_model(folder), images, contract.preprocessing)
            outputs = logits(model, images, contract.preprocessing)
        error = relative_error(reloaded_outputs, outputs)
    except HybridsError as failure:
        raise HybridsError(
            f"Nothing was saved: the model does not reload from its arguments. {failure}"
        ) from failure
    if error > _RELOAD_TOLERANCE:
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
    rule = TRAINING_IMAGES.encode()
    if rule in rules.splitlines():
        return
    with gitignore.open("ab") as file:
        if rules and not rules.endswith(b"\n"):
            file.write(b"\n")
        file.write(rule + b"\n")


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
    """Write aside, reload and compare, then move into place. Returns the contract as it is stored.

    `extras` maps more file names to their writers, and `inputs` are files that must not be
    replaced.
    """
    model = bare(model)
    _require_savable(model)
    model = deepcopy(model).to("cpu", torch.float32)
    extras = extras or {}
    with staged_folder(out, force, FOLDER, inputs=inputs) as draft:
        write_tensors(draft / WEIGHTS, model.state_dict())
        contract = replace(without_paths(contract), checksum=sha256(draft / WEIGHTS))
        _write_config(draft / CONFIG, model, contract)
        write_json(draft / CONTRACT, contract.to_dict())
        _write_reference(draft, reference or {})
        for name, write in extras.items():
            write(draft / name)
        pictures = [name for name in PICTURES if name in extras]
        card(contract, "local-dir:.", pictures=pictures).save(draft / CARD)

        _require_same_outputs(draft, model, contract)
        if (draft / TRAINING_IMAGES).exists():
            has_gitignore = os.path.lexists(out / GITIGNORE)
            _ignore_training_images((out if has_gitignore else draft) / GITIGNORE)
    return contract


def to_bytes(model: nn.Module) -> bytes:
    """The model's Hub folder as a zip without dates. It holds the private file too."""
    content = io.BytesIO()
    with torch_defaults(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        live = as_model(model)
        origin = origin_of(live)
        folder = Path(scratch, "model")
        write_folder(live, folder, origin.contract, origin.reference)
        with zipfile.ZipFile(content, "w") as archive:
            for path in sorted(folder.iterdir()):
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes())
    return content.getvalue()


def _unpack(content: bytes, folder: Path) -> None:
    """Only our own names, and nothing compressed, which could fill the disk."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = [name for name in FOLDER.renews if name in archive.namelist()]
            for name in names:
                if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                    raise zipfile.BadZipFile(f"{name} is compressed")
                archive.extract(name, folder)
    except (zipfile.BadZipFile, EOFError) as error:
        raise HybridsError(
            f"The stored model is damaged ({error}); restore it, or fit again."
        ) from error


def from_bytes(content: bytes) -> nn.Module:
    """The model that `to_bytes` packed, in eval mode."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _unpack(content, Path(scratch))
        with torch_defaults(), quiet_loading():
            model = open_model(Path(scratch))
    # These point to the folder, which is gone.
    model.pretrained_cfg.pop("file", None)
    model.pretrained_cfg.pop("source", None)
    return model


def _with_data_config(origin: Origin, data_config: Mapping[str, Any]) -> Origin:
    unknown_fields = sorted(set(data_config) - set(CFG_FIELDS))
    if unknown_fields:
        raise HybridsError(
            f"data_config has no field {unknown_fields[0]}; its fields are {', '.join(CFG_FIELDS)}."
        )
    return origin.with_preprocessing(origin.contract.preprocessing.with_cfg(data_config))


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
    """Write a Hub folder that timm and transformers load: weights, config, contract and card.

    Args:
        model: A model, a registry name, a Hub folder or `hf-hub:REPO`.
        folder: Where to write.
        labels: The classes' names in the order of the outputs, or a dict between outputs and names.
        license: The licence of the weights. Those that you trained or changed have none unless you
            choose one.
        training_data: The name of the data that the model learnt from.
        data_config: The preprocessing that training used, in timm's fields, where it is not the
            model's own.
        force: Replace a model that is already in the folder, or in the repository.
        push: A repository on the Hugging Face Hub to upload the folder to.
        private: Whether that repository is private. False is refused without `push`.
        reference: Images like the training data that the model has not learnt, in any form. `check`
            and `predict` then flag images that are unlike them.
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
    check_push(push, private, force)
    with torch_defaults(progress):
        live = as_model(model)
        _require_savable(bare(live))
        origin = origin_of(live)
        if data_config:
            origin = _with_data_config(origin, data_config)
        contract = described(origin.contract, labels, license=license, training_data=training_data)

        inputs = model_sources(model)
        statistics = origin.reference
        if reference is not None:
            data = as_dataset(reference)
            inputs += data.sources
            check_output(out, force, FOLDER, inputs=inputs)
            as_stored = deepcopy(live).float().eval()
            statistics = reference_of(as_stored, data, contract.preprocessing)
        write_folder(live, out, contract, statistics, force=force, inputs=inputs)
        if push:
            upload(out, push, private, force)
    return out
