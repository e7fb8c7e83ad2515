"""What learning hands to assessment, and what assessment hands back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..contracts import UNKNOWN, Branch, Contract, Metric
from ..features.training_data import TrainingData
from ..features.views import View, stored_views, with_summaries
from ..heads.solver import Head
from ..inference.learnt import learnt_record, scored_apart
from ..inference.run import on_device
from ..inference.shift.reference import SIZE, FoldModel, Look, Reference, looking_with
from ..models.builder import outer_guard
from ..models.outputs import ModelOutputs
from ..weights.configs import sync_cfg
from ..weights.lineage import derive, parent_terms
from ..weights.provenance import stamp
from .good_only.detections import Detection

CROSS_VALIDATION = "cross-validation"


class SplitScores(Protocol):
    """How well one split was answered. Each task has its own kind."""

    @property
    def accuracy(self) -> float | None: ...

    def headline(self) -> str:
        """One line. What comes before its first semicolon can stand alone."""

    def details(self) -> list[str]: ...

    def metrics(self, data: str) -> list[Metric]:
        """As a contract stores them. `data` names the images."""

    def cautions(self, split: str) -> list[str]:
        """Why these scores say less than they seem to: one warning each."""


def main_split(names: Iterable[str]) -> str | None:
    """The split whose scores to believe: no choice was made by the test images."""
    unseen = [name for name in names if not name.endswith(scored_apart("all"))]
    preferred = [name for name in ("test", CROSS_VALIDATION, "val") if name in unseen]
    return next(iter(preferred + unseen), None)


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """What a model gave for some labelled images. Every field has a row for each."""

    truth: Tensor
    answers: Tensor

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        names = [column.name for column in fields(parts[0])]
        columns = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **columns)

    def part(self, chosen: np.ndarray) -> Self:
        return replace(self, **{one.name: getattr(self, one.name)[chosen] for one in fields(self)})


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """Outcomes for some rows, each by a model that had not learnt it.

    Args:
        name: That of the split.
        rows: The images.
        outcomes: What they got.
        expected: What the final model, with more labels, would give; it is calibrated by this.
        headroom: How far the interval is widened upward for the same reason.
        floor: How far down the interval must reach, where these scores also chose the model.
    """

    name: str
    rows: np.ndarray
    outcomes: Outcomes
    expected: Outcomes | None = None
    headroom: float = 0.0
    floor: float = 1.0

    def part(self, chosen: np.ndarray) -> Self:
        return replace(
            self,
            rows=self.rows[chosen],
            outcomes=self.outcomes.part(chosen),
            expected=self.expected and self.expected.part(chosen),
        )


class Epoch(TypedDict):
    """The validation figures are None where no image was held out."""

    epoch: int
    train_loss: float
    val_loss: float | None
    val_accuracy: float | None
    val_balanced_accuracy: float | None
    seconds: float


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    interrupted: bool = False


@dataclass(frozen=True, kw_only=True)
class Trained:
    """A model that has learnt, but is not yet calibrated or scored.

    Args:
        model: A timm model.
        method: How it learnt.
        reason: Why so, in a sentence or two.
        learnt: The rows that taught it.
        parent: The weights that it started from.
        held_out: Its outcomes in validation or cross-validation.
        settings: How it was trained, for the card.
        branches: What it reads, if it is made of views.
        frozen_views: Those views, while its backbones are still those of the table of features.
        fold_heads: The heads of cross-validation.
        fold_models: The models of cross-validation, if more than a head learnt.
        history: Its epochs.
        reference: What its data looked like, where learning already shows that.
        strays: Rows that were left out as unlike the rest.
    """

    model: Any
    method: str
    reason: str
    learnt: np.ndarray
    parent: Contract | None
    held_out: HeldOut | None = None
    settings: dict[str, object] = field(default_factory=dict)
    branches: tuple[Branch, ...] = ()
    frozen_views: Sequence[View] = ()
    fold_heads: Sequence[Head] = ()
    fold_models: Sequence[FoldModel] = ()
    history: History = field(default_factory=History)
    reference: Reference = field(default_factory=dict)
    strays: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """`main_outcomes` are those of the split whose scores to believe."""

    contract: Contract
    reference: Reference
    scores: dict[str, SplitScores] = field(default_factory=dict)
    main_outcomes: Outcomes | None = None
    detection: Detection | None = None
    balanced: bool = False


def look_at(data: TrainingData, trained: Trained, with_layers: bool = False) -> Look:
    """Gives what the model makes of any rows: from the table, while its backbones are frozen."""
    if not trained.frozen_views:
        model = on_device(trained.model, data.settings.device)
        return looking_with(model, data.images, with_layers)
    layers = trained.model.novelty_layers() if with_layers else []
    table_views = stored_views(with_summaries(trained.frozen_views))
    wanted = {stored: table_views[stored] for stored in trained.model.views_for(layers)}

    @torch.no_grad()
    def look(rows: np.ndarray) -> Iterable[ModelOutputs]:
        for _, columns in data.features.stream(list(wanted.values()), rows):
            features = {stored: columns[view] for stored, view in wanted.items()}
            yield trained.model.outputs_from_views(features, layers)

    return look


def contract_of(
    data: TrainingData, trained: Trained, task: str, metrics: Sequence[Metric], notes: Sequence[str]
) -> Contract:
    dataset = data.dataset
    height, width = data.preprocessing.size
    colour = "grey" if data.preprocessing.channels == 1 else "RGB"
    settings = {
        "method": trained.method,
        "training images": len(trained.learnt),
        "seed": data.settings.seed,
        **trained.settings,
    }
    inherited = derive(trained.parent) if trained.parent else None
    # Branches state the terms of their own backbones.
    terms = parent_terms(trained.parent) if trained.parent and not trained.branches else ()
    return Contract(
        architecture=trained.model.pretrained_cfg["architecture"],
        preprocessing=data.preprocessing,
        num_classes=len(data.splits.classes),
        task=task,
        status="trained",
        labels=data.splits.classes,
        label_type=dataset.label_type,
        training_data=dataset.title,
        domain=f"{dataset.title} as {height}×{width} {colour} images",
        data_terms=dataset.terms,
        source="trained with timm_hybrids",
        parent=inherited.parent if inherited else None,
        parent_license=inherited.parent_license if inherited else UNKNOWN,
        metrics=tuple(metrics),
        notes=(trained.reason, *notes, *terms),
        settings=tuple((name, str(value)) for name, value in settings.items()),
        branches=trained.branches,
    )


def stamp_trained(
    data: TrainingData, trained: Trained, contract: Contract, reference: Reference
) -> None:
    """Makes the model know its classes, preprocessing, scores and training images."""
    few = trained.learnt[:: len(trained.learnt) // 4 + 1]
    size = torch.from_numpy(data.dataset.image.sizes(few)).long().median(0).values
    reference = reference | {SIZE: size} | learnt_record(data.images, trained.learnt)
    sync_cfg(trained.model.pretrained_cfg, contract)
    stamp(trained.model, contract, reference)
    guard = outer_guard(trained.model)
    if guard:
        guard.watch(data.preprocessing)
