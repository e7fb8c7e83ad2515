"""One prediction an image, scored by class name where the data has labels."""

import os
import warnings
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
import torch

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset, require_memory, select_rows
from ..data.memory import Images, Values
from ..data.preprocess import decode
from ..data.reader import as_dataset
from ..errors import DomainShiftWarning, HybridsError, option
from ..hub.resolve import ModelLike, as_model, require_weights
from ..inference.feed import batches, without_damaged
from ..inference.labels import score_splits, true_names, true_outputs
from ..inference.predictions import Guess, Prediction, Predictions
from ..inference.process import as_found
from ..inference.run import Device, on_device
from ..inference.shift.batch import ShiftReport, judge, require_rate
from ..inference.shift.statistics import FEWEST_IMAGES
from ..inference.shift.watch import Watch
from ..output.files import check_file, staged_file
from ..weights.provenance import origin_of
from .running import fast_for, inputs_of, with_background


def _run(watch: Watch, data: Dataset, rows: np.ndarray, top_k: int, columns: int) -> list[np.ndarray]:
    """The first `columns` probabilities of each image, its `top_k` highest ones, and their outputs."""
    require_memory(len(rows) * (4 * columns + 200 * top_k), f"The probabilities of {len(rows)} images")
    parts = []
    with batches("predicting", data, rows, watch.preprocessing) as decoded:
        for batch in decoded:
            chances = watch(batch).softmax(1)
            ranked = chances.sort(dim=1, descending=True, stable=True)  # Stable, so that a tie goes as in argmax.
            parts.append([chances[:, :columns].clone(), *(part[:, :top_k].clone() for part in ranked)])
    return [torch.cat(column).numpy() for column in zip(*parts, strict=True)]


def _warn_of_shift(report: ShiftReport, watch: Watch) -> None:
    # A passed test outranks the contract's findings; an untested batch is no cause for alarm.
    findings = [line for line in report.findings if report.shifted or not line.startswith(("untested", "heuristic"))]
    if findings and report.shifted is not False:
        warnings.warn(f"The predictions may be wrong. {' '.join(findings)}", DomainShiftWarning, stacklevel=3)
    if not watch.detector and len(watch.reference.get("brightness", ())) >= FEWEST_IMAGES:
        warnings.warn(report.note, stacklevel=3)


def _typed_classes(contract: Contract) -> np.ndarray:
    if contract.labels is None:
        return np.arange(contract.num_classes)
    return np.array([int(label) for label in contract.labels] if contract.label_type == "integer" else contract.labels)


def _write_sheet(found: Predictions, data: Dataset, rows: np.ndarray, preprocessing: Preprocessing, path: Path) -> None:
    from ..inference.sheet import COLUMNS, image_sheet, short_name
    from ..output.plots import write

    table = found.predictions
    wrong = [place for place, row in enumerate(table) if found.scores and row.true_label not in (None, row.label)]
    chosen = sorted(wrong or range(len(table)), key=lambda place: table[place].probability, reverse=bool(wrong))
    chosen, captions = chosen[: 4 * COLUMNS], []
    for row in (table[place] for place in chosen):
        truth = "" if row.true_label is None else f"\ntrue: {row.true_label[:16]}"
        captions.append(f"{short_name(row.image)}\n{row.label[:16]} {row.probability:.1%}{truth}")
    title = f"the {len(chosen)} most confident of {len(wrong)} errors" if wrong else "the least sure images"
    write(image_sheet(decode(data, rows[chosen], preprocessing, warn=False), captions, title), path)


def _listed(column: np.ndarray | None, count: int) -> Sequence:
    return [None] * count if column is None else column.tolist()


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
        plot: A PNG file to write, with the most confident errors or, where none is known, the least sure images.
        force: Replace an existing `plot`.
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
    with as_found(progress):
        data = as_dataset(images, labels, groups=groups, group=group, label_column=label_column)
        rows, net = select_rows(data, split), as_model(model)
        if plot is not None:
            check_file(Path(plot), force, inputs=inputs_of(model, data))
        contract, reference = require_weights(net, classifier=True), origin_of(net).reference
        net, preprocessing = on_device(net, device), with_background(contract, background)
        rows, skipped = without_damaged(data, rows, preprocessing) if skip_damaged else (rows, [])
        truth = true_outputs(contract.labels, data, rows)

        watch = Watch(fast_for(net, len(rows)), preprocessing, reference)
        columns = contract.num_classes if keep_probabilities else 0
        probabilities, chances, outputs = _run(watch, data, rows, min(top_k, contract.num_classes), columns)
        # The batch is tested at check's default, so that flagging more images does not bring more warnings.
        report = judge(net, contract, data, rows, watch, false_alarm_rate, batch_rate=0.01)
        _warn_of_shift(report, watch)
        novelty = unfamiliar = None
        if watch.detector:
            novelty = watch.novelty().numpy()
            unfamiliar = watch.detector.unfamiliar(watch.novelty(), false_alarm_rate).numpy()

        classes, names = _typed_classes(contract), [data.names[row] for row in rows]
        texts = contract.labels or [str(number) for number in classes]
        scores = score_splits(data, rows, outputs[:, 0], texts, truth, watch.copies()) if truth else {}
        right, scored = (
            sum(round(own.accuracy * own.images) for own in scores.values()),
            sum(own.images for own in scores.values()),
        )
        tops = (
            tuple(Guess(texts[output], chance) for output, chance in zip(*pair, strict=True))
            for pair in zip(outputs.tolist(), chances.tolist(), strict=True)
        )
        known = true_names(data, rows, texts, truth), _listed(unfamiliar, len(rows)), _listed(novelty, len(rows))
        given_splits = set(data.splits)
        found = Predictions(
            labels=classes[outputs[:, 0]],
            probabilities=probabilities,
            classes=classes,
            names=names,
            unfamiliar=unfamiliar,
            novelty=novelty,
            predictions=[
                Prediction(name, top[0].label, top[0].probability, true_label, flagged, oddness, top)
                for name, top, true_label, flagged, oddness in zip(names, tops, *known, strict=True)
            ],
            accuracy=right / scored if scored else None,
            accuracy_by_split={name: own.accuracy for name, own in scores.items() if name in given_splits},
            shifted=report.shifted,
            scores=scores,
            false_alarm_rate=watch.detector.rate_that_holds(false_alarm_rate) if watch.detector else None,
            skipped=skipped,
            note=report.note,
        )
        if plot is not None:
            with staged_file(Path(plot), force, inputs=inputs_of(model, data)) as draft:
                _write_sheet(found, data, rows, preprocessing, draft)
        return found
