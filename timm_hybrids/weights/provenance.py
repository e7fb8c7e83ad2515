"""Where a model's weights came from, and whether they are still those weights."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import timm
from torch import nn

from ..contracts import UNKNOWN, Contract, Preprocessing
from ..errors import HybridsError
from .configs import HubConfig, cfg_of_config, contract_from_cfg, read_travelling_copy, sync_cfg
from .fingerprints import Change, Fingerprint, fingerprint_of
from .key_maps import Tensors
from .lineage import derive, parent_terms, same_input, untagged, with_labels, with_preprocessing
from .load_state import head_weight
from .timm_types import PretrainedCfg, TimmModel, is_timm_model

_ATTRIBUTE = "_hybrids_origin"


@dataclass(frozen=True)
class Origin:
    """A contract and a shift reference, and the fingerprint of the weights that they describe."""

    contract: Contract
    fingerprint: Fingerprint | None = None
    reference: Tensors | None = None

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        contract = with_preprocessing(self.contract, preprocessing)
        reference = self.reference if same_input(contract, self.contract) else None
        return replace(self, contract=contract, reference=reference)

    def with_weights(self, fingerprint: Fingerprint | None) -> Self:
        """What still holds of weights that now have this fingerprint."""
        if self.fingerprint is None:
            return replace(self, contract=replace(self.contract, status="unknown"))
        body: Change = "changed"
        head: Change = "changed"
        if fingerprint:
            body = self.fingerprint.body.change_to(fingerprint.body)
            head = self.fingerprint.head.change_to(fingerprint.head)
        if body == head == "same":
            return self
        contract = _after_change(self.contract, body, head)
        return replace(self, contract=contract, fingerprint=fingerprint, reference=None)


def _after_change(contract: Contract, body: Change, head: Change) -> Contract:
    if "changed" not in (body, head):  # They were only rounded.
        return untagged(contract)
    return derive(
        contract,
        status="changed",
        # A retrained head of the same width may stand for other classes.
        labels=None if head == "changed" else contract.labels,
        embedding=() if body == "changed" else contract.embedding,
        training_data=UNKNOWN,
        domain=UNKNOWN,
        data_terms=UNKNOWN,
        notes=parent_terms(contract),
    )


def stamp(model: nn.Module, contract: Contract, reference: Tensors | None = None) -> None:
    """Declare that the model's present weights are the ones that the contract describes."""
    cfg = model.pretrained_cfg if is_timm_model(model) else PretrainedCfg()
    fingerprint = fingerprint_of(model.state_dict(), cfg)
    setattr(model, _ATTRIBUTE, Origin(contract, fingerprint, reference))


def contract_of_config(
    config: HubConfig, fingerprint: Fingerprint | None, *, trust_labels: bool
) -> Contract:
    """The contract of weights that come with a config.json alone, as they do from transformers.

    transformers saves the old `label_names` even after it was given new ones. So unless
    `trust_labels`, names that are still those of a head that has since changed count as unknown.
    """
    cfg = cfg_of_config(config)
    stated = replace(contract_from_cfg(cfg), tag=None)
    travelling_copy = read_travelling_copy(config)
    if travelling_copy is None:
        return stated

    saved, saved_fingerprint = travelling_copy
    origin = Origin(saved, saved_fingerprint).with_weights(fingerprint)
    origin = origin.with_preprocessing(origin.contract.preprocessing.with_cfg(cfg))
    contract = _with_classes(origin.contract, stated.num_classes)

    # What was edited in the config since it was saved is meant.
    if stated.license != saved.license:
        contract = replace(contract, license=stated.license)
    if stated.labels != saved.labels:
        return with_labels(contract, stated.labels)
    if trust_labels:
        return with_labels(contract, stated.labels, saved.label_type)
    return contract


def _with_classes(contract: Contract, classes: int) -> Contract:
    if classes == contract.num_classes:
        return contract
    # A new head makes other weights. Without a head they are the same ones, in another form.
    remake = derive if classes else untagged
    return remake(contract, num_classes=classes, labels=None, embedding=contract.embedding)


def _unrecorded_origin(cfg: PretrainedCfg) -> Origin:
    """Nothing tells whether one of timm's models still has the weights that its licence is for."""
    stated = contract_from_cfg(cfg)
    return Origin(replace(stated, license=UNKNOWN, parent_license=stated.license))


def _out_of_transformers(wrapper: Any) -> TimmModel:
    """transformers builds its timm model bare, and keeps what it knows in a config of its own."""
    # The same layers under another record, so that the caller's model stays as it is.
    model = copy.copy(wrapper.timm_model)
    config = wrapper.config.to_dict()
    config["num_classes"] = model.num_classes
    config["label_names"] = [name for _, name in sorted(wrapper.config.id2label.items())]
    config.setdefault("pretrained_cfg", model.pretrained_cfg)

    fingerprint = fingerprint_of(model.state_dict(), model.pretrained_cfg)
    contract = contract_of_config(config, fingerprint, trust_labels=True)
    model.pretrained_cfg = model.default_cfg = dict(model.pretrained_cfg)
    sync_cfg(model.pretrained_cfg, contract)
    stamp(model, contract)
    return model


def bare(model: object) -> TimmModel:
    """The timm model inside DistributedDataParallel, AveragedModel, compile or transformers."""
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    if "timm_model" in children and hasattr(getattr(model, "config", None), "id2label"):
        return _out_of_transformers(model)
    for name in ("module", "_orig_mod", "timm_model"):
        if name in children:
            return bare(children[name])
    if not is_timm_model(model):
        raise HybridsError(f"Expected a model from timm.create_model, got {type(model).__name__}.")
    return model


def _with_live_preprocessing(origin: Origin, model: TimmModel) -> Origin:
    """Users set the cfg's preprocessing by hand, and `set_input_size` changes the size."""
    live_input = timm.models.get_model_input_config(model)
    channels, height, width = live_input["input_size"]
    size = (height, width) if live_input["fixed_input_size"] else None
    recorded = origin.contract.preprocessing
    live = recorded.with_cfg(model.pretrained_cfg).for_input(channels, size)
    return origin if live.to_cfg() == recorded.to_cfg() else origin.with_preprocessing(live)


def origin_of(model: nn.Module) -> Origin:
    """The model's contract as it stands now, and its shift reference if nothing has changed."""
    model = bare(model)
    cfg = model.pretrained_cfg
    state = model.state_dict()
    recorded = getattr(model, _ATTRIBUTE, None)
    if recorded:
        fingerprint = fingerprint_of(state, cfg)
        origin = recorded.with_weights(fingerprint)
    else:
        origin = _unrecorded_origin(cfg)

    # `num_classes` stays as it was when a head is assigned by hand.
    head = head_weight(state, cfg)
    classes = getattr(model, "num_classes", 0) if head is None else len(head)
    origin = replace(origin, contract=_with_classes(origin.contract, classes))
    return _with_live_preprocessing(origin, model)
