"""One prediction an image, scored by class name where the data has labels."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ..contracts import Contract
from ..data.dataset import Dataset, require_memory, select_rows
from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..data.splits import group_ids
from ..errors import DomainShiftWarning, HybridsError, option
from ..hub.resolve import ModelLike, as_model, require_weights
from ..inference import pictures
from ..inference.columns import Columns, run_over
from ..inference.detections import FAULT, enlarged, good_class, score_detection
from ..inference.feed import without_damaged
from ..inference.labels import overall_accuracy, score_splits, true_names, true_outputs
from ..inference.predictions import Guess, Prediction, Predictions
from ..inference.process import torch_defaults
from ..inference.run import Device, on_device
from ..inference.shift.batch import UNSURE, ShiftReport, judge, require_rate
from ..inference.shift.statistics import FEWEST_IMAGES
from ..inference.shift.watch import Watch
from ..output import plots
from ..output.files import check_file, check_output, staged_file, staged_folder
from ..weights.provenance import origin_of
from .running import fast_for, inputs_of, with_background


def _warn_of_shift(report: ShiftReport, watch: Watch) -> None:
    # A passed test outranks the contract's findings; an untested batch is no cause for alarm.
    # A detector is there to meet unfamiliar images.
    quiet = (
        *(() if report.shifted else UNSURE),
        *(("unfamiliar", "content") if watch.detects else ()),
    )
    findings = [
        line
        for cause, line in zip(report.causes, report.findings, strict=True)
        if cause not in quiet
    ]
    if findings and report.shifted is not False:
        warnings.warn(
            f"The predictions may be wrong. {' '.join(findings)}", DomainShiftWarning, stacklevel=3
        )
    if not watch.threshold and len(watch.reference.get("brightness", ())) >= FEWEST_IMAGES:
        warnings.warn(report.note, stacklevel=3)


def _typed_classes(contract: Contract) -> np.ndarray:
    if contract.labels is None:
        return np.arange(contract.num_classes)
    if contract.label_type == "text":
        return np.array(contract.labels)
    numbers = [int(label) for label in contract.labels]
    return np.array(
        numbers,
        np.int64
        if max(numbers) < 2**63
        else np.uint64
        if min(numbers) >= 0 and max(numbers) < 2**64
        else object,
    )


def _classified(
    contract: Contract, data: Dataset, rows: np.ndarray, found: Columns, truth: dict | None
) -> dict[str, Any]:
    """The fields of `Predictions` that a classifier decides, and for each row its guesses and its true label."""
    classes = _typed_classes(contract)
    texts, best = contract.labels or [str(number) for number in classes], found.outputs[:, 0]
    scores = score_splits(data, rows, best, texts, truth, found.seen) if truth else {}
    ranks = zip(found.outputs.T.tolist(), found.chances.T.tolist(), strict=True)
    guesses = [map(Guess, map(texts.__getitem__, outputs), chances) for outputs, chances in ranks]
    return {
        "labels": classes[best],
        "probabilities": found.probabilities,
        "classes": classes,
        "accuracy": overall_accuracy(data, rows, best, truth, found.seen) if truth else None,
        "accuracy_by_split": {
            name: scores[name].accuracy for name in scores.keys() & set(data.splits)
        },
        "scores": scores,
        "tops": list(zip(*guesses, strict=True)),
        "true_labels": true_names(data, rows, texts, truth),
    }


def _detected(
    contract: Contract, data: Dataset, rows: np.ndarray, found: Columns, watch: Watch, rate: float
) -> dict[str, Any]:
    """As `_classified`, for a detector."""
    good, flagged, truth = (
        good_class(contract),
        watch.unfamiliar(rate).numpy(),
        [data.labels[row] for row in rows],
    )
    scored = [
        place
        for place, label in enumerate(truth)
        if label and not (label == good and found.seen[place])
    ]
    classes, detection = np.array([good, FAULT]), None
    if scored and watch.threshold:
        given = (
            [str(truth[place]) for place in scored],
            good,
            watch.novelty().numpy()[scored],
            flagged[scored],
        )
        detection = score_detection(
            *given, watch.threshold.rate_that_holds(rate), group_ids(data, rows[scored])
        )
    columns = {
        "labels": classes[flagged.astype(int)],
        "probabilities": found.probabilities,
        "classes": classes,
    }
    unscored: dict[str, Any] = {
        "accuracy": None,
        "accuracy_by_split": {},
        "scores": {},
        "detection": detection,
    }
    return columns | unscored | {"tops": [()] * len(rows), "true_labels": truth}


def _predictions(
    fields: dict[str, Any], names: list[str], watch: Watch, rate: float
) -> Predictions:
    novelty, unfamiliar = (
        (watch.novelty().numpy(), watch.unfamiliar(rate).numpy())
        if watch.threshold
        else (None, None)
    )
    flags: list[Sequence] = [
        [None] * len(names) if own is None else own.tolist() for own in (unfamiliar, novelty)
    ]
    cells = zip(
        names,
        fields["labels"].tolist(),
        fields.pop("tops"),
        fields.pop("true_labels"),
        *flags,
        strict=True,
    )
    table = [
        Prediction(
            name, str(label), top[0].probability if top else None, true_label, flagged, oddness, top
        )
        for name, label, top, true_label, flagged, oddness in cells
    ]
    holds = watch.threshold.rate_that_holds(rate) if watch.threshold else None
    return Predictions(
        **fields,
        names=names,
        unfamiliar=unfamiliar,
        novelty=novelty,
        predictions=table,
        false_alarm_rate=holds,
    )


def _maps(watch: Watch, data: Dataset, rows: np.ndarray) -> Iterator[np.ndarray]:
    sizes = (block.values.shape[1:3] for block in data.image.blocks(rows) for _ in block.values)
    return map(enlarged, watch.maps, sizes)


def _stacked(maps: Iterator[np.ndarray]) -> np.ndarray:
    kept, size = [], 0
    for one in maps:
        require_memory(size := size + one.nbytes, "The maps")
        kept.append(one)
    return np.stack(kept) if len({one.shape for one in kept}) == 1 else np.fromiter(kept, object)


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
    false_alarm_rate: float = 0.01,
    skip_damaged: bool = False,
    background: str | None = None,
    keep_probabilities: bool = True,
    maps: bool | str | os.PathLike[str] = False,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
    device: Device = None,
    progress: bool = True,
) -> Predictions:
    """Classify images under the model's own preprocessing, flag the unfamiliar ones, and score the labelled ones.

    Args:
        model: A registry name, a Hub folder, `hf-hub:REPO` or a live model, which is left as it is.
        images: Whatever DATA may be, an array or tensor, a Pillow image, or a list of images or paths.
        labels: One for each image, to score against; None or NaN is unlabelled.
        groups: One for each image. Images of one group are not taken as independent in intervals and tests.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        split: Only this split of the data.
        top_k: How many of the likeliest classes each row lists.
        false_alarm_rate: The share of images like the training data that may be called unfamiliar.
        skip_damaged: Leave out images that cannot be decoded, and name them in `skipped`.
        background: The colour behind transparency; by default the model's.
        keep_probabilities: False saves memory with many classes: `probabilities` then has no columns.
        maps: For a detector: True returns each image's map, and a folder gets them as PNG files.
        plot: A PNG file to write, with the most confident errors or, where none is known, the least sure images.
            For a detector, the oddest images under their maps.
        force: Replace an existing `plot`, or the maps in a folder.
        device: Such as "cuda", "mps" or "auto". By default a live model's own, and otherwise the CPU.
        progress: False hides the progress bar.

    Example:
        >>> import torch
        >>> found = predict("hybrid_vit_nano_24", torch.rand(2, 24, 24))
        >>> found.probabilities.shape, found.unfamiliar.tolist()
        ((2, 10), [True, True])
    """
    require_rate(false_alarm_rate)
    if not isinstance(top_k, Integral) or top_k < 1:
        raise HybridsError(f"{option('top_k', top_k)} must be a whole number of at least 1.")
    with torch_defaults(progress):
        data = as_dataset(images, labels, groups=groups, group=group, label_column=label_column)
        rows, net = select_rows(data, split), as_model(model)
        inputs, folder = (
            inputs_of(model, data),
            None if maps is None or isinstance(maps, bool) else Path(maps),
        )
        if plot is not None:
            check_file(Path(plot), force, inputs=inputs)
        if folder:
            check_output(folder, force, pictures.MAPS, inputs=inputs)
        contract, preprocessing = (
            (known := require_weights(net, classifier=True)),
            with_background(known, background),
        )
        rows, skipped = without_damaged(data, rows, preprocessing) if skip_damaged else (rows, [])
        watch = Watch(
            fast_for(on_device(net, device), len(rows)), preprocessing, origin_of(net).reference
        )
        if maps and not watch.detects:
            raise HybridsError(
                f"{option('maps')} needs a detector; fit one with {option('method', 'one-class')}."
            )
        if watch.detects and not watch.threshold:
            raise HybridsError(
                "This detector lacks its threshold; open the folder that fit wrote, or fit it again."
            )
        truth = None if watch.detects else true_outputs(contract.labels, data, rows)
        columns = contract.num_classes if keep_probabilities and not watch.detects else 0
        found = run_over(
            watch, data, rows, top_k, columns, bool(truth) or (watch.detects and any(data.labels))
        )
        # The batch is tested at check's default, so that flagging more images does not bring more warnings.
        report = judge(net, contract, data, rows, watch, false_alarm_rate, batch_rate=0.01)
        _warn_of_shift(report, watch)
        fields = (
            _detected(contract, data, rows, found, watch, false_alarm_rate)
            if watch.detects
            else _classified(contract, data, rows, found, truth)
        )
        fields |= {"shifted": report.shifted, "skipped": skipped, "note": report.note}
        result = _predictions(fields, [data.names[row] for row in rows], watch, false_alarm_rate)
        limit = watch.threshold.at(false_alarm_rate) if watch.threshold else 1.0
        if folder:
            with staged_folder(folder, force, pictures.MAPS, inputs=inputs) as draft:
                pictures.write_maps(draft, result.names, _maps(watch, data, rows), limit)
        if plot is not None:
            shown = result, data, rows, preprocessing
            sheet = (
                pictures.map_sheet(*shown, watch.maps, limit)
                if watch.detects
                else pictures.error_sheet(*shown)
            )
            with staged_file(Path(plot), force, inputs=inputs) as draft:
                plots.write(sheet, draft)
        return replace(result, maps=_stacked(_maps(watch, data, rows))) if maps is True else result
