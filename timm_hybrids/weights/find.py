"""From a `pretrained_cfg` to tensors and their contract, whichever source it names."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..contracts import Contract, DataConfig, Preprocessing
from ..errors import HybridsError
from .alterations import layer_names
from .checkpoint import read_checkpoint, sha256
from .fetch import CacheDir, download, local_folder, required_hub_file
from .filenames import PICKLED_WEIGHTS, WEIGHTS
from .folders import Folder, Weights
from .registry import Record, record_of
from .state_dicts import Checkpoint, unwrap
from .timm_types import PretrainedCfg


def _decoded(value: object) -> Any:
    """The metadata of a safetensors file is JSON text, where a pickle holds the object."""
    return json.loads(value) if isinstance(value, str) else value


def _with_birders_facts(contract: Contract, extras: Mapping[str, object]) -> Contract:
    """birder's files state their labels and their preprocessing."""
    if not all(name in extras for name in ("class_to_idx", "rgb_stats", "signature")):
        return contract
    class_numbers = _decoded(extras["class_to_idx"])
    labels = tuple(sorted(class_numbers, key=class_numbers.get))
    batch_shape = _decoded(extras["signature"])["inputs"][0]["data_shape"]
    cfg: DataConfig = {
        "input_size": batch_shape[1:],
        "crop_pct": 1.0,
        "crop_mode": "squash",
        **_decoded(extras["rgb_stats"]),
    }
    return replace(
        contract,
        preprocessing=Preprocessing.from_cfg(cfg),
        labels=labels or None,
        num_classes=len(labels),
    )


def file_contract(checkpoint: Checkpoint, cfg: PretrainedCfg, path: Path | None) -> Contract:
    """A loose file inherits nothing from a tag but its preprocessing, marked as assumed."""
    contract = Contract(
        architecture=cfg["architecture"],
        preprocessing=replace(Preprocessing.from_cfg(cfg), assumed=True),
        num_classes=0,
    )
    if path:
        contract = replace(contract, source=path.name, checksum=sha256(path))
    return _with_birders_facts(contract, checkpoint.extras)


def _file_weights(path: Path, cfg: PretrainedCfg, source: str | None = None) -> Weights:
    checkpoint = read_checkpoint(path, first_convs=layer_names(cfg, "first_conv"))
    contract = file_contract(checkpoint, cfg, path)
    if source:
        contract = replace(contract, source=source)
    return Weights(checkpoint.tensors, contract)


def _state_dict_weights(cfg: PretrainedCfg) -> Weights:
    first_convs = layer_names(cfg, "first_conv")
    checkpoint = unwrap(cfg["state_dict"], "the given state_dict", first_convs=first_convs)
    return Weights(checkpoint.tensors, file_contract(checkpoint, cfg, path=None))


def folder_weights(cfg: PretrainedCfg, cache_dir: CacheDir = None) -> Weights:
    """The weights of a `local-dir:` or `hf-hub:` cfg."""
    folder = Folder(cfg, cache_dir)
    repo = folder.repo
    file_name = cfg.get("hf_hub_filename")
    if repo is None or file_name is None or file_name in (WEIGHTS, PICKLED_WEIGHTS):
        return folder.read()
    # The folder's contract describes its usual file alone.
    return _file_weights(required_hub_file(repo, file_name, cache_dir), cfg, f"hf-hub:{repo}")


def other_weights(cfg: PretrainedCfg, cache_dir: CacheDir = None) -> Weights | None:
    """The weights that a cfg names in place of its tag's; None if it names no others."""
    if cfg.get("state_dict") is not None:
        return _state_dict_weights(cfg)

    named_file = cfg.get("file")
    file = Path(named_file) if named_file else None
    if cfg.get("source") in ("hf-hub", "local-dir") and (file is None or file.is_dir()):
        return folder_weights(cfg, cache_dir)

    # A tag's cfg has these fields too, and then they point to the tag's own weights.
    record = record_of(cfg)
    if file and not (record and record.folder and file == record.folder / WEIGHTS):
        return _file_weights(file, cfg)
    repo = cfg.get("hf_hub_id")
    if repo and not (record and repo == f"timm/{record.graft}"):
        return folder_weights({**cfg, "source": "hf-hub"}, cache_dir)
    url = cfg.get("url")
    if url and not (record and url == record.url):
        downloaded = download(cfg["architecture"], url, "Check the url.", cache_dir)
        return _file_weights(downloaded, cfg, source=url)
    return None


def tag_weights(record: Record, cache_dir: CacheDir = None) -> Weights | None:
    """A tag's weights; None for a graft, which needs the model to be built first."""
    folder = local_folder(record)
    if folder:
        return Folder({"file": folder}).read()
    if record.graft:
        return None

    name = record.summary.name
    by_hand = (
        f"Get the publisher's file from {record.summary.source} "
        "and run `timm-hybrids convert FILE --install`"
    )
    if not record.url:
        raise HybridsError(
            f"{name} cannot be downloaded by a program. {by_hand}; "
            "FILE may be an archive or a folder."
        )
    path = download(name, record.url, f"{by_hand}.", cache_dir)
    return Weights(read_checkpoint(path).tensors, replace(record.contract, checksum=sha256(path)))
