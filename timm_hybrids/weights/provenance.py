"""Where a model's weights came from, and whether they are still those weights."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import timm
from torch import nn

from ..contracts import (
    UNKNOWN,
    Contract,
    Preprocessing,
    derive,
    parent_terms,
    same_input,
    untagged,
    with_labels,
    with_preprocessing,
)
from ..errors import HybridsError
from .configs import cfg_of_config, contract_from_cfg, read_travelling_copy, sync_cfg
from .fingerprints import Fingerprint, fingerprint_of
from .key_maps import Tensors
from .load_state import head_weight

_ATTRIBUTE = "_hybrids_origin"


@dataclass(frozen=True)
class Origin:
    contract: Contract
    fingerprint: Fingerprint | None = None
    reference: Tensors | None = None

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        contract = with_preprocessing(self.contract, preprocessing)
        reference = self.reference if same_input(contract, self.contract) else None
        return replace(self, contract=contract, reference=reference)

    def with_weights(self, now: Fingerprint | None) -> Self:
        """What still holds of weights that now have this fingerprint."""
        known, then = self.contract, self.fingerprint
        if then is None:
            return replace(self, contract=replace(known, status="unknown"))
        body, head = (
            (then.body.change_to(now.body), then.head.change_to(now.head))
            if now
            else ("changed", "changed")
        )
        if body == head == "same":
            return self
        # A retrained head of the same width may stand for other classes.
        labels = None if head == "changed" else known.labels
        contract = untagged(known)
        if "changed" in (body, head):
            unknown = dict.fromkeys(("training_data", "domain", "data_terms"), UNKNOWN)
            embedding = () if body == "changed" else known.embedding
            contract = derive(
                known, labels=labels, embedding=embedding, status="changed", **unknown
            )
            contract = replace(contract, notes=parent_terms(known))
        return replace(self, contract=contract, fingerprint=now, reference=None)


def stamp(model: Any, contract: Contract, reference: Tensors | None = None) -> None:
    """Declare that the model's present weights are the ones that the contract describes."""
    now = fingerprint_of(model.state_dict(), getattr(model, "pretrained_cfg", {}))
    setattr(model, _ATTRIBUTE, Origin(contract, now, reference))


def contract_of_config(
    config: Mapping[str, Any], now: Fingerprint | None, *, trust_labels: bool
) -> Contract:
    """The contract of weights that come with a config.json alone, as those that went through transformers do.

    transformers saves the old `label_names` even after it was given new ones. So unless `trust_labels`, names that
    are still those of a head that has since changed count as unknown.
    """
    cfg = cfg_of_config(config)
    stated, carried = replace(contract_from_cfg(cfg), tag=None), read_travelling_copy(config)
    if carried is None:
        return stated
    origin = Origin(*carried).with_weights(now)
    contract = origin.with_preprocessing(origin.contract.preprocessing.with_cfg(cfg)).contract
    contract = _with_classes(contract, stated.num_classes)
    if stated.license != carried[0].license:
        contract = replace(contract, license=stated.license)
    if stated.labels != carried[0].labels:
        return with_labels(contract, stated.labels)
    return with_labels(contract, stated.labels, carried[0].label_type) if trust_labels else contract


def _with_classes(contract: Contract, classes: int) -> Contract:
    if classes == contract.num_classes:
        return contract
    return (derive if classes else untagged)(
        contract, num_classes=classes, labels=None, embedding=contract.embedding
    )


def _unrecorded(cfg: Mapping[str, Any]) -> Origin:
    """Nothing tells whether one of timm's own models still has the weights that its cfg's licence is for."""
    stated = contract_from_cfg(cfg)
    return Origin(replace(stated, license=UNKNOWN, parent_license=stated.license))


def _out_of_transformers(wrapper: Any) -> Any:
    """transformers builds its timm model bare, and keeps what it knows of the weights in a config of its own."""
    model = copy.copy(
        wrapper.timm_model
    )  # The same layers under another record, so the caller's stays as it is.
    names = [name for _, name in sorted(wrapper.config.id2label.items())]
    config = wrapper.config.to_dict() | {"num_classes": model.num_classes, "label_names": names}
    config.setdefault("pretrained_cfg", model.pretrained_cfg)
    contract = contract_of_config(
        config, fingerprint_of(model.state_dict(), model.pretrained_cfg), trust_labels=True
    )
    model.pretrained_cfg = model.default_cfg = dict(model.pretrained_cfg)
    sync_cfg(model.pretrained_cfg, contract)
    stamp(model, contract)
    return model


def bare(model: Any) -> Any:
    """The timm model inside DistributedDataParallel, AveragedModel, torch.compile or transformers' wrapper."""
    inside = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    if "timm_model" in inside and hasattr(getattr(model, "config", None), "id2label"):
        return _out_of_transformers(model)
    for name in ("module", "_orig_mod", "timm_model"):
        if name in inside:
            return bare(inside[name])
    if not hasattr(model, "pretrained_cfg"):
        raise HybridsError(f"Expected a model from timm.create_model, got {type(model).__name__}.")
    return model


def origin_of(model: Any) -> Origin:
    """The model's contract as it stands now; the drift reference only while the weights are unchanged."""
    model = bare(model)
    cfg, state = model.pretrained_cfg, model.state_dict()
    recorded = getattr(model, _ATTRIBUTE, None)
    origin = recorded.with_weights(fingerprint_of(state, cfg)) if recorded else _unrecorded(cfg)
    head = head_weight(
        state, cfg
    )  # `num_classes` stays as it was when a layer is assigned by hand.
    classes = getattr(model, "num_classes", 0) if head is None else len(head)
    origin = replace(origin, contract=_with_classes(origin.contract, classes))
    # Users set the cfg's preprocessing by hand, and `set_input_size` changes the size.
    known, live = origin.contract.preprocessing, timm.models.get_model_input_config(model)
    channels, *size = live["input_size"]
    stated = known.with_cfg(cfg).for_input(channels, size if live["fixed_input_size"] else None)
    return origin if stated.to_cfg() == known.to_cfg() else origin.with_preprocessing(stated)
