"""Reads a Hub folder, on disk or on the Hub."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..contracts import FORMAT_VERSION, UNKNOWN, Contract, read_contract
from ..errors import HybridsError, some
from .checkpoint import read_checkpoint, sha256, shards_of
from .configs import cfg_of_config, contract_from_cfg, disagreements, read_travelling_copy
from .fetch import CacheDir, hub_file
from .filenames import (
    CONFIG,
    CONTRACT,
    REFERENCE,
    SHARD_INDEX,
    TRAINING_IMAGES,
    WEIGHT_FILES,
    WEIGHT_SUFFIXES,
    WEIGHTS,
)
from .fingerprints import fingerprint_of
from .key_maps import Tensors
from .provenance import contract_of_config


@dataclass
class Weights:
    tensors: Tensors
    contract: Contract
    reference: Tensors | None = None
    format_version: int = FORMAT_VERSION


class Folder:
    """The folder that a `pretrained_cfg` points to: by `hf_hub_id` if its source is the Hub, or else by `file`."""

    def __init__(self, cfg: Mapping[str, Any], cache_dir: CacheDir = None) -> None:
        self.cfg, self.cache_dir = cfg, cache_dir
        self.repo: str | None = cfg["hf_hub_id"] if cfg.get("source") == "hf-hub" else None
        self.place: str = self.repo or str(cfg["file"])

    def file(self, name: str) -> Path | None:
        if self.repo:
            return hub_file(self.repo, name, self.cache_dir)
        path = Path(self.place, name)
        return path if path.is_file() else None

    @cached_property
    def weights_file(self) -> Path:
        path = next(filter(None, map(self.file, WEIGHT_FILES)), None)
        if path is None and not self.repo:
            others = [
                file for file in Path(self.place).iterdir() if file.name.endswith(WEIGHT_SUFFIXES)
            ]
            others = sorted(
                file for file in others if file.name not in (REFERENCE, TRAINING_IMAGES)
            )
            if len(others) > 1:
                names = some(file.name for file in others)
                raise HybridsError(
                    f"{self.place} has no {WEIGHTS}, but {names}; run `timm-hybrids convert` on one."
                )
            path = next(iter(others), None)
        if path is None:
            raise HybridsError(
                f"{self.place} has no {WEIGHTS}; run `timm-hybrids convert` on the checkpoint."
            )
        if self.repo and path.name.endswith(SHARD_INDEX):
            for shard in shards_of(path):
                self.file(shard.name)  # The cache puts it beside the index.
        return path

    @cached_property
    def _tensors(self) -> Tensors:
        return read_checkpoint(self.weights_file).tensors

    @cached_property
    def _config(self) -> dict[str, Any]:
        path = self.file(CONFIG)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise HybridsError(
                f"The {CONFIG} of {self.place} is no timm config ({error!r})."
            ) from error

    def _own_contract(self, verify: bool) -> Contract | None:
        """contract.json, unless transformers has since saved other weights beside it."""
        if (path := self.file(CONTRACT)) is None:
            return None
        contract, resaved = read_contract(path), "transformers_version" in self._config
        if (verify or resaved) and contract.checksum not in (UNKNOWN, sha256(self.weights_file)):
            if not resaved:
                raise HybridsError(
                    f"The weights in {self.place} are not the ones that its {CONTRACT} describes (the checksum "
                    f"differs); restore them, or remove {CONTRACT} if they were replaced on purpose."
                )
            warnings.warn(
                f"transformers has saved over {self.place}, so its {CONTRACT}, card and shift reference are out of "
                "date and unused; `timm-hybrids convert` writes a fresh folder.",
                stacklevel=2,
            )
            return None
        if self._config and (fields := disagreements(self._config, contract)):
            warnings.warn(
                f"In {self.place}, {CONFIG} disagrees with {CONTRACT} on {some(fields)}. timm_hybrids follows "
                f"{CONTRACT}, and transformers {CONFIG}; undo the edit, and make it with `timm_hybrids.save`.",
                stacklevel=2,
            )
        return contract

    def _contract_without_file(self) -> Contract:
        cfg = cfg_of_config(self._config)
        if read_travelling_copy(self._config):
            contract = contract_of_config(
                self._config, fingerprint_of(self._tensors, cfg), trust_labels=False
            )
        else:
            contract = replace(contract_from_cfg(self.cfg), tag=None)
            if outdated := self.file(
                CONTRACT
            ):  # Format 1 has no fingerprint to tell whether the head changed.
                stale = contract.labels == read_contract(outdated).labels
                contract = replace(contract, labels=None if stale else contract.labels, notes=())
        if (
            contract.labels is None
            and contract_from_cfg(cfg).labels
            and self._config.get("label_names")
        ):
            warnings.warn(
                f"The weights in {self.place} have changed, but {CONFIG} still has the old class names, which may be "
                "stale and are unused; give the names with `timm-hybrids convert --labels`.",
                stacklevel=2,
            )
        return contract

    def _complete(self, own: Contract | None) -> Contract:
        contract = own or self._contract_without_file()
        return replace(contract, source=f"hf-hub:{self.repo}") if self.repo else contract

    def contract(self) -> Contract:
        """Downloads no weights merely to verify their checksum."""
        return self._complete(self._own_contract(verify=not self.repo))

    def _reference(self, public: Path | None) -> Tensors | None:
        files = filter(None, [public, None if self.repo else self.file(TRAINING_IMAGES)])
        return {
            key: value for file in files for key, value in read_checkpoint(file).tensors.items()
        } or None

    def read(self) -> Weights:
        # The small files first: once the weights are cached, the cache knows whether these exist.
        contract_file, reference = self.file(CONTRACT), self.file(REFERENCE)
        tensors, own = self._tensors, self._own_contract(verify=True)
        statistics = self._reference(reference) if own else None
        version = (
            json.loads(contract_file.read_bytes())["format_version"]
            if contract_file
            else FORMAT_VERSION
        )
        return Weights(tensors, self._complete(own), statistics, version)
