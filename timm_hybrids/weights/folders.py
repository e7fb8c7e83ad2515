"""Reads a Hub folder, on disk or on the Hub."""

import json
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..contracts import FORMAT_VERSION, UNKNOWN, Contract
from ..errors import HybridsError, some
from .checkpoint import read_checkpoint, sha256, shards_of
from .configs import (
    HubConfig,
    cfg_of_config,
    contract_from_cfg,
    disagreements,
    read_travelling_copy,
)
from .contract_file import read_contract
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
from .timm_types import PretrainedCfg


@dataclass
class Weights:
    """Tensors under our keys, with their contract and their shift reference."""

    tensors: Tensors
    contract: Contract
    reference: Tensors | None = None
    format_version: int = FORMAT_VERSION


class Folder:
    """The folder that a `pretrained_cfg` points to: by `hf_hub_id` on the Hub, or by `file`."""

    def __init__(self, cfg: PretrainedCfg, cache_dir: CacheDir = None) -> None:
        self.cfg = cfg
        self.cache_dir = cache_dir
        self.repo: str | None = cfg["hf_hub_id"] if cfg.get("source") == "hf-hub" else None
        self.place: str = self.repo or str(cfg["file"])

    def contract(self) -> Contract:
        """Downloads no weights merely to verify their checksum."""
        stored = self._stored_contract(verify=not self.repo)
        return self._with_source(stored or self._contract_from_config())

    def read(self) -> Weights:
        # The small files first: once the weights are cached, the cache knows whether these exist.
        contract_file = self.file(CONTRACT)
        reference_file = self.file(REFERENCE)
        tensors = self._tensors

        stored = self._stored_contract(verify=True)
        format_version = FORMAT_VERSION
        if contract_file:
            format_version = json.loads(contract_file.read_bytes())["format_version"]
        return Weights(
            tensors=tensors,
            contract=self._with_source(stored or self._contract_from_config()),
            reference=self._reference(reference_file) if stored else None,
            format_version=format_version,
        )

    def file(self, name: str) -> Path | None:
        """The folder's file of that name on this machine, or None if the folder has none."""
        if self.repo:
            return hub_file(self.repo, name, self.cache_dir)
        path = Path(self.place, name)
        return path if path.is_file() else None

    @cached_property
    def weights_file(self) -> Path:
        path = self._weights_by_usual_name()
        if path is None and not self.repo:
            path = self._only_checkpoint()
        if path is None:
            raise HybridsError(
                f"{self.place} has no {WEIGHTS}; run `timm-hybrids convert` on the checkpoint."
            )
        if self.repo and path.name.endswith(SHARD_INDEX):
            for shard in shards_of(path):
                self.file(shard.name)  # The cache puts it beside the index.
        return path

    def _weights_by_usual_name(self) -> Path | None:
        for name in WEIGHT_FILES:
            path = self.file(name)
            if path:
                return path
        return None

    def _only_checkpoint(self) -> Path | None:
        checkpoints = sorted(
            file
            for file in Path(self.place).iterdir()
            if file.name.endswith(WEIGHT_SUFFIXES) and file.name not in (REFERENCE, TRAINING_IMAGES)
        )
        if len(checkpoints) > 1:
            names = some(file.name for file in checkpoints)
            raise HybridsError(
                f"{self.place} has no {WEIGHTS}, but {names}; run `timm-hybrids convert` on one."
            )
        return checkpoints[0] if checkpoints else None

    @cached_property
    def _tensors(self) -> Tensors:
        return read_checkpoint(self.weights_file).tensors

    @cached_property
    def _config(self) -> HubConfig:
        path = self.file(CONFIG)
        if path is None:
            return {}
        try:
            return HubConfig(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise HybridsError(
                f"The {CONFIG} of {self.place} is no timm config ({error!r})."
            ) from error

    def _has_weights_of(self, contract: Contract) -> bool:
        return contract.checksum in (UNKNOWN, sha256(self.weights_file))

    def _stored_contract(self, verify: bool) -> Contract | None:
        """contract.json, unless transformers has since saved other weights beside it."""
        path = self.file(CONTRACT)
        if path is None:
            return None
        contract = read_contract(path)

        if "transformers_version" in self._config:
            if not self._has_weights_of(contract):
                warnings.warn(
                    f"transformers has saved over {self.place}, so its {CONTRACT}, card and shift "
                    "reference are out of date and unused; `timm-hybrids convert` writes a fresh "
                    "folder.",
                    stacklevel=2,
                )
                return None
        elif verify and not self._has_weights_of(contract):
            raise HybridsError(
                f"The weights in {self.place} are not the ones that its {CONTRACT} describes (the "
                f"checksum differs); restore them, or remove {CONTRACT} if they were replaced on "
                "purpose."
            )

        fields = disagreements(self._config, contract) if self._config else []
        if fields:
            warnings.warn(
                f"In {self.place}, {CONFIG} disagrees with {CONTRACT} on {some(fields)}. "
                f"timm_hybrids follows {CONTRACT}, and transformers {CONFIG}; undo the edit, and "
                "make it with `timm_hybrids.save`.",
                stacklevel=2,
            )
        return contract

    def _contract_from_config(self) -> Contract:
        """For a folder whose contract.json is missing or out of date."""
        cfg = cfg_of_config(self._config)
        if read_travelling_copy(self._config):
            fingerprint = fingerprint_of(self._tensors, cfg)
            contract = contract_of_config(self._config, fingerprint, trust_labels=False)
        else:
            contract = self._contract_without_fingerprint()

        config_has_labels = self._config.get("label_names") and contract_from_cfg(cfg).labels
        if config_has_labels and contract.labels is None:
            warnings.warn(
                f"The weights in {self.place} have changed, but {CONFIG} still has the old class "
                "names, which may be stale and are unused; give the names with "
                "`timm-hybrids convert --labels`.",
                stacklevel=2,
            )
        return contract

    def _contract_without_fingerprint(self) -> Contract:
        """For timm's folders and format 1, where nothing tells whether the head changed."""
        contract = replace(contract_from_cfg(self.cfg), tag=None)
        outdated_file = self.file(CONTRACT)
        if outdated_file is None:
            return contract
        has_old_labels = contract.labels == read_contract(outdated_file).labels
        return replace(contract, labels=None if has_old_labels else contract.labels, notes=())

    def _with_source(self, contract: Contract) -> Contract:
        return replace(contract, source=f"hf-hub:{self.repo}") if self.repo else contract

    def _reference(self, public_file: Path | None) -> Tensors | None:
        """The shift reference, with the part that stays on the machine that made it."""
        private_file = None if self.repo else self.file(TRAINING_IMAGES)
        reference: Tensors = {}
        for file in (public_file, private_file):
            if file:
                reference |= read_checkpoint(file).tensors
        return reference or None
