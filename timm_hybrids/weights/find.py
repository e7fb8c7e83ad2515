"""From a `pretrained_cfg` to tensors and their contract, whichever source it names."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..contracts import Contract, Preprocessing
from ..errors import HybridsError
from .alterations import layer_names
from .checkpoint import read_checkpoint, sha256
from .fetch import CacheDir, download, local_folder, required_hub_file
from .filenames import PICKLED_WEIGHTS, WEIGHTS
from .folders import Folder, Weights
from .registry import RECORDS, Record
from .state_dicts import Checkpoint, unwrap


def _with_birders_facts(contract: Contract, extras: Mapping[str, Any]) -> Contract:
    names = ("class_to_idx", "rgb_stats", "signature")
    if not all(name in extras for name in names):
        return contract
    # safetensors metadata holds these as JSON text.
    classes, stats, signature = (
        json.loads(v) if isinstance(v, str) else v for v in [extras[name] for name in names]
    )
    cfg = {
        "input_size": signature["inputs"][0]["data_shape"][1:],
        "crop_pct": 1.0,
        "crop_mode": "squash",
        **stats,
    }
    labels = tuple(sorted(classes, key=classes.get))
    return replace(
        contract,
        preprocessing=Preprocessing.from_cfg(cfg),
        labels=labels or None,
        num_classes=len(labels),
    )


def file_contract(checkpoint: Checkpoint, cfg: Mapping[str, Any], path: Path | None) -> Contract:
    """A loose file inherits nothing from a tag: it gets what it states, and the cfg's preprocessing as a guess."""
    contract = Contract(cfg["architecture"], replace(Preprocessing.from_cfg(cfg), assumed=True), 0)
    if path:
        contract = replace(contract, source=path.name, checksum=sha256(path))
    return _with_birders_facts(contract, checkpoint.extras)


def _loose(path: Path, cfg: Mapping[str, Any], source: str | None = None) -> Weights:
    checkpoint = read_checkpoint(path, first_convs=layer_names(cfg, "first_conv"))
    contract = file_contract(checkpoint, cfg, path)
    return Weights(checkpoint.tensors, replace(contract, source=source or contract.source))


def folder_weights(cfg: Mapping[str, Any], cache_dir: CacheDir = None) -> Weights:
    """The weights of a `local-dir:` or `hf-hub:` cfg. The folder's contract describes its usual file alone."""
    name = cfg.get("hf_hub_filename")
    if cfg["source"] != "hf-hub" or name in (None, WEIGHTS, PICKLED_WEIGHTS):
        return Folder(cfg, cache_dir).read()
    return _loose(
        required_hub_file(cfg["hf_hub_id"], name, cache_dir), cfg, f"hf-hub:{cfg['hf_hub_id']}"
    )


def record_weights(record: Record, cache_dir: CacheDir = None) -> Weights | Record:
    """A tag's weights, or its record if it is a graft, which needs the model to be built first."""
    if folder := local_folder(record):
        return Folder({"file": folder}).read()
    if record.graft:
        return record
    name, source = record.summary.name, record.summary.source
    by_hand = (
        f"Get the publisher's file from {source} and run `timm-hybrids convert FILE --install`"
    )
    if not record.url:
        raise HybridsError(
            f"{name} cannot be downloaded by a program. {by_hand}; FILE may be an archive or a folder."
        )
    path = download(name, record.url, f"{by_hand}.", cache_dir)
    return Weights(read_checkpoint(path).tensors, replace(record.contract, checksum=sha256(path)))


def find_weights(
    cfg: Mapping[str, Any], cache_dir: CacheDir = None
) -> tuple[Weights | Record, Record | None]:
    """The weights that a cfg asks for, and the record of their tag unless the cfg names another source."""
    record = RECORDS.get(f"{cfg['architecture']}.{cfg.get('tag')}")
    file, repo, url = (cfg.get(name) for name in ("file", "hf_hub_id", "url"))
    if cfg.get("state_dict") is not None:
        checkpoint = unwrap(
            cfg["state_dict"], "the given state_dict", first_convs=layer_names(cfg, "first_conv")
        )
        return Weights(checkpoint.tensors, file_contract(checkpoint, cfg, None)), None
    if cfg.get("source") in ("hf-hub", "local-dir") and not (file and not Path(file).is_dir()):
        return folder_weights(cfg, cache_dir), None
    if file and not (record and record.folder and Path(file) == record.folder / WEIGHTS):
        return _loose(Path(file), cfg), None
    if repo and not (record and repo == f"timm/{record.graft}"):
        return folder_weights({**cfg, "source": "hf-hub"}, cache_dir), None
    if url and not (record and url == record.url):
        return _loose(
            download(cfg["architecture"], url, "Check the url.", cache_dir), cfg, url
        ), None
    if record is None:
        raise HybridsError(
            f"No pretrained weights exist for {cfg['architecture']}; train it with `timm-hybrids fit`, "
            "or pass pretrained=False for random ones."
        )
    return record_weights(record, cache_dir), record
