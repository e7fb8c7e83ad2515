"""A detector learns from good images alone, and flags images that are unlike them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from ...contracts import ONE_CLASS, Contract, Preprocessing
from ...data.dataset import Dataset
from ...data.preprocess import decode
from ...data.spec import ImageSpec
from ...data.splits import Splits, good_splits, is_good_name
from ...errors import HybridsError
from ...features.branches import describe, main_parent
from ...features.candidates import input_size
from ...features.training_data import TrainingData
from ...features.views import Pretrained, raw_input
from ...inference.model_run import ModelRun
from ...inference.predictor import USUAL_RATE
from ...inference.shift.reference import NO_ROWS, batch_reference, statistics_of
from ...inference.shift.threshold import Calibration
from ...output.sheet import MOST_SHOWN, image_sheet, short_name
from ..base import CardText, LearningOptions, PredictOptions, Task
from ..predictions import Predictions, predictions_of
from ..trained import Assessment, Trained, contract_of, look_at
from .banks import fill_banks, patch_views
from .detections import Detection, detection_metrics, score_detection

FEWEST_IMAGES = 8
MOST_IMAGES = 500
GOOD_CLASS = "good class"
FAULT = "fault"


class GoodOnly(Task):
    name = ONE_CLASS
    noun = "a detector"
    options = frozenset({"maps"})
    answers_by_flag = True

    def split(self, data: Dataset) -> Splits:
        return good_splits(data)

    def preprocessing(self, spec: ImageSpec, options: LearningOptions) -> Preprocessing:
        whole = spec.onto(raw_input(spec.channels, options.size or input_size(spec.size)))
        # Stretched and not padded, so that a map covers its image exactly.
        return replace(whole, crop_mode="squash")

    def learn(
        self, data: TrainingData, backbones: Sequence[Pretrained], options: LearningOptions
    ) -> Trained:
        shuffled = np.random.RandomState(data.settings.seed).permutation(data.splits.rows["train"])
        rows = np.sort(shuffled[:MOST_IMAGES])
        groups = data.images.groups(rows)
        independent = len(np.unique(groups))
        if len(rows) < FEWEST_IMAGES or independent < 2:
            has = (
                len(rows) if len(rows) < FEWEST_IMAGES else "only copies of one image, or one group"
            )
            raise HybridsError(
                f"A detector needs {FEWEST_IMAGES} good images, and {data.dataset.title} has {has}."
            )
        enlarge = options.max_parameters is None
        views = patch_views(backbones, data.preprocessing.input_size, enlarge)
        model, views, novelty = fill_banks(data, views, rows, options.max_parameters)
        statistics = statistics_of(data.images, rows)
        reference = batch_reference(statistics, groups, np.ones(len(rows), bool))
        return Trained(
            model=model,
            method=ONE_CLASS,
            reason="Each patch of an image is compared with patches of the good images.",
            learnt=rows,
            parent=main_parent(views),
            settings={
                GOOD_CLASS: data.splits.classes[0],
                "patches kept": len(model.get_buffer("banks.0.patches")),
            },
            branches=describe(views, data.preprocessing.size),
            frozen_views=views,
            reference=reference | Calibration.of(novelty, independent).to_tensors(),
        )

    def _test(self, data: TrainingData, trained: Trained, rows: np.ndarray) -> Detection:
        calibration = Calibration.stored_in(trained.reference)
        assert calibration is not None
        novelty = torch.cat([batch.output[:, 0] for batch in look_at(data, trained)(rows)])
        return score_detection(
            [str(data.dataset.labels[row]) for row in rows],
            good=data.splits.classes[0],
            novelty=novelty.numpy(),
            threshold=calibration.threshold_at(USUAL_RATE),
            rate=calibration.rate_that_holds(USUAL_RATE),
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
        """The oddest images under their maps, which show from two thirds of the threshold."""
        assert run.novelty is not None and run.predictor.threshold is not None
        chosen = np.argsort(-run.novelty, kind="stable")[:MOST_SHOWN]
        captions = []
        heat = []
        for position in chosen:
            row = predictions.predictions[position]
            captions.append(f"{short_name(row.image)}\n{row.label[:16]}, novelty {row.novelty:.1f}")
            relative = run.maps[position].numpy() / run.predictor.threshold
            heat.append(((relative - 2 / 3) / (4 / 3)).clip(0, 1))
        images = decode(run.data, run.rows[chosen], run.predictor.preprocessing, warn=False)
        return image_sheet(images, captions, "the oddest images", heat)

    def maps(self, run: ModelRun) -> Iterator[np.ndarray]:
        for grid, size in zip(run.maps, run.data.image.sizes(run.rows).tolist(), strict=True):
            enlarged = F.interpolate(grid[None, None], size, mode="bilinear")
            yield enlarged[0, 0].clamp(min=0).numpy()

    def map_shades(self, run: ModelRun) -> Iterator[np.ndarray]:
        """On one scale, with the threshold at mid grey."""
        assert run.predictor.threshold is not None
        for values in self.maps(run):
            yield (127.5 * values / run.predictor.threshold).round().clip(0, 255).astype(np.uint8)
