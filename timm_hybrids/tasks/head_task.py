"""What the tasks share that learn from labels, by a linear head on the table of features."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.spec import ImageSpec
from ..data.splits import Splits, given_splits, make_folds, spare_test
from ..errors import HybridsError, option
from ..features.branches import describe, main_parent
from ..features.candidates import candidates, input_size
from ..features.training_data import TrainingData
from ..features.views import Pretrained, View, raw_input
from ..heads.search import HeadSearch
from ..heads.solver import GivesHeads, Head, cross_validate
from ..heads.targets import Targets
from ..inference.learnt import scored_apart
from ..inference.model_run import ModelRun
from ..inference.shift.reference import NO_ROWS, Reference, make_reference
from .base import LearningOptions, PredictOptions, Task
from .trained import (
    CROSS_VALIDATION,
    Assessment,
    HeldOut,
    Outcomes,
    SplitScores,
    Trained,
    contract_of,
    look_at,
    main_split,
)

FOLDS = 5
# What joins the foundation model for colour or larger images.
RIVALS = ("efficientnet_b0.ra_in1k", "resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m")

# A label as the user would give it: a class, a number, or some tags.
Label = str | int | float | list[str]
Likelier = TypeVar("Likelier")


class Doubts(NamedTuple, Generic[Likelier]):
    """Labels that the others contradict, the most doubtful first, and what those speak for."""

    positions: np.ndarray
    likelier: list[Likelier]


class Folds(NamedTuple):
    """Every row that may be learnt, and the fold that holds each out, or -1."""

    rows: np.ndarray
    numbers: np.ndarray

    def held_out(self, fold: int) -> np.ndarray:
        return self.rows[self.numbers == fold]


@dataclass(frozen=True, kw_only=True)
class Calibrated:
    """What calibration found: sentences for the card, and the contract's fields of these names.

    A classifier's logits were divided by `temperature`.
    """

    notes: Sequence[str]
    temperature: float = 1.0
    tag_thresholds: tuple[float, ...] = ()
    error_bound: float | None = None


def _no_maps() -> HybridsError:
    return HybridsError(
        f"{option('maps')} needs a linear head on feature maps, as this release's `fit` makes "
        f"without {option('model')}; fit again with {option('method', 'head')}."
    )


def evidence_shades(evidence: np.ndarray) -> np.ndarray:
    """From 0 where nothing speaks for the answer to 1 at the image's strongest evidence."""
    return evidence.clip(min=0) / max(float(evidence.max()), 1e-12)


class HeadTask(Task):
    # Whether the largest output names a class, about which familiar images cluster.
    has_classes: ClassVar[bool] = False
    # What it takes to get a score.
    score_needs: ClassVar[str]

    @abstractmethod
    def targets(self, data: TrainingData, rows: np.ndarray) -> Targets: ...

    def outcomes(self, output: Tensor, truth: Tensor) -> Outcomes:
        return Outcomes(truth=truth, answers=output)

    @abstractmethod
    def calibrate(
        self, data: TrainingData, trained: Trained, validation: HeldOut | None
    ) -> Calibrated:
        """May change the model's head."""

    @abstractmethod
    def score(self, data: TrainingData, held_out: HeldOut, calibrated: Calibrated) -> SplitScores:
        """The outcomes are from before the calibration."""

    @abstractmethod
    def splits_for_advice(self, data: Dataset, rows: np.ndarray) -> Splits | None:
        """These labelled rows as a train split; None while they are too few for any head."""

    @abstractmethod
    def uncertainty(self, output: Tensor) -> Tensor:
        """For each image, from 1 where a head cannot tell its label to 0 where it is sure."""

    @abstractmethod
    def contradicted(
        self, data: TrainingData, targets: Targets, output: Tensor, held_out: np.ndarray
    ) -> Doubts[Label]:
        """`output` is from heads that did not learn from the image, where `held_out` says so."""

    def is_balanced(self, data: TrainingData) -> bool:
        """Whether uneven classes are given equal weight."""
        return False

    def split(self, data: Dataset) -> Splits:
        return given_splits(data)

    def splits_to_make(self, splits: Splits, max_labels: int | None) -> Sequence[str]:
        return spare_test(splits, max_labels)

    def preprocessing(self, spec: ImageSpec, options: LearningOptions) -> Preprocessing:
        return spec.onto(raw_input(spec.channels, options.size or input_size(spec.size)))

    def hub_backbones(self, spec: ImageSpec, options: LearningOptions) -> Sequence[str]:
        """A model for a device has no room for the larger rivals, so they are not fetched."""
        return super().hub_backbones(spec, options) if options.max_parameters else RIVALS

    def folds(self, data: TrainingData) -> Folds:
        """A validation split is the one fold."""
        train = data.splits.rows["train"]
        val = data.splits.rows.get("val")
        if val is not None:
            return Folds(np.concatenate([train, val]), np.repeat([-1, 0], [len(train), len(val)]))
        targets = self.targets(data, train)
        return Folds(train, make_folds(targets.strata(), targets.groups, FOLDS, data.settings.seed))

    def held_out_by_folds(self, data: TrainingData, folds: Folds, outcomes: Outcomes) -> HeldOut:
        """`outcomes` are those of the folds, one after another."""
        rows = np.concatenate([folds.held_out(fold) for fold in range(folds.numbers.max() + 1)])
        name = "val" if "val" in data.splits.rows else CROSS_VALIDATION
        return HeldOut(name=name, rows=rows, outcomes=outcomes)

    def cross_validate(
        self, data: TrainingData, heads: GivesHeads, folds: Folds, repeats: int = 1
    ) -> tuple[list[Head], HeldOut | None]:
        """Each fold's head, and their outcomes.

        `heads` may learn from each image several times over, of which only the first is scored.
        """
        fold_heads = []
        parts = []
        for number, fold in enumerate(cross_validate(heads, np.tile(folds.numbers, repeats))):
            truth = data.splits.targets(folds.held_out(number))
            fold_heads.append(fold.head)
            parts.append(self.outcomes(fold.outputs[: len(truth)], truth))
        if not parts:
            return [], None
        return fold_heads, self.held_out_by_folds(data, folds, Outcomes.join(parts))

    def with_head(self, data: TrainingData, head: Head, rows: np.ndarray, **args: bool) -> Trained:
        """The model of a head that learnt these rows. `args` are for its constructor."""
        return Trained(
            model=head.model(data.preprocessing.input_size, **args),
            method="head",
            reason="",
            learnt=rows,
            parent=main_parent(head.views),
            settings={"head": "ridge regression", "features": head.layer.weight.shape[1]},
            branches=describe(head.views, data.preprocessing.size),
            frozen_views=head.views,
        )

    def candidate_views(
        self, backbones: Sequence[Pretrained], input_size: Sequence[int], options: LearningOptions
    ) -> list[View]:
        """The views to choose among, for a C×H×W input, cheapest branches first."""
        return candidates(backbones, input_size, enlarge=options.max_parameters is None)

    def search(
        self,
        data: TrainingData,
        backbones: Sequence[Pretrained],
        rows: np.ndarray,
        targets: Targets,
        options: LearningOptions,
    ) -> GivesHeads:
        """Chooses the views for these rows of the table."""
        views = self.candidate_views(backbones, data.preprocessing.input_size, options)
        return HeadSearch(
            data.features, views, rows, targets, data.settings.seed, options.max_parameters
        )

    def learn(
        self, data: TrainingData, backbones: Sequence[Pretrained], options: LearningOptions
    ) -> Trained:
        folds = self.folds(data)
        rows = folds.rows
        repeats = 2 if options.flip else 1
        if options.flip:
            rows = np.concatenate([rows, data.images.mirrored(rows)])
        targets = self.targets(data, np.tile(folds.rows, repeats))
        search = self.search(data, backbones, rows, targets, options)
        fold_heads, held_out = self.cross_validate(data, search, folds, repeats)
        return replace(
            self.with_head(data, search.head(), folds.rows),
            reason="A linear head learnt from the frozen features of the views that helped.",
            held_out=held_out,
            fold_heads=fold_heads,
        )

    def outcomes_on(self, data: TrainingData, trained: Trained, rows: np.ndarray) -> Outcomes:
        truth = data.splits.targets(rows)
        parts = []
        start = 0
        for batch in look_at(data, trained)(rows):
            end = start + len(batch.output)
            parts.append(self.outcomes(batch.output.float().cpu(), truth[start:end]))
            start = end
        return Outcomes.join(parts)

    def _held_out_parts(self, data: TrainingData, trained: Trained) -> dict[str, HeldOut]:
        """What each split gave. Images of a group that the model learnt get a name of their own."""
        splits = [trained.held_out] if trained.held_out else []
        for name, rows in data.splits.rows.items():
            if name not in ("train", "val"):
                outcomes = self.outcomes_on(data, trained, rows)
                splits.append(HeldOut(name=name, rows=rows, outcomes=outcomes))
        parts = {}
        for split in splits:
            learnt_groups = data.images.groups(np.setdiff1d(trained.learnt, split.rows))
            seen = np.isin(data.images.groups(split.rows), learnt_groups)
            seen &= split.name != CROSS_VALIDATION
            if not seen.all():
                parts[split.name] = split.part(~seen)
            if seen.any():
                parts[scored_apart(split.name)] = split.part(seen)
        return parts

    def _reference(self, data: TrainingData, trained: Trained) -> Reference:
        """Of the training and validation images alone: a test split may be shifted on purpose."""
        frozen = bool(trained.frozen_views)
        unseen = NO_ROWS
        if trained.held_out and not frozen and not trained.fold_models:
            unseen = trained.held_out.rows
        # A fold that chose other views has other layers.
        alike = [
            fold
            for fold in trained.fold_models
            if fold.model.novelty_layers() == trained.model.novelty_layers()
            and fold.model.state_dict().keys() == trained.model.state_dict().keys()
        ]
        return make_reference(
            data.images,
            look_at(data, trained, with_layers=True),
            has_classes=self.has_classes,
            learnt=np.setdiff1d(trained.learnt, unseen),
            held_out=unseen,
            folds=alike,
            frozen=frozen,
        )

    @torch.no_grad()
    def assess(self, data: TrainingData, trained: Trained) -> Assessment:
        parts = self._held_out_parts(data, trained)
        validation = parts.get(trained.held_out.name) if trained.held_out else None
        calibrated = self.calibrate(data, trained, validation)
        scores = {name: self.score(data, part, calibrated) for name, part in parts.items()}
        split = main_split(scores)
        if split:
            cautions = scores[split].cautions(split)
        else:
            cautions = [f"There is no score: that takes {self.score_needs}."]
        for caution in cautions:
            warnings.warn(caution, stacklevel=4)

        notes = list(calibrated.notes)
        if trained.history.interrupted and trained.history.epochs:
            notes.append(f"Training was interrupted after {len(trained.history.epochs)} epoch(s).")
        metrics = [
            metric
            for name, split_scores in scores.items()
            for metric in split_scores.metrics(f"{data.dataset.title}, {name}")
        ]
        contract = replace(
            contract_of(data, trained, self.name, metrics, notes + cautions),
            tag_thresholds=calibrated.tag_thresholds,
            error_bound=calibrated.error_bound,
        )
        return Assessment(
            contract=contract,
            reference=self._reference(data, trained),
            scores=scores,
            main_outcomes=parts[split].outcomes if split else None,
            balanced=self.is_balanced(data),
        )

    def require_possible(self, contract: Contract, images: int, options: PredictOptions) -> None:
        if options.maps and contract.architecture != "branched_classifier":
            raise _no_maps()

    def maps(self, run: ModelRun) -> Iterator[np.ndarray]:
        """Positive where the image speaks for its answer, and negative where against."""
        if not run.maps:
            raise _no_maps()
        for grid, size in zip(run.maps, run.data.image.sizes(run.rows).tolist(), strict=True):
            yield F.interpolate(grid[None, None], size, mode="bilinear")[0, 0].numpy()

    def map_shades(self, run: ModelRun) -> Iterator[np.ndarray]:
        for evidence in self.maps(run):
            yield (255 * evidence_shades(evidence)).round().astype(np.uint8)

    def heat(self, run: ModelRun, positions: Sequence[int]) -> list[np.ndarray]:
        """What `image_sheet` draws over these images; nothing if the model gives no maps."""
        if not run.maps:
            return []
        # Squared, so that faint evidence does not hide the image.
        return [evidence_shades(run.maps[position].numpy()) ** 2 for position in positions]
