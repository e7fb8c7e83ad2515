"""From a `pretrained_cfg` to tensors and their contract: folders, the Hub, files, URLs and the local store."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch

from ..contracts import UNKNOWN, Contract, Preprocessing, read_contract
from ..errors import HybridsError, first_line
from ..files import staged_file
from .checkpoint import Checkpoint, read_checkpoint, sha256, unwrap
from .key_maps import Tensors
from .provenance import contract_from_cfg
from .registry import RECORDS, Record

WEIGHTS, CONTRACT, REFERENCE = "model.safetensors", "contract.json", "reference.safetensors"
CacheDir = str | Path | None


@dataclass
class Weights:
    tensors: Tensors
    contract: Contract
    reference: Tensors | None = None


def store() -> Path:
    return Path(os.environ.get("TIMM_HYBRIDS_HOME") or Path(torch.hub.get_dir(), "timm_hybrids"))


def local_folder(record: Record) -> Path | None:
    installed = store() / record.summary.name
    return record.folder or (installed if (installed / WEIGHTS).is_file() else None)


def download_path(url: str, cache_dir: CacheDir = None) -> Path:
    """Named for the whole URL, since the publishers' files share one base name."""
    return Path(cache_dir or store() / "downloads", hashlib.sha256(url.encode()).hexdigest()[:24] + ".pth")


def hub_file(repo: str, name: str, cache_dir: CacheDir = None) -> Path | None:
    """A file of a Hub repository, or None if the repository lacks it."""
    import huggingface_hub as hub

    repo_id, _, revision = repo.partition("@")
    options: dict[str, Any] = {"revision": revision or None, "cache_dir": cache_dir}
    try:
        return Path(hub.hf_hub_download(repo_id, name, **options))
    except hub.errors.LocalEntryNotFoundError as error:
        # Offline: a repository that was cached without this file still opens.
        if name != "config.json" and isinstance(hub.try_to_load_from_cache(repo_id, "config.json", **options), str):
            return None
        raise HybridsError(f"Cannot reach the Hub for {repo}, and it is not cached; check the network.") from error
    except hub.errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise HybridsError(f"Cannot get {repo} from the Hub: {first_line(error)}") from error


def folder_file(cfg: Mapping[str, Any], name: str, cache_dir: CacheDir = None) -> Path | None:
    """A file of the Hub folder that a `local-dir:` or `hf-hub:` cfg points to."""
    if cfg.get("source") == "hf-hub":
        return hub_file(cfg["hf_hub_id"], name, cache_dir)
    path = Path(cfg["file"], name)
    return path if path.is_file() else None


def folder_contract(cfg: Mapping[str, Any], cache_dir: CacheDir = None) -> Contract:
    path = folder_file(cfg, CONTRACT, cache_dir)
    contract = read_contract(path) if path else replace(contract_from_cfg(cfg), tag=None)
    return replace(contract, source=f"hf-hub:{cfg['hf_hub_id']}") if cfg.get("source") == "hf-hub" else contract


def read_folder(cfg: Mapping[str, Any], cache_dir: CacheDir = None) -> Weights:
    contract, place = folder_contract(cfg, cache_dir), cfg.get("hf_hub_id") or cfg["file"]
    path = folder_file(cfg, WEIGHTS, cache_dir) or folder_file(cfg, "pytorch_model.bin", cache_dir)
    if path is None:
        raise HybridsError(f"{place} has no {WEIGHTS}; run `timm-hybrids convert` on the checkpoint.")
    tensors = read_checkpoint(path).tensors
    if contract.checksum not in (UNKNOWN, sha256(path)):
        raise HybridsError(
            f"The weights in {place} are not the ones that its {CONTRACT} describes (the checksum differs); "
            f"restore them, or remove {CONTRACT} if they were replaced on purpose."
        )
    reference = folder_file(cfg, REFERENCE, cache_dir)
    return Weights(tensors, contract, read_checkpoint(reference).tensors if reference else None)


def _birder_facts(extras: Mapping[str, Any]) -> dict[str, Any]:
    names = ("class_to_idx", "rgb_stats", "signature")
    if not all(name in extras for name in names):
        return {}
    # safetensors metadata holds these as JSON text.
    classes, stats, signature = (json.loads(v) if isinstance(v, str) else v for v in [extras[name] for name in names])
    cfg = {"input_size": signature["inputs"][0]["data_shape"][1:], "crop_pct": 1.0, "crop_mode": "squash", **stats}
    labels = tuple(sorted(classes, key=classes.get))
    return {"preprocessing": Preprocessing.from_cfg(cfg), "labels": labels or None, "num_classes": len(labels)}


def file_contract(checkpoint: Checkpoint, cfg: Mapping[str, Any], path: Path | None) -> Contract:
    """A loose file inherits nothing from a tag: it gets what it states, and the cfg's preprocessing as a guess."""
    contract = Contract(cfg["architecture"], replace(Preprocessing.from_cfg(cfg), assumed=True), 0)
    if path:
        contract = replace(contract, source=path.name, checksum=sha256(path))
    return replace(contract, **_birder_facts(checkpoint.extras))


def _download(contract: Contract, url: str, cache_dir: CacheDir) -> Weights:
    name, path = contract.name, download_path(url, cache_dir)
    if not path.is_file():
        try:
            with staged_file(path, force=True) as draft:
                try:
                    with urlopen(url, timeout=30) as response, draft.open("wb") as file:
                        shutil.copyfileobj(response, file)
                except (OSError, HTTPException) as error:
                    raise HybridsError(f"{error}.") from error
                read_checkpoint(draft)  # An error page must not enter the cache.
        except HybridsError as error:
            raise HybridsError(
                f"Could not download {name}: {error} Get {url} another way, "
                "then run `timm-hybrids convert FILE --install`."
            ) from error
    return Weights(read_checkpoint(path).tensors, replace(contract, checksum=sha256(path)))


def find_weights(cfg: Mapping[str, Any], cache_dir: CacheDir = None) -> Weights | Record:
    """The weights that a cfg asks for, or the record of a graft, which needs the model to be built first."""
    name = f"{cfg['architecture']}.{cfg.get('tag')}"
    record = RECORDS.get(name)
    if cfg.get("source") in ("hf-hub", "local-dir"):
        return read_folder(cfg, cache_dir)
    if cfg.get("state_dict") is not None:
        checkpoint = unwrap(cfg["state_dict"], "The given state_dict")
        return Weights(checkpoint.tensors, file_contract(checkpoint, cfg, None))
    if cfg.get("file") and not (record and record.folder and Path(cfg["file"]) == record.folder / WEIGHTS):
        checkpoint = read_checkpoint(Path(cfg["file"]))
        return Weights(checkpoint.tensors, file_contract(checkpoint, cfg, Path(cfg["file"])))
    if cfg.get("hf_hub_id") and not (record and cfg["hf_hub_id"] == f"timm/{record.graft}"):
        return read_folder({**cfg, "source": "hf-hub"}, cache_dir)
    if cfg.get("url") and not (record and cfg["url"] == record.url):
        contract = replace(file_contract(Checkpoint({}), cfg, None), source=cfg["url"])
        return _download(contract, cfg["url"], cache_dir)
    if record is None:
        raise HybridsError(
            f"No pretrained weights exist for {cfg['architecture']}; train it with `timm-hybrids fit`, "
            "or pass pretrained=False for random ones."
        )
    if folder := local_folder(record):
        return read_folder({"file": str(folder)})
    if record.graft:
        return record
    if record.url:
        return _download(record.contract, record.url, cache_dir)
    raise HybridsError(
        f"{name} cannot be downloaded by a program. Get the authors' file from {record.summary.source}, "
        "unpack it, and run `timm-hybrids convert FILE --install` on this model's checkpoint."
    )
