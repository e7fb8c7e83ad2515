"""Each image has a number: a reading, a count or an angle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..contracts import Contract
from ..data.dataset import Dataset
from ..data.splits import Splits
from ..features.training_data import TrainingData
from ..heads.targets import OutputScaling, Targets
from ..inference.model_run import ModelRun
from ..output import plots
from .base import CardText, PredictOptions
from .head_task import Calibrated, Doubts, Label
from .mirroring import MirroringTask, MirrorTrial
from .number_scores import NumberScores, score_numbers
from .predictions import Predictions, predictions_of
from .scoring import captioned_sheet, labelled_positions, score_splits
from .trained import HeldOut, Trained

COVERAGE = 0.9
# A label is doubted when its error is this many times the usual one.
DOUBTED_ERROR = 5.0
FEWEST_TO_DOUBT = 10


@dataclass(frozen=True, kw_only=True)
class NumberTargets(Targets):
    """`values` are N×1. The solver gets them standardised."""

    def output_scaling(self) -> OutputScaling:
        shares = self.weights().double() / len(self)
        mean = shares @ self.values.double()
        deviation = (shares @ (self.values - mean).square()).sqrt()
        return OutputScaling(scale=deviation.where(deviation > 0, 1).float(), offset=mean.float())

    def matrix(self) -> Tensor:
        scale, offset = self.output_scaling()
        return (self.values - offset) / scale

    def strata(self) -> np.ndarray:
        """The lower and the upper half, or with more images up to five such parts."""
        parts = min(5, max(2, len(self) // 10))
        return self.values[:, 0].argsort(stable=True).argsort().numpy() * parts // len(self)


def _error_bound(errors: np.ndarray) -> float | None:
    """What a new error stays within with the chance COVERAGE, as in conformal prediction."""
    rank = math.ceil(COVERAGE * (len(errors) + 1))
    return float(np.sort(errors)[rank - 1]) if rank <= len(errors) else None


def _predicted_against_true(truth: np.ndarray, answers: np.ndarray, title: str) -> Figure:
    canvas, (axes,) = plots.figure(size=(5.5, 5.5))
    shown = np.random.RandomState(0).permutation(len(truth))[:5000]
    axes.scatter(truth[shown], answers[shown], s=14, alpha=0.6)
    ends = [min(truth.min(), answers.min()), max(truth.max(), answers.max())]
    axes.plot(ends, ends, color="grey", linestyle=":")
    axes.set(xlabel="true", ylabel="predicted", title=title)
    return canvas


def _as_text(value: float, error_bound: float | None) -> str:
    """With no more digits than the error warrants."""
    if not error_bound:
        return f"{value:.6g}"
    decimals = max(0, 1 - math.floor(math.log10(error_bound)))
    return f"{value:.{decimals}f}"


class Numbers(MirroringTask):
    name = "numbers"
    noun = "a model of numbers"
    reads_labels_as = "numbers"
    # A mirror may change a reading or an angle, so `flip` is not among them.
    options = frozenset({"sample_weight", "maps"})
    scores_type = NumberScores
    score_needs = "four images that are no copies and share no group"

    def targets(self, data: TrainingData, rows: np.ndarray) -> NumberTargets:
        return NumberTargets(
            values=data.splits.targets(rows),
            groups=data.images.groups(rows),
            sample_weights=data.sample_weights(rows),
        )

    def mirrored_values(self, trial: MirrorTrial) -> list[Tensor]:
        """The same number, or as far on the other side of some centre, as an angle is."""
        values = trial.targets.values
        mean = values.mean()
        centred = values - mean
        # The residuals are linear in the centre, so the best one has a closed form.
        about_the_mean = trial.residuals(torch.cat([centred, -centred]))
        ones = torch.ones_like(values)
        per_step = trial.residuals(torch.cat([0 * ones, 2 * ones]))
        step = -(about_the_mean * per_step).sum() / per_step.square().sum().clamp(min=1e-12)
        return [values, mean + 2 * step - centred]

    def calibrate(
        self, data: TrainingData, trained: Trained, validation: HeldOut | None
    ) -> Calibrated:
        bound = None
        if validation:
            errors = (validation.outcomes.answers - validation.outcomes.truth).abs()
            bound = _error_bound(errors[:, 0].numpy())
        if bound is None:
            return Calibrated(notes=["Too few images could be held out to give intervals."])
        note = (
            f"The output is in the units of the labels. {COVERAGE:.0%} of the predictions for "
            f"held-out images were within {bound:.3g} of the truth."
        )
        return Calibrated(notes=[note], error_bound=bound)

    def score(self, data: TrainingData, held_out: HeldOut, calibrated: Calibrated) -> NumberScores:
        truth = held_out.outcomes.truth[:, 0].numpy()
        answers = held_out.outcomes.answers[:, 0].numpy()
        return score_numbers(truth, answers, data.images.groups(held_out.rows))

    def splits_for_advice(self, data: Dataset, rows: np.ndarray) -> Splits | None:
        assert data.targets is not None
        if len(np.unique(data.targets[rows])) < 2:
            return None
        return Splits(data=data, classes=data.target_names, rows={"train": rows}, made=())

    def uncertainty(self, output: Tensor) -> Tensor:
        """A number says nothing of how sure it is, so only the likeness of images counts."""
        return torch.ones(len(output))

    def contradicted(
        self, data: TrainingData, targets: Targets, output: Tensor, held_out: np.ndarray
    ) -> Doubts[Label]:
        positions = np.flatnonzero(held_out)
        if len(positions) < FEWEST_TO_DOUBT:
            return Doubts(positions[:0], [])
        answers = output[positions, 0].double().numpy()
        errors = np.abs(answers - targets.values[positions, 0].numpy())
        usual = 1.4826 * float(np.median(errors))  # The standard deviation, but for outliers.
        order = np.argsort(-errors, kind="stable")
        listed = order[errors[order] > DOUBTED_ERROR * usual]
        return Doubts(positions[listed], [float(_as_text(one, usual)) for one in answers[listed]])

    def answer(self, contract: Contract, run: ModelRun, options: PredictOptions) -> Predictions:
        values = run.kept[0][:, 0].astype(float)
        bound = contract.error_bound
        predictions = predictions_of(
            run,
            self.name,
            labels=np.array([_as_text(value, bound) for value in values.tolist()]),
            classes=np.array(contract.labels or ("value",)),
            true_labels=[run.data.labels[row] for row in run.rows],
            values=values,
            intervals=None if bound is None else values[:, None] + [-bound, bound],
        )
        if run.data.targets is None or not len(labelled_positions(run)):
            return predictions
        truth = run.data.targets[run.rows, 0]
        scores = score_splits(
            run, lambda chosen: score_numbers(truth[chosen], values[chosen], run.groups[chosen])
        )
        return replace(predictions, scores=scores)

    def summary(self, labels: Sequence[str]) -> str:
        return "numbers"

    def card_text(self, contract: Contract, images: str) -> CardText:
        name = contract.labels[0] if contract.labels else "value"
        return CardText(
            title=f"Model that reads a number ({name}) from {images}",
            pipeline=None,  # The Hub has no such task.
            tags=("image-regression",),
            shown="found.values[0], found.predictions[0].interval",
            shown_in_timm="output.item()",
            outputs_heading=None,
            purpose="For reading a number from images",
            limits=(
                "It is unreliable outside the range of its labels, and its intervals hold only on "
                "average over such images; `timm-hybrids check` looks for other ones."
            ),
        )

    def training_pictures(
        self, truth: np.ndarray, answers: np.ndarray, labels: Sequence[str], split: str
    ) -> dict[str, Figure]:
        picture = _predicted_against_true(truth[:, 0], answers[:, 0], split)
        return {"predicted_against_true.png": picture}

    def picture(self, predictions: Predictions, run: ModelRun) -> Figure:
        """Predicted against true; or without labels, images in the order of their numbers."""
        assert predictions.values is not None
        labelled = labelled_positions(run)
        if run.data.targets is not None and len(labelled):
            truth = run.data.targets[run.rows[labelled], 0]
            return _predicted_against_true(truth, predictions.values[labelled], run.data.title)
        order = np.argsort(predictions.values, kind="stable")
        steps = np.unique(np.linspace(0, len(order) - 1, 32).round().astype(int))
        return captioned_sheet(
            predictions, run, order[steps], "from the lowest to the highest", self
        )
