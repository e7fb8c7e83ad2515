"""What timm's `pretrained_cfg` and a config.json say about weights, beside their contract."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..contracts import CFG_FIELDS, UNKNOWN, Contract, Preprocessing, cfg_fields, parse_contract
from .filenames import CONFIG
from .fingerprints import Digest, Fingerprint
from .registry import IMAGENET_FACTS, imagenet_labels

# transformers saves a model without contract.json, but passes on the keys of config.json that it
# does not know.
_COPY = "timm_hybrids"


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


def placeholder_labels(classes: int) -> tuple[str, ...]:
    """What transformers calls classes that have no names."""
    return tuple(f"LABEL_{index}" for index in range(classes))


def _label_names(cfg: Mapping[str, Any]) -> tuple[str, ...] | None:
    names = cfg.get("label_names") or ()
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    labels = tuple(map(str, names))
    return None if labels == placeholder_labels(len(labels)) else labels


def contract_from_cfg(cfg: Mapping[str, Any]) -> Contract:
    """As much of a contract as a `pretrained_cfg` tells."""
    classes = max(cfg.get("num_classes") or 0, 0)
    tag = cfg.get("tag")
    labels = _label_names(cfg)
    facts: dict[str, Any] = {}
    if tag and "in1k" in tag and classes == 1000:
        facts = dict(IMAGENET_FACTS)
        labels = labels or tuple(imagenet_labels().values())
    notes = cfg.get("notes") or ()
    return Contract(
        architecture=cfg.get("architecture", UNKNOWN),
        preprocessing=Preprocessing.from_cfg(cfg),
        num_classes=classes,
        tag=tag,
        labels=labels if labels and len(labels) == classes else None,
        license=cfg.get("license") or UNKNOWN,
        source=f"hf-hub:{cfg['hf_hub_id']}" if cfg.get("hf_hub_id") else cfg.get("url") or UNKNOWN,
        notes=(notes,) if isinstance(notes, str) else tuple(notes),
        **facts,
    )


def cfg_of_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `pretrained_cfg` in a config.json, whose top level outranks it."""
    top = {
        name: config[name]
        for name in ("architecture", "num_classes", "label_names")
        if name in config
    }
    return {**config.get("pretrained_cfg", {}), **top}


def disagreements(config: Mapping[str, Any], contract: Contract) -> list[str]:
    """The fields in which a config.json says something else than the contract."""
    cfg = cfg_of_config(config)
    stated = {
        name: tuple(value) if isinstance(value, list) else value for name, value in cfg.items()
    }
    stated["label_names"] = _label_names(cfg)
    expected = cfg_fields(contract) | {"architecture": contract.architecture}
    compared = ("architecture", "num_classes", "label_names", *CFG_FIELDS, "license")
    return [name for name in compared if name in stated and stated[name] != expected[name]]


def travelling_copy(contract: Contract, fingerprint: Fingerprint | None) -> dict[str, Any]:
    """The entry that carries the contract through transformers, and the weights it is true of."""
    if fingerprint is None:
        return {}
    stored = replace(contract, checksum=UNKNOWN).to_dict()
    return {_COPY: {"contract": stored, "fingerprint": fingerprint}}


def read_travelling_copy(config: Mapping[str, Any]) -> tuple[Contract, Fingerprint] | None:
    try:
        body, head = config[_COPY]["fingerprint"]
        fingerprint = Fingerprint(body=Digest(*body), head=Digest(*head))
        return parse_contract(config[_COPY]["contract"], CONFIG), fingerprint
    except (KeyError, TypeError):
        return None
