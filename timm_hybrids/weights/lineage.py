"""What a contract keeps, and what it loses, when its weights or their use change."""

from dataclasses import replace
from typing import Any

from ..contracts import CLASSES, RECALL, UNKNOWN, Contract, LabelType, Metric, Preprocessing

_EARLIER = "; before that, "
_PARENT_TERMS = "The parent was trained on "


def _lineage_licence(contract: Contract) -> str:
    """The licences of these weights and of those before them, since each may bind a new model."""
    licences = [] if contract.parent_license == UNKNOWN else contract.parent_license.split(_EARLIER)
    # Where these weights become the named parent, an earlier licence must not pass for theirs.
    is_named_parent = contract.source.startswith("hf-hub:") and contract.status != "unknown"
    if contract.license != UNKNOWN or is_named_parent:
        licences.insert(0, contract.license)
    return _EARLIER.join(dict.fromkeys(licences)) or UNKNOWN


def _as_parent(contract: Contract) -> str | None:
    if contract.source.startswith("hf-hub:"):
        return contract.source
    return contract.parent or (contract.name if contract.tag else None)


def derive(contract: Contract, **changes: Any) -> Contract:
    """The contract of other weights made from these.

    They have no tag, score or licence: those are the parent's.
    """
    child = replace(
        contract,
        parent=_as_parent(contract),
        parent_license=_lineage_licence(contract),
        notes=tuple(note for note in contract.notes if note.startswith(_PARENT_TERMS)),
        tag=None,
        command=None,
        license=UNKNOWN,
        source=UNKNOWN,
        checksum=UNKNOWN,
        metrics=(),
        embedding=(),
        settings=(),
        tag_thresholds=(),
        error_bound=None,
    )
    if changes.get("num_classes", contract.num_classes) != contract.num_classes:
        child = replace(child, task=CLASSES)  # A new head is timm's usual one.
    return replace(child, **changes)


def untagged(contract: Contract, **changes: Any) -> Contract:
    """The contract of the same weights in another form, which their tag and scores do not fit."""
    names = ["license", "embedding", "settings"]
    if changes.get("num_classes", contract.num_classes) == contract.num_classes:
        names += ["tag_thresholds", "error_bound"]
    kept = {name: getattr(contract, name) for name in names}
    other = derive(contract, **(kept | changes))
    if other.parent == contract.parent:
        return replace(other, parent_license=contract.parent_license)
    return other


def with_preprocessing(contract: Contract, preprocessing: Preprocessing) -> Contract:
    """The contract of the same weights behind other preprocessing.

    A drift reference holds only while `same_input(before, after)`.
    """
    changed = replace(contract, preprocessing=preprocessing)
    return changed if same_input(contract, changed) else untagged(changed, notes=contract.notes)


def _without_recalls(metric: Metric) -> Metric:
    details = tuple(detail for detail in metric.details if not detail.name.startswith(RECALL))
    return replace(metric, details=details)


def with_labels(
    contract: Contract, labels: tuple[str, ...] | None, label_type: LabelType = "text"
) -> Contract:
    """The contract with other names for its classes, and no score that uses the old ones."""
    metrics = contract.metrics
    if labels != contract.labels:
        metrics = tuple(map(_without_recalls, metrics))
    return replace(contract, labels=labels, label_type=label_type, metrics=metrics)


def same_input(first: Contract, second: Contract) -> bool:
    stated = [replace(contract.preprocessing, assumed=False) for contract in (first, second)]
    return stated[0] == stated[1]


def parent_terms(parent: Contract) -> tuple[str, ...]:
    """Terms of the pretraining data may bind whatever is trained from those weights."""
    notes = list(derive(parent).notes)
    if parent.data_terms != UNKNOWN:
        notes.insert(0, f"{_PARENT_TERMS}{parent.training_data}: {parent.data_terms}.")
    return tuple(dict.fromkeys(notes))
