"""Where a live model's weights came from, and whether they are still those weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import timm
import torch
from torch import nn

from ..contracts import UNKNOWN, Contract, Preprocessing, cfg_fields, derive, same_input, with_preprocessing
from ..errors import HybridsError
from .key_maps import Tensors
from .registry import IMAGENET_FACTS, imagenet_labels

_ATTRIBUTE = "_hybrids_origin"


@dataclass(frozen=True)
class Origin:
    contract: Contract
    fingerprint: str | None
    head_fingerprint: str | None
    reference: Tensors | None = None

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        contract = with_preprocessing(self.contract, preprocessing)
        return replace(
            self, contract=contract, reference=self.reference if same_input(contract, self.contract) else None
        )


def fingerprint(module: nn.Module) -> str | None:
    """A hash of the values as float32, whatever their device and memory layout."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if tensor.is_meta or type(tensor) is not torch.Tensor:
            return None
        digest.update(tensor.to("cpu", torch.float32).flatten().contiguous().numpy().data)
    return digest.hexdigest()


def _head_fingerprint(model: Any) -> str | None:
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    return fingerprint(head) if isinstance(head, nn.Module) else None


def stamp(model: nn.Module, contract: Contract, reference: Tensors | None = None) -> None:
    """Declare that the model's present weights are the ones that the contract describes."""
    setattr(model, _ATTRIBUTE, Origin(contract, fingerprint(model), _head_fingerprint(model), reference))


def sync_cfg(cfg: dict[str, Any], contract: Contract) -> None:
    """Make a live `pretrained_cfg` say what the contract says."""
    if tuple(cfg["input_size"]) != contract.preprocessing.input_size:
        cfg.pop("test_input_size", None)
    if contract.tag is None and contract.status != "untrained":
        for name in ("tag", "url"):
            cfg.pop(name, None)
    for name, value in cfg_fields(contract).items():
        if value is None:
            cfg.pop(name, None)
        else:
            cfg[name] = value


def contract_from_cfg(cfg: Mapping[str, Any]) -> Contract:
    """As much of a contract as a `pretrained_cfg` tells."""
    classes, tag, labels = max(cfg.get("num_classes", 0), 0), cfg.get("tag"), cfg.get("label_names")
    facts: dict[str, Any] = {}
    if tag and "in1k" in tag and classes == 1000:
        facts, labels = dict(IMAGENET_FACTS), labels or imagenet_labels().values()
    if isinstance(labels, Mapping):
        labels = [labels[key] for key in sorted(labels, key=int)]
    notes = cfg.get("notes") or ()
    return Contract(
        cfg.get("architecture", UNKNOWN),
        Preprocessing.from_cfg(cfg),
        classes,
        tag=tag,
        labels=tuple(map(str, labels)) if labels and len(labels) == classes else None,
        license=cfg.get("license") or UNKNOWN,
        source=f"hf-hub:{cfg['hf_hub_id']}" if cfg.get("hf_hub_id") else cfg.get("url") or UNKNOWN,
        notes=(notes,) if isinstance(notes, str) else tuple(notes),
        **facts,
    )


def bare(model: Any) -> Any:
    """The timm model inside DistributedDataParallel, torch.compile or transformers' wrapper."""
    for name in ("module", "_orig_mod", "timm_model"):
        if isinstance(model, nn.Module) and name in model._modules:
            return bare(model._modules[name])
    if not hasattr(model, "pretrained_cfg"):
        raise HybridsError(f"Expected a model from timm.create_model, got {type(model).__name__}.")
    return model


def origin_of(model: Any) -> Origin:
    """The model's contract as it stands now; the drift reference only while the weights are unchanged."""
    model = bare(model)
    recorded = getattr(model, _ATTRIBUTE, None)
    origin = recorded or Origin(contract_from_cfg(model.pretrained_cfg), None, None)
    contract, classes = origin.contract, getattr(model, "num_classes", 0)
    if recorded and origin.fingerprint is None:
        contract = replace(contract, status="unknown")
    elif recorded and fingerprint(model) != origin.fingerprint:
        # A retrained head of the same width may stand for other classes.
        labels = contract.labels if _head_fingerprint(model) == origin.head_fingerprint else None
        contract = derive(contract, status="changed", labels=labels, training_data=UNKNOWN, domain=UNKNOWN)
        origin = replace(origin, reference=None)
    if classes != contract.num_classes:
        contract = derive(contract, num_classes=classes, labels=None)
    # Users set the cfg's preprocessing by hand, and `set_input_size` changes the size.
    stated, live = contract.preprocessing.with_cfg(model.pretrained_cfg), timm.models.get_model_input_config(model)
    stated = stated.for_input(live["input_size"][0], live["input_size"][1:] if live["fixed_input_size"] else None)
    origin = replace(origin, contract=contract)
    return origin if stated.to_cfg() == contract.preprocessing.to_cfg() else origin.with_preprocessing(stated)
