"""Each image has any number of tags, or none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..contracts import Contract
from ..data.dataset import Dataset
from ..data.labels import NO_TAGS
from ..data.splits import Splits, make_folds
from ..errors import HybridsError, some
from ..features.training_data import TrainingData
from ..heads.targets import OutputScaling, Targets
from ..inference.model_run import ModelRun
from .base import CardText, PredictOptions
from .head_task import Calibrated, Doubts, Label
from .mirroring import MirroringTask
from .predictions import Guess, Predictions, predictions_of
from .scoring import (
    captioned_sheet,
    labelled_positions,
    overall_positions,
    score_splits,
)
from .tag_scores import TagScores, score_tags
from .trained import CROSS_VALIDATION, HeldOut, Trained

# This turns the solver's scores, near 0..1, into fair logits.
USUAL_SCALE = 8.0
# A tag is doubted when the others give it, or its absence, less than this probability.
DOUBTED_BELOW = 0.05


@dataclass(frozen=True, kw_only=True)
class TagTargets(Targets):
    """`values` are N×K zeros and ones. Each tag is standardised, so a rare one counts as much."""

    def _shares(self) -> Tensor:
        return self.weights() @ self.values / len(self)

    def _deviations(self) -> Tensor:
        return (self._shares() * (1 - self._shares())).clamp(min=1e-4).sqrt()

    def matrix(self) -> Tensor:
        return (self.values - self._shares()) / self._deviations()

    def output_scaling(self) -> OutputScaling:
        return OutputScaling(USUAL_SCALE * self._deviations(), USUAL_SCALE * (self._shares() - 0.5))

    def strata(self) -> np.ndarray:
        """Each image's rarest tag. Those with none, or a tag of one image, share a stratum."""
        counts = self.values.sum(0)
        rarity = self.values * torch.where(counts > 1, 1 / counts, 0)
        return torch.where(rarity.any(1), 1 + rarity.argmax(1), 0).numpy()


@dataclass(frozen=True, kw_only=True)
class _TagCalibration(Calibrated):
    """Each tag's calibrated logit is its output times `scale`, plus `offset`."""

    scale: Tensor
    offset: Tensor

    def probabilities(self, output: Tensor) -> Tensor:
        return (output * self.scale + self.offset).sigmoid()

    def tags(self, output: Tensor) -> Tensor:
        return self.probabilities(output) >= torch.tensor(self.tag_thresholds)


def _platt(output: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Each tag's scale and offset by Platt's method (1999), drawn a little to 1 and 0."""
    from scipy.optimize import minimize

    positives = truth.sum(0)
    negatives = len(truth) - positives
    # n images never prove more than (n + 1) / (n + 2).
    wanted = torch.where(truth > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2)).double()
    output = output.double()

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, offset = torch.from_numpy(flat).view(2, -1)
        scaled = output * log_scale.exp()
        logits = scaled + offset
        loss = (torch.nn.functional.softplus(logits) - wanted * logits).sum()
        loss += (log_scale.square() / 2 + offset.square() / 200).sum()
        errors = logits.sigmoid() - wanted
        gradient = [(errors * scaled).sum(0) + log_scale, errors.sum(0) + offset / 100]
        return float(loss), torch.cat(gradient).numpy()

    start = np.zeros(2 * truth.shape[1])
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    log_scale, offset = torch.from_numpy(best).float().view(2, -1)
    return log_scale.exp(), offset


def _thresholds(probabilities: Tensor) -> Tensor:
    """Those that give each tag the highest expected F1: half of that F1 (Lipton et al., 2014).

    They come from the probabilities and not from the labels, which a rare tag has too few of.
    """
    ordered = probabilities.sort(0, descending=True).values
    given = torch.arange(1, len(ordered) + 1)[:, None]
    expected_f1 = 2 * ordered.cumsum(0) / (given + ordered.sum(0))
    return expected_f1.amax(0) / 2


def _calibration(output: Tensor, truth: Tensor) -> _TagCalibration:
    scale, offset = _platt(output, truth)
    # A tag that no held-out image has keeps what the head gives.
    has_images = truth.any(0)
    scale = scale.where(has_images, 1)
    offset = offset.where(has_images, 0)
    thresholds = _thresholds((output * scale + offset).sigmoid()).where(has_images, 0.5)
    return _TagCalibration(
        notes=(), tag_thresholds=tuple(thresholds.tolist()), scale=scale, offset=offset
    )


def _tags_out_of_fold(output: Tensor, truth: Tensor, groups: np.ndarray) -> Tensor | None:
    """Each image's tags by a calibration that has not seen it. None for one group alone."""
    targets = TagTargets(values=truth, groups=groups, sample_weights=torch.ones(len(truth)))
    folds = make_folds(targets.strata(), groups, 5, seed=0, every_image=True)
    if folds.max() == 0:
        return None
    tags = torch.zeros_like(truth, dtype=torch.bool)
    for fold in np.unique(folds):
        others = folds != fold
        tags[~others] = _calibration(output[others], truth[others]).tags(output[~others])
    return tags


def _tag_names(contract: Contract) -> tuple[str, ...]:
    return contract.labels or tuple(map(str, range(contract.num_classes)))


def _true_tags(names: Sequence[str], data: Dataset, rows: np.ndarray) -> np.ndarray:
    """N×K booleans in the model's order. A tag that the data never names is absent."""
    assert data.targets is not None
    targets = data.targets[rows] == 1
    # A bare array has no names, so its columns are the model's.
    if data.target_names == tuple(map(str, range(len(names)))):
        return targets
    columns = {name: index for index, name in enumerate(data.target_names)}
    unknown = [name for name in columns if name not in names and targets[:, columns[name]].any()]
    if unknown:
        raise HybridsError(
            f"The model has no tag {some(unknown)}; it has {some(names)}. Rename those labels, or "
            "give the images without them."
        )
    absent = np.zeros(len(rows), bool)
    return np.stack([targets[:, columns[name]] if name in columns else absent for name in names], 1)


def _as_text(names: Sequence[str], tags: np.ndarray) -> str:
    return ";".join(name for name, given in zip(names, tags, strict=True) if given) or NO_TAGS


class Tags(MirroringTask):
    name = "tags"
    noun = "a model of tags"
    reads_labels_as = "tags"
    options = frozenset({"flip", "sample_weight", "maps"})
    scores_type = TagScores
    score_needs = "two images with a tag and two without, that are no copies and share no group"

    def targets(self, data: TrainingData, rows: np.ndarray) -> TagTargets:
        return TagTargets(
            values=data.splits.targets(rows),
            groups=data.images.groups(rows),
            sample_weights=data.sample_weights(rows),
        )

    def calibrate(
        self, data: TrainingData, trained: Trained, validation: HeldOut | None
    ) -> _TagCalibration:
        """Folds each tag's scale and offset into the head."""
        if validation is None:
            count = len(data.splits.classes)
            return _TagCalibration(
                notes=["No image could be held out to calibrate its probabilities on."],
                tag_thresholds=(0.5,) * count,
                scale=torch.ones(count),
                offset=torch.zeros(count),
            )
        calibration = _calibration(validation.outcomes.answers, validation.outcomes.truth)
        head = trained.model.get_classifier()
        head.weight.mul_(calibration.scale[:, None])
        head.bias.mul_(calibration.scale).add_(calibration.offset)
        pairs = zip(data.splits.classes, calibration.tag_thresholds, strict=True)
        thresholds = some((f"{name} {threshold:.3f}" for name, threshold in pairs), 50)
        note = (
            "The sigmoid of each output is a probability, calibrated on held-out images. "
            f"A tag is given from its threshold: {thresholds}."
        )
        return replace(calibration, notes=[note])

    def score(self, data: TrainingData, held_out: HeldOut, calibrated: Calibrated) -> TagScores:
        assert isinstance(calibrated, _TagCalibration)
        output = held_out.outcomes.answers
        truth = held_out.outcomes.truth
        groups = data.images.groups(held_out.rows)
        tags = None
        if held_out.name in ("val", CROSS_VALIDATION):  # These images set the thresholds.
            tags = _tags_out_of_fold(output, truth, groups)
        if tags is None:
            tags = calibrated.tags(output)
        return score_tags(truth.bool().numpy(), tags.numpy(), data.splits.classes, groups)

    def splits_for_advice(self, data: Dataset, rows: np.ndarray) -> Splits | None:
        assert data.targets is not None
        if not len(rows) or not np.ptp(data.targets[rows], axis=0).any():
            return None
        return Splits(data=data, classes=data.target_names, rows={"train": rows}, made=())

    def uncertainty(self, output: Tensor) -> Tensor:
        """By the tag that is nearest to an even chance."""
        margins = output.abs().amin(1)
        return (-margins / (margins.mean() + 1e-9)).exp()

    def contradicted(
        self, data: TrainingData, targets: Targets, output: Tensor, held_out: np.ndarray
    ) -> Doubts[Label]:
        positions = np.flatnonzero(held_out)
        truth = targets.values[positions]
        if not len(positions):
            return Doubts(positions, [])
        probabilities = _calibration(output[positions], truth).probabilities(output[positions])
        of_label = probabilities.where(truth > 0, 1 - probabilities)
        has_tag = truth.bool()
        # A tag that one or two images have may be a slip of the finger for one that they lack.
        is_rare = targets.values.sum(0) <= 2
        mistyped = (has_tag & is_rare).any(1, keepdim=True)
        lacking = ~has_tag & ~is_rare & (of_label < torch.where(mistyped, 0.5, DOUBTED_BELOW))
        spare = has_tag & (of_label < DOUBTED_BELOW).where(~is_rare, lacking.any(1, keepdim=True))
        doubted = lacking | spare
        likelier = (has_tag ^ doubted).numpy()
        order = of_label.where(doubted, 1).amin(1).argsort(stable=True)
        listed = order[doubted.any(1)[order]].numpy()
        names = np.array(data.splits.classes)
        return Doubts(positions[listed], [names[likelier[index]].tolist() for index in listed])

    def decisions(self, contract: Contract, output: Tensor) -> Tensor:
        thresholds = contract.tag_thresholds or (0.5,) * contract.num_classes
        return output.sigmoid() >= torch.tensor(thresholds)

    def answer(self, contract: Contract, run: ModelRun, options: PredictOptions) -> Predictions:
        names = _tag_names(contract)
        output = torch.from_numpy(run.kept[0])
        probabilities = output.sigmoid().numpy()
        tags = self.decisions(contract, output).numpy()
        labelled = labelled_positions(run)
        truth = _true_tags(names, run.data, run.rows) if len(labelled) else None
        true_labels: list[str | None] = [None] * len(run.rows)
        for position in labelled:
            assert truth is not None
            true_labels[position] = _as_text(names, truth[position])
        predictions = predictions_of(
            run,
            self.name,
            labels=np.array([_as_text(names, row) for row in tags]),
            classes=np.array(names),
            true_labels=true_labels,
            probabilities=probabilities if options.keep_probabilities else None,
            tops=[tuple(map(Guess, names, row)) for row in probabilities.tolist()],
            tags=tags,
        )
        if truth is None:
            return predictions
        scores = score_splits(
            run, lambda chosen: score_tags(truth[chosen], tags[chosen], names, run.groups[chosen])
        )
        overall = overall_positions(run)
        accuracy = float((truth[overall] == tags[overall]).all(1).mean())
        return replace(predictions, scores=scores, accuracy=accuracy)

    def summary(self, labels: Sequence[str]) -> str:
        return f"{len(labels)} tags"

    def card_text(self, contract: Contract, images: str) -> CardText:
        return CardText(
            title=f"Model that tags {images}: {some(_tag_names(contract), 4)}",
            pipeline=None,  # That pipeline would make the tags compete in a softmax.
            tags=("image-classification", "multi-label"),
            shown="found.classes[found.tags[0]], found.probabilities[0]",
            shown_in_timm="output.sigmoid()",
            outputs_heading="Tags",
            purpose="For tagging images",
            limits=(
                "Other channels, sizes, polarity or subjects can give confident wrong answers; "
                "`timm-hybrids check` looks for that."
            ),
        )

    def picture(self, predictions: Predictions, run: ModelRun) -> Figure:
        """The images with wrong tags or, where none is known, the least sure ones."""
        rows = predictions.predictions
        sureness = np.abs(run.kept[0]).min(1)
        wrong = np.flatnonzero([row.true_label not in (None, row.label) for row in rows])
        if len(wrong):
            chosen = wrong[np.argsort(-sureness[wrong], kind="stable")]
            return captioned_sheet(
                predictions, run, chosen, f"{len(wrong)} images with wrong tags", self
            )
        chosen = np.argsort(sureness, kind="stable")
        return captioned_sheet(predictions, run, chosen, "the least sure images", self)
