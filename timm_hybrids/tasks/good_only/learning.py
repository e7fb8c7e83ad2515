"""From good images to a detector."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...contracts import ONE_CLASS
from ...data.spec import usual_size
from ...errors import HybridsError
from ...features.branches import describe, main_parent
from ...features.candidates import is_for_small_images
from ...features.training_data import TrainingData
from ...features.views import Pretrained, View, assemble
from ...inference.predictor import USUAL_RATE
from ...inference.shift.reference import batch_reference, statistics_of
from ...inference.shift.threshold import Calibration
from ...models.detector import PatchDetector
from ..base import LearningOptions
from ..trained import Trained
from .banks import MOST_VALUES, read_patches
from .held_out import Learnt, learn_banks
from .ignoring import blanked, inspected_pixels, read_mask
from .retakes import confirmed_radius
from .turns import turned_patches
from .views import DEFAULT_BACKBONES, affordable, parameters_of, patch_views, sharpest_first

FEWEST_IMAGES = 8
MOST_IMAGES = 500
GOOD_CLASS = "good class"


def _require_enough(data: TrainingData, rows: np.ndarray) -> None:
    needs = f"A detector needs {FEWEST_IMAGES} good images, and {data.dataset.title} has"
    if len(rows) < FEWEST_IMAGES:
        raise HybridsError(f"{needs} {len(rows)}.")
    if len(np.unique(data.images.groups(rows))) < 2:
        raise HybridsError(f"{needs} only copies of one image, or one group.")


def _views(
    data: TrainingData, backbones: Sequence[Pretrained], options: LearningOptions
) -> list[View]:
    has_all_defaults = set(DEFAULT_BACKBONES) <= {one.contract.name for one in backbones}
    if has_all_defaults and not options.names_backbones:  # The shipped weights add nothing to them.
        backbones = [one for one in backbones if not is_for_small_images(one)]
    views = patch_views(
        backbones,
        data.preprocessing.input_size,
        enlarge=options.max_parameters is None,
        size_was_given=options.size is not None,
    )
    if options.max_parameters:
        views = affordable(views, options.max_parameters)
    return sharpest_first(views)


def _model(
    data: TrainingData, views: Sequence[View], learnt: Learnt, inspected: Tensor | None
) -> PatchDetector:
    model = assemble(
        views,
        data.preprocessing.input_size,
        bank_sizes=[bank.patches.shape[0] for bank in learnt.banks],
        bank_widths=[bank.patches.shape[1] for bank in learnt.banks],
        scoring="joint",
        masked=inspected is not None,
    )
    for own, bank in zip(model.banks, learnt.banks, strict=True):
        own.load_state_dict(bank.state_dict())
    model.scoring.load_state_dict(learnt.scoring.state_dict())
    model.inspected = inspected
    return model


def _reason(read: int, given: int) -> str:
    reason = "Each patch of an image is compared with patches of the good images."
    if read == given:
        return reason
    return f"{reason} There is room for {read} of the {given:,}, which were drawn at random."


def learn_detector(
    data: TrainingData, backbones: Sequence[Pretrained], options: LearningOptions
) -> Trained:
    given = data.splits.rows["train"]
    rows = np.random.RandomState(data.settings.seed).permutation(given)[:MOST_IMAGES]
    _require_enough(data, rows)
    inspected = None
    if options.ignore is not None:
        frame = usual_size(data.dataset, given)
        inspected = inspected_pixels(read_mask(options.ignore), frame, data.preprocessing.size)
    views = _views(data, backbones, options)
    most_values = MOST_VALUES
    if options.max_parameters:
        most_values = min(most_values, options.max_parameters - parameters_of(views))

    grids = read_patches(blanked(data, inspected).features, views, rows)
    rows = rows[: len(grids[0])]
    sketches = data.images.sketches(rows)
    data.images.narrow_copies(confirmed_radius(grids, sketches, data.images.copy_radius))
    # A turn would carry what is ignored into the part that is inspected.
    turned = turned_patches(data, views, rows, grids) if inspected is None else []
    learnt = learn_banks(
        grids,
        data.images.groups(rows),
        turned=turned,
        find_retakes=data.dataset.groups is None,
        most_values=most_values,
        seed=data.settings.seed,
    )
    kept = rows[learnt.kept]
    calibration = Calibration.of(learnt.novelty, independent=len(np.unique(learnt.groups)))
    statistics = statistics_of(data.images, kept)
    reference = batch_reference(statistics, learnt.groups, np.ones(len(kept), bool))

    rate = calibration.rate_that_holds(USUAL_RATE)
    settings: dict[str, object] = {
        GOOD_CLASS: data.splits.classes[0],
        "patches kept": len(learnt.banks[0].patches),
        "threshold": f"{calibration.threshold_at(USUAL_RATE):.4g}, for {rate:.1%} false alarms",
    }
    if learnt.turns:
        settings["turned copies of each image"] = learnt.turns
    if inspected is not None:
        settings["not inspected"] = f"{1 - float(inspected.mean()):.0%} of the image"
    return Trained(
        model=_model(data, views, learnt, inspected),
        method=ONE_CLASS,
        reason=_reason(len(rows), len(given)),
        learnt=np.sort(kept),
        parent=main_parent(views),
        settings=settings,
        branches=describe(views, data.preprocessing.size),
        frozen_views=views,
        reference=reference | calibration.to_tensors(),
        strays=np.setdiff1d(rows, kept).tolist(),
    )
