"""`predict`: an answer for each image, and scores where the data has labels."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..data.dataset import folder_name, select_rows
from ..data.feed import without_damaged
from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..errors import DomainShiftWarning, HybridsError, option
from ..hub.resolve import ModelLike, as_model, require_weights
from ..inference.model_run import ModelRun, run_model
from ..inference.predictor import USUAL_RATE, Predictor
from ..inference.process import torch_defaults
from ..inference.run import Device, on_device
from ..inference.shift.batch import UNSURE, ShiftReport, require_rate, shift_report
from ..inference.shift.statistics import FEWEST_IMAGES
from ..output.files import check_file, check_output, staged_file, staged_folder
from ..output.maps import MAPS, write_maps
from ..output.marks import write_picture
from ..tasks.base import PredictOptions, Task
from ..tasks.predictions import Predictions
from ..tasks.registry import task_named
from ..weights.provenance import origin_of
from .keywords import require_valid
from .running import fast_for, inputs_of, with_background

# Maps that are returned are all in memory, beside the model and a batch of large frames.
MOST_BYTES_OF_MAPS = 3 * 2**30


def _warn_of_shift(report: ShiftReport, predictor: Predictor, task: Task) -> None:
    # An untested batch is no cause for alarm, and some models are there to meet odd images.
    quiet = [] if report.shifted else list(UNSURE)
    if task.answers_by_flag:
        quiet += ["unfamiliar", "content"]
    pairs = zip(report.causes, report.findings, strict=True)
    findings = [finding for cause, finding in pairs if cause not in quiet]
    # A test that was passed outranks what the contract suggests.
    if findings and report.shifted is not False:
        message = f"The predictions may be wrong. {' '.join(findings)}"
        warnings.warn(message, DomainShiftWarning, stacklevel=3)
    reference_images = len(predictor.reference.get("brightness", ()))
    if predictor.threshold is None and reference_images >= FEWEST_IMAGES:
        warnings.warn(report.note, stacklevel=3)


def _require_room_for_maps(sizes: np.ndarray) -> None:
    size = np.dtype(np.float32).itemsize * int(sizes.prod(1, dtype=np.int64).sum())
    if size > MOST_BYTES_OF_MAPS:
        raise HybridsError(
            f"The maps would take {size / 2**30:.1f} GiB, over the limit of "
            f"{MOST_BYTES_OF_MAPS // 2**30} GiB; give {option('maps')} a folder, or fewer images."
        )


def _collected(maps: Iterator[np.ndarray], run: ModelRun) -> np.ndarray:
    """N×H×W, or an array of arrays if the images differ in size."""
    sizes = run.data.image.sizes(run.rows)
    if (sizes == sizes[0]).all():
        collected = np.empty((len(sizes), *sizes[0]), np.float32)
    else:
        collected = np.empty(len(sizes), object)
    for index, one in enumerate(maps):
        collected[index] = one
    return collected


def _map_stem(name: str) -> str:
    """The end of an image's path, as one name for a file."""
    ending = "_".join(Path(name).with_suffix("").parts[-2:])
    return folder_name(ending.strip("/_")[-60:])


def predict(
    model: ModelLike,
    images: Images,
    labels: Values | None = None,
    *,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    top_k: int = 1,
    min_probability: float | None = None,
    false_alarm_rate: float = USUAL_RATE,
    threshold: float | None = None,
    skip_damaged: bool = False,
    background: str | None = None,
    keep_probabilities: bool = True,
    maps: bool | str | os.PathLike[str] = False,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
    device: Device = None,
    progress: bool = True,
) -> Predictions:
    """Answers for each image, flags the unfamiliar ones, and scores the labelled ones.

    Args:
        model: A registry name, a Hub folder, `hf-hub:REPO` or a live model, which is left as it is.
        images: Whatever DATA may be, an array or tensor, a Pillow image, or a list of images or
            paths.
        labels: One for each image, to score against; None or NaN is unlabelled.
        groups: One for each image. Images of one group are not taken as independent in intervals
            and tests.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        split: Only this split of the data.
        top_k: How many of the likeliest classes each row lists.
        min_probability: For a classifier: an answer with a lower probability is marked `unsure`.
        false_alarm_rate: The share of images like the training data that may be called unfamiliar.
        threshold: The novelty above which an image is called unfamiliar, in place of that rate.
        skip_damaged: Leave out images that cannot be decoded, and name them in `skipped`.
        background: The colour behind transparency; by default the model's.
        keep_probabilities: False saves memory with many classes: `probabilities` then has no
            columns.
        maps: For a model from `fit`: True returns each image's map, and a folder gets them as PNG
            files.
        plot: A PNG file to write, with the most confident errors or, where none is known, the least
            sure images. For a detector, the oddest images under their maps.
        force: Replace an existing `plot`, or the maps in a folder.
        device: Such as "cuda", "mps" or "auto". By default a live model's own, and otherwise the
            CPU.
        progress: False hides the progress bar.

    Example:
        >>> import torch
        >>> found = predict("hybrid_vit_nano_24", torch.rand(2, 24, 24))
        >>> found.probabilities.shape, found.unfamiliar.tolist()
        ((2, 10), [True, True])
    """
    require_rate(false_alarm_rate)
    require_valid(top_k=top_k, min_probability=min_probability, threshold=threshold)
    sets_rate = false_alarm_rate != USUAL_RATE
    if sets_rate and threshold is not None:
        raise HybridsError(f"Give {option('false_alarm_rate')} or {option('threshold')}, not both.")
    maps_folder = Path(maps) if isinstance(maps, str | os.PathLike) else None
    options = PredictOptions(
        top_k=top_k,
        keep_probabilities=keep_probabilities,
        min_probability=min_probability,
        maps=bool(maps),
        plot=plot is not None,
    )
    with torch_defaults(progress):
        net = as_model(model)
        contract = require_weights(net, classifier=True)
        task = task_named(contract.task)
        task.require_used(
            {"top_k": top_k > 1, "min_probability": min_probability is not None, "maps": bool(maps)}
        )
        data = as_dataset(
            images,
            labels,
            groups=groups,
            group=group,
            label_column=label_column,
            task=task.reads_labels_as,
        )
        rows = select_rows(data, split)
        inputs = inputs_of(model, data)
        if plot is not None:
            check_file(Path(plot), force, inputs=inputs)
        if maps_folder:
            check_output(maps_folder, force, MAPS, inputs=inputs)

        preprocessing = with_background(contract, background)
        # A model that flags odd images as its answer is there to meet such ones.
        refuse_clipped = not task.answers_by_flag
        skipped: list[str] = []
        if skip_damaged:
            rows, skipped = without_damaged(data, rows, preprocessing, refuse_clipped)
        task.require_possible(contract, len(rows), options)
        if options.maps and not maps_folder:
            _require_room_for_maps(data.image.sizes(rows))
        origin = origin_of(net)
        predictor = Predictor(
            fast_for(on_device(net, device), len(rows), origin.fingerprint),
            preprocessing,
            origin.reference,
            false_alarm_rate=false_alarm_rate,
            threshold=threshold,
            explain=options.maps or options.plot,
        )
        if task.answers_by_flag or sets_rate or threshold is not None:
            predictor.require_flags()
        run = run_model(
            predictor,
            data,
            rows,
            title="predicting",
            keep=partial(task.keep, options=options),
            scored=any(data.labels[row] for row in rows),
            refuse_clipped=refuse_clipped,
        )

        # The batch is tested at the usual rate, so that flagging more images brings no warnings.
        report = shift_report(net, contract, run, USUAL_RATE)
        _warn_of_shift(report, predictor, task)
        predictions = task.answer(contract, run, options)
        predictions = replace(
            predictions, shifted=report.shifted, skipped=skipped, note=report.note
        )
        if maps_folder:
            with staged_folder(maps_folder, force, MAPS, inputs=inputs) as draft:
                write_maps(draft, list(map(_map_stem, run.names)), task.map_shades(run))
        elif options.maps:
            predictions = replace(predictions, maps=_collected(task.maps(run), run))
        if plot is not None:
            picture = task.picture(predictions, run)
            with staged_file(Path(plot), force, inputs=inputs) as draft:
                write_picture(picture, draft)
        return predictions
