"""What timm's `pretrained_cfg` and a config.json say about weights, beside their contract."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from ..contracts import CFG_FIELDS, UNKNOWN, Contract, Preprocessing
from .contract_file import parse_contract
from .filenames import CONFIG
from .fingerprints import Digest, Fingerprint
from .registry import imagenet_labels, trained_on_imagenet
from .timm_types import PretrainedCfg


class TravellingCopy(TypedDict):
    """A contract inside config.json, and the weights that it is true of.

    transformers saves a model without contract.json, but passes on the keys of config.json that it
    does not know.
    """

    contract: dict[str, object]
    fingerprint: Fingerprint


class HubConfig(TypedDict, total=False):
    """The config.json of a Hub folder, whether timm, transformers or this package wrote it."""

    architecture: str
    num_classes: int
    label_names: Sequence[str] | Mapping[str, str]
    num_features: int
    model_args: dict[str, object]
    pretrained_cfg: PretrainedCfg
    timm_hybrids: TravellingCopy
    transformers_version: str


def cfg_fields(contract: Contract) -> PretrainedCfg:
    """The part of a contract that fits the standard fields of timm's `pretrained_cfg`."""
    return {
        **contract.preprocessing.to_cfg(),
        "num_classes": contract.num_classes,
        "label_names": contract.labels,
        "license": contract.license,
        "notes": contract.notes or None,
    }


def sync_cfg(cfg: PretrainedCfg, contract: Contract) -> None:
    """Make a live `pretrained_cfg` say what the contract says."""
    if tuple(cfg["input_size"]) != contract.preprocessing.input_size:
        cfg.pop("test_input_size", None)
    if contract.tag is None and contract.status != "untrained":
        cfg.pop("tag", None)
        cfg.pop("url", None)
    cfg.update(cfg_fields(contract))
    if contract.labels is None:
        del cfg["label_names"]
    if not contract.notes:
        del cfg["notes"]


def placeholder_labels(classes: int) -> tuple[str, ...]:
    """What transformers calls classes that have no names."""
    return tuple(f"LABEL_{index}" for index in range(classes))


def _label_names(cfg: PretrainedCfg) -> tuple[str, ...] | None:
    names = cfg.get("label_names") or ()
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    labels = tuple(map(str, names))
    return None if labels == placeholder_labels(len(labels)) else labels


def contract_from_cfg(cfg: PretrainedCfg) -> Contract:
    """As much of a contract as a `pretrained_cfg` tells."""
    classes = max(cfg.get("num_classes") or 0, 0)
    tag = cfg.get("tag")
    labels = _label_names(cfg)
    is_imagenet = tag and "in1k" in tag and classes == 1000
    if is_imagenet:
        labels = labels or tuple(imagenet_labels().values())
    notes = cfg.get("notes") or ()
    contract = Contract(
        architecture=cfg.get("architecture", UNKNOWN),
        preprocessing=Preprocessing.from_cfg(cfg),
        num_classes=classes,
        tag=tag,
        labels=labels if labels and len(labels) == classes else None,
        license=cfg.get("license") or UNKNOWN,
        source=f"hf-hub:{cfg['hf_hub_id']}" if cfg.get("hf_hub_id") else cfg.get("url") or UNKNOWN,
        notes=(notes,) if isinstance(notes, str) else tuple(notes),
    )
    return trained_on_imagenet(contract) if is_imagenet else contract


def cfg_of_config(config: HubConfig) -> PretrainedCfg:
    """The `pretrained_cfg` in a config.json, whose top level outranks it."""
    cfg: PretrainedCfg = {**config.get("pretrained_cfg", {})}
    if "architecture" in config:
        cfg["architecture"] = config["architecture"]
    if "num_classes" in config:
        cfg["num_classes"] = config["num_classes"]
    if "label_names" in config:
        cfg["label_names"] = config["label_names"]
    return cfg


def disagreements(config: HubConfig, contract: Contract) -> list[str]:
    """The fields in which a config.json says something else than the contract."""
    cfg = cfg_of_config(config)
    stated = {
        name: tuple(value) if isinstance(value, list) else value for name, value in cfg.items()
    }
    stated["label_names"] = _label_names(cfg)
    expected = dict(cfg_fields(contract), architecture=contract.architecture)
    compared = ("architecture", "num_classes", "label_names", *CFG_FIELDS, "license")
    return [name for name in compared if name in stated and stated[name] != expected[name]]


def travelling_copy(contract: Contract, fingerprint: Fingerprint | None) -> HubConfig:
    """The entry that carries the contract through transformers, and the weights it is true of."""
    if fingerprint is None:
        return {}
    stored = replace(contract, checksum=UNKNOWN).to_dict()
    return HubConfig(timm_hybrids=TravellingCopy(contract=stored, fingerprint=fingerprint))


def read_travelling_copy(config: HubConfig) -> tuple[Contract, Fingerprint] | None:
    try:
        stored = config["timm_hybrids"]
        body, head = stored["fingerprint"]
        fingerprint = Fingerprint(body=Digest(*body), head=Digest(*head))
        return parse_contract(stored["contract"], CONFIG), fingerprint
    except (KeyError, TypeError):
        return None
