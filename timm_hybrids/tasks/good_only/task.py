"""A detector learns from good images alone, and flags images that are unlike them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure

from ...contracts import ONE_CLASS, Contract, Preprocessing
from ...data.dataset import Dataset
from ...data.spec import ImageSpec
from ...data.splits import Splits, good_splits, is_good_name
from ...features.training_data import TrainingData
from ...features.views import Pretrained, raw_input
from ...inference.model_run import ModelRun
from ...inference.predictor import USUAL_RATE
from ...inference.shift.reference import NO_ROWS
from ...inference.shift.threshold import Calibration
from ..base import CardText, LearningOptions, PredictOptions, Task
from ..predictions import Predictions, predictions_of
from ..trained import Assessment, Trained, contract_of, look_at
from .detections import Detection, detection_metrics, score_detection
from .ignoring import blanked
from .learning import GOOD_CLASS, learn_detector
from .pictures import enlarged_map, oddest_images, shades_of, verdict_map
from .regions import Region, regions_of
from .views import DEFAULT_BACKBONES, LEAST_FOR_ALL_BACKBONES, input_size

FAULT = "fault"


def _sizes(run: ModelRun) -> list[list[int]]:
    return run.data.image.sizes(run.rows).tolist()


def _regions(run: ModelRun) -> list[list[Region]]:
    assert run.unfamiliar is not None and run.predictor.threshold is not None
    regions: list[list[Region]] = [[] for _ in run.rows]
    sizes = _sizes(run)
    for position in np.flatnonzero(run.unfamiliar).tolist():
        values = verdict_map(run, position, sizes[position])
        regions[position] = regions_of(values, run.predictor.threshold)
    return regions


class GoodOnly(Task):
    name = ONE_CLASS
    noun = "a detector"
    options = frozenset({"maps", "ignore"})
    answers_by_flag = True

    def split(self, data: Dataset) -> Splits:
        return good_splits(data)

    def preprocessing(self, spec: ImageSpec, options: LearningOptions) -> Preprocessing:
        whole = spec.onto(raw_input(spec.channels, options.size or input_size(spec.size)))
        # Stretched and not padded, so that a map covers its image exactly.
        return replace(whole, crop_mode="squash")

    def hub_backbones(self, spec: ImageSpec, options: LearningOptions) -> Sequence[str]:
        if options.max_parameters and options.max_parameters < LEAST_FOR_ALL_BACKBONES:
            return DEFAULT_BACKBONES[:1]
        return DEFAULT_BACKBONES

    def learn(
        self, data: TrainingData, backbones: Sequence[Pretrained], options: LearningOptions
    ) -> Trained:
        return learn_detector(data, backbones, options)

    def _test(self, data: TrainingData, trained: Trained, rows: np.ndarray) -> Detection:
        calibration = Calibration.stored_in(trained.reference)
        assert calibration is not None
        look = look_at(blanked(data, trained.model.inspected), trained)
        novelty = torch.cat([batch.output[:, 0] for batch in look(rows)])
        return score_detection(
            [str(data.dataset.labels[row]) for row in rows],
            good=data.splits.classes[0],
            novelty=novelty.numpy(),
            threshold=calibration.threshold_at(USUAL_RATE),
            rate=calibration.rate_that_holds(USUAL_RATE),
            calibration=calibration,
            groups=data.images.groups(rows),
        )

    def assess(self, data: TrainingData, trained: Trained) -> Assessment:
        """Good test images that share a group with the training images are not scored."""
        rows = data.splits.rows.get("test", NO_ROWS)
        is_good = data.splits.targets(rows).numpy() == 0
        seen = is_good & np.isin(data.images.groups(rows), data.images.groups(trained.learnt))
        detection = None if seen.all() else self._test(data, trained, rows[~seen])
        metrics = detection_metrics(detection, f"{data.dataset.title}, test") if detection else []
        notes = []
        if seen.any():
            notes.append(
                f"{seen.sum()} good test images were seen in training, and are not scored."
            )
        contract = replace(
            contract_of(data, trained, self.name, metrics, notes),
            num_classes=1,
            labels=("novelty",),
            label_type="text",
        )
        return Assessment(contract=contract, reference=trained.reference, detection=detection)

    def answer(self, contract: Contract, run: ModelRun, options: PredictOptions) -> Predictions:
        assert run.novelty is not None and run.unfamiliar is not None
        assert run.predictor.threshold is not None and run.predictor.false_alarm_rate is not None
        assert run.predictor.calibration is not None
        good = dict(contract.settings).get(GOOD_CLASS, "good")
        classes = np.array([good, FAULT])
        given = [run.data.labels[row] for row in run.rows]
        truth = [good if label and is_good_name(label) else label for label in given]
        predictions = predictions_of(
            run,
            self.name,
            labels=classes[run.unfamiliar.astype(int)],
            classes=classes,
            true_labels=truth,
            regions=_regions(run),
        )
        scored = [
            position
            for position, label in enumerate(truth)
            if label and not (label == good and run.seen[position])
        ]
        if not scored:
            return predictions
        detection = score_detection(
            [str(truth[position]) for position in scored],
            good=good,
            novelty=run.novelty[scored],
            threshold=run.predictor.threshold,
            rate=run.predictor.false_alarm_rate,
            calibration=run.predictor.calibration,
            groups=run.groups[scored],
        )
        return replace(predictions, detection=detection)

    def summary(self, labels: Sequence[str]) -> str:
        return self.noun

    def card_text(self, contract: Contract, images: str) -> CardText:
        return CardText(
            title=f"One-class detector of unusual {images}",
            pipeline=None,  # The Hub has no such task.
            tags=("image-classification", "anomaly-detection"),
            introduction=(
                "This is a one-class detector. It learnt from good images alone, and gives each "
                "image a novelty score in place of a class. **Its weights hold features of patches "
                "of the training images**, so share it only where you could share those."
            ),
            shown="found.novelty[0], found.unfamiliar[0]",
            shown_in_timm=None,
            outputs_heading=None,
            purpose="For finding faults in images",
            limits=(
                "Another light, camera or framing counts as unusual too, and a defect that its "
                "features do not show passes."
            ),
        )

    def picture(self, predictions: Predictions, run: ModelRun) -> Figure:
        return oddest_images(predictions, run)

    def maps(self, run: ModelRun) -> Iterator[np.ndarray]:
        for position, size in enumerate(_sizes(run)):
            yield enlarged_map(run, position, size)

    def map_shades(self, run: ModelRun) -> Iterator[np.ndarray]:
        assert run.predictor.threshold is not None
        for position, size in enumerate(_sizes(run)):
            yield shades_of(verdict_map(run, position, size), run.predictor.threshold)
