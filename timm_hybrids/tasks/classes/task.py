"""Each image has one of several classes."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from ...contracts import CLASSES, Contract
from ...data.dataset import Dataset, natural_order, require_memory
from ...data.preprocess import decode
from ...data.splits import Splits
from ...features.training_data import TrainingData
from ...heads.targets import Targets
from ...inference.model_run import ModelRun
from ...inference.scores import Scores, score
from ...output import plots
from ...output.sheet import MOST_SHOWN, image_sheet, short_name
from ..base import CardText, PredictOptions
from ..head_task import Calibrated, Doubts, Folds, HeadTask, Label
from ..predictions import Guess, Predictions, predictions_of
from ..scoring import overall_positions, score_splits
from ..trained import HeldOut, Outcomes, Trained
from .doubts import contradicted
from .matching import true_outputs, typed_classes
from .outcomes import ClassOutcomes, fold_temperature
from .targets import ClassTargets

# Classes count as uneven when the commonest has over this many times the images of the rarest.
UNEVEN = 1.5
# The margin between two classes, relative to the mean one, at which uncertainty falls by e.
SURE_MARGIN = 0.35
BALANCED = (
    "The classes are uneven, so each was given the same weight: a probability now assumes that "
    "every class is equally common."
)


class Classes(HeadTask):
    name = CLASSES
    noun = "a classifier"
    options = frozenset(
        {"model", "fine-tune", "flip", "balance", "sample_weight"}
        | {"top_k", "min_probability", "maps"}
    )
    has_classes = True
    score_needs = "two images of two classes that are no copies and share no group"

    def is_balanced(self, data: TrainingData) -> bool:
        counts = data.splits.targets(data.splits.rows["train"]).bincount()
        return data.settings.balance and bool(counts.max() > UNEVEN * counts.min())

    def targets(self, data: TrainingData, rows: np.ndarray) -> ClassTargets:
        return ClassTargets(
            values=data.splits.targets(rows),
            groups=data.images.groups(rows),
            sample_weights=data.sample_weights(rows),
            classes=len(data.splits.classes),
            balanced=self.is_balanced(data),
        )

    def outcomes(self, output: Tensor, truth: Tensor) -> ClassOutcomes:
        return ClassOutcomes.of(output, truth)

    def held_out_by_folds(self, data: TrainingData, folds: Folds, outcomes: Outcomes) -> HeldOut:
        """A fold's head has fewer labels than the final one, which matters with few a class."""
        assert isinstance(outcomes, ClassOutcomes)
        held_out = super().held_out_by_folds(data, folds, outcomes)
        groups_in_class = self.targets(data, folds.rows).groups_in_class()
        has = float(np.median(groups_in_class[outcomes.truth.unique()]))
        share_of_a_fold = len(held_out.rows) / len(folds.rows) / (folds.numbers.max() + 1)
        had = max(1.0, has * (1 - share_of_a_fold))
        hopeful = outcomes.with_more_labels(had, has, shared_noise=0.3)
        hopeful = replace(hopeful, answers=hopeful.truth.where(hopeful.margins[:, 0] < 0, -1))
        return replace(
            held_out,
            expected=outcomes.with_more_labels(had, has, shared_noise=1.0),
            headroom=max(0.0, hopeful.accuracy(balanced=True) - outcomes.accuracy(balanced=True)),
        )

    def calibrate(
        self, data: TrainingData, trained: Trained, validation: HeldOut | None
    ) -> Calibrated:
        """Folds a temperature into the head."""
        balanced = self.is_balanced(data)
        note = "No validation image was there to calibrate its probabilities on."
        temperature = 1.0
        if validation:
            outcomes = validation.expected or validation.outcomes
            assert isinstance(outcomes, ClassOutcomes)
            temperature = outcomes.temperature(balanced)
            note = (
                f"A temperature of {temperature:.3g}, fitted on held-out images, "
                "is folded into the head."
            )
            if not fold_temperature(trained.model, temperature, data.preprocessing):
                temperature = 1.0
                note = "Its probabilities are not calibrated."
                warnings.warn(f"This model's head cannot take a temperature. {note}", stacklevel=5)
        return Calibrated(notes=[note, BALANCED] if balanced else [note], temperature=temperature)

    def score(self, data: TrainingData, held_out: HeldOut, calibrated: Calibrated) -> Scores:
        outcomes = held_out.outcomes
        assert isinstance(outcomes, ClassOutcomes)
        scores = score(
            outcomes.truth,
            outcomes.answers,
            data.splits.classes,
            groups=data.images.groups(held_out.rows),
            probabilities=outcomes.probabilities(calibrated.temperature),
        )
        low, high = scores.for_all_classes().interval
        interval = (min(low, held_out.floor), min(1.0, high + held_out.headroom))
        return replace(scores, interval=interval)

    def splits_for_advice(self, data: Dataset, rows: np.ndarray) -> Splits | None:
        classes = tuple(natural_order(str(data.labels[row]) for row in rows))
        if len(classes) < 2:
            return None
        return Splits(data=data, classes=classes, rows={"train": rows}, made=())

    def uncertainty(self, output: Tensor) -> Tensor:
        first, second = output.topk(2).values.T
        margins = first - second
        return (-margins / (SURE_MARGIN * margins.mean() + 1e-9)).exp()

    def contradicted(
        self, data: TrainingData, targets: Targets, output: Tensor, held_out: np.ndarray
    ) -> Doubts[Label]:
        assert isinstance(targets, ClassTargets)
        positions, numbers = contradicted(targets, data.splits.classes, output, held_out)
        names = [data.splits.classes[number] for number in numbers]
        as_given = int if data.dataset.label_type == "integer" else str
        return Doubts(positions, [as_given(name) for name in names])

    def require_possible(self, contract: Contract, images: int, options: PredictOptions) -> None:
        super().require_possible(contract, images, options)
        columns = contract.num_classes if options.keep_probabilities else 0
        size = images * (4 * columns + 200 * options.top_k)
        require_memory(size, f"The probabilities of {images} images")

    def keep(self, output: Tensor, options: PredictOptions) -> tuple[Tensor, ...]:
        """The probabilities, and the highest of them with their classes' numbers."""
        probabilities = output.softmax(1)
        # Stable, so that a tie goes as in argmax.
        highest, numbers = probabilities.sort(dim=1, descending=True, stable=True)
        if not options.keep_probabilities:
            probabilities = probabilities[:, :0].clone()
        top = slice(options.top_k)
        return probabilities, highest[:, top].clone(), numbers[:, top].clone()

    def answer(self, contract: Contract, run: ModelRun, options: PredictOptions) -> Predictions:
        probabilities, highest, numbers = run.kept
        classes = typed_classes(contract)
        names = list(contract.labels or map(str, classes))
        outputs = true_outputs(contract.labels, run.data, run.rows) or {}
        # Labels are spelt as the model spells them. Those that it lacks get numbers past its own.
        truth = {label: number for label, number in outputs.items() if number >= 0}
        for label in sorted(outputs.keys() - truth.keys(), key=list(outputs).index):
            truth[label] = len(names)
            names.append(label)
        given = [run.data.labels[row] for row in run.rows]
        tops = [
            tuple(map(Guess, [names[number] for number in row_numbers], row_probabilities))
            for row_numbers, row_probabilities in zip(
                numbers.tolist(), highest.tolist(), strict=True
            )
        ]
        least = options.min_probability
        predictions = predictions_of(
            run,
            self.name,
            labels=classes[numbers[:, 0]],
            classes=classes,
            true_labels=[names[truth[label]] if label in truth else label for label in given],
            probabilities=probabilities,
            tops=tops,
            unsure=None if least is None else highest[:, 0] < least,
        )
        if not truth:
            return predictions

        targets = np.array([truth.get(label or "", -1) for label in given])

        def score_of(chosen: np.ndarray) -> Scores:
            answers = numbers[chosen, 0]
            return score(targets[chosen], answers, names, run.groups[chosen], highest[chosen, 0])

        scores = score_splits(run, score_of)
        overall = overall_positions(run)
        named_splits = set(run.data.splits)
        return replace(
            predictions,
            scores=scores,
            accuracy=float(np.mean(numbers[overall, 0] == targets[overall])),
            accuracy_by_split={
                name: scores[name].accuracy for name in scores if name in named_splits
            },
        )

    def decisions(self, contract: Contract, output: Tensor) -> Tensor | None:
        return output.argmax(1) if contract.num_classes > 1 else None

    def summary(self, labels: Sequence[str]) -> str:
        return f"{len(labels)} classes"

    def card_text(self, contract: Contract, images: str) -> CardText:
        labels = contract.labels or ()
        if 1 < len(labels) <= 4 and sum(map(len, labels)) <= 60:
            title = f"Classifier of {images} as {', '.join(labels[:-1])} or {labels[-1]}"
        else:
            title = f"Classifier of {images} into {contract.num_classes} classes"
        best_label = "timm_hybrids.contract(model).labels[output.argmax()]"
        return CardText(
            title=title,
            pipeline="image-classification",
            tags=("image-classification",),
            shown="found.labels[0], found.probabilities[0].max()",
            shown_in_timm=best_label if labels else "output.shape",
            outputs_heading="Labels",
            purpose="For classifying images",
            limits=(
                "It can also be a start for fine-tuning. Other channels, sizes, polarity or "
                "subjects can give confident wrong answers; `timm-hybrids check` looks for that."
            ),
        )

    def training_pictures(
        self, truth: np.ndarray, answers: np.ndarray, labels: Sequence[str], split: str
    ) -> dict[str, Figure]:
        return {"confusion_matrix.png": plots.confusion_matrix(truth, answers, labels, split)}

    def picture(self, predictions: Predictions, run: ModelRun) -> Figure:
        """The most confident errors or, where none is known, the least sure images."""
        rows = predictions.predictions
        wrong = [
            position
            for position, row in enumerate(rows)
            if predictions.scores and row.true_label not in (None, row.label)
        ]
        chosen = sorted(
            wrong or range(len(rows)),
            key=lambda position: rows[position].probability or 0,
            reverse=bool(wrong),
        )[:MOST_SHOWN]
        captions = []
        for position in chosen:
            row = rows[position]
            lines = [short_name(row.image), f"{row.label[:16]} {row.probability:.1%}"]
            if row.true_label is not None:
                lines.append(f"true: {row.true_label[:16]}")
            captions.append("\n".join(lines))
        title = "the least sure images"
        if wrong:
            title = f"the {len(chosen)} most confident of {len(wrong)} errors"
        images = decode(run.data, run.rows[chosen], run.predictor.preprocessing, warn=False)
        return image_sheet(images, captions, title, self.heat(run, chosen))
