"""`fit`: from labelled images to a classifier."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..contracts import Preprocessing
from ..data.memory import Images, Values
from ..data.preprocess import is_grey
from ..data.reader import as_dataset
from ..data.splits import Splits, given_splits, hold_out, limit_labels
from ..errors import HybridsError, option
from ..hub.choice import LiveModel, ModelChoice
from ..hub.layout import FOLDER
from ..hub.resolve import ModelLike, as_model, model_sources
from ..inference.process import as_found
from ..inference.run import Device, pick_device
from ..models.adapter import RAW_GREY_24
from ..output.files import check_output
from ..training import foundation, whole
from ..training.assess import assess
from ..training.interrupts import finishing
from ..training.job import Job
from ..training.loop import Log
from ..training.result import FitResult
from ..training.settings import image_size, require_valid

# With so few labels in some class, none is spent on a validation split.
FEW_LABELS = 50
# Images whose side is over this many times the model's lose detail that may matter.
LARGE = 2.5


def _choose_model(
    model: ModelLike | None,
    pretrained: bool,
    model_args: Mapping[str, Any],
    in_chans: int | None,
    size: tuple[int, int] | None,
    background: str,
) -> ModelChoice | LiveModel:
    if model is None:
        if in_chans == 3:
            raise HybridsError(f"The default model sees grey only; {option('in_chans', 3)} needs {option('model')}.")
        return ModelChoice(foundation.NAME, True, model_args, None, size, background)
    if isinstance(model, str | os.PathLike):
        # A path is a folder even where a model has the same name.
        name = model if isinstance(model, str) else f"local-dir:{os.fspath(model)}"
        return ModelChoice(name, pretrained, model_args, in_chans, size, background)
    if isinstance(model, nn.Module) and (model_args or in_chans):
        raise HybridsError("model_args= and in_chans= cannot change a live model; give them to timm.create_model.")
    return LiveModel(as_model(model), size, background)


def _warn_of_losses(splits: Splits, preprocessing: Preprocessing, default_model: bool) -> None:
    data, rows = splits.data, splits.rows["train"]
    colour = preprocessing.channels == 1 and not is_grey(data, rows)
    if not default_model:
        if colour:
            message = f"The images have colour, which this model does not see; {option('in_chans', 3)} keeps it."
            warnings.warn(message, stacklevel=3)
        return
    side = int(np.median([max(data.image(int(row), "white").size) for row in rows[:: len(rows) // 8 + 1]]))
    lost = ["their colour"] if colour else []
    if side > LARGE * max(preprocessing.size):
        lost.append(f"the detail of their {side} pixels")
    if lost:
        instead = (
            option("model", "resnet18.a1_in1k"),
            option("pretrained", True),
            option("img_size", min(max(side, 64), 224)),
        )
        warnings.warn(
            "The default model reads the images in grey at {}×{}, which discards {}. If that matters, as it does for "
            "photographs, run fit with {}, {} and {}.".format(*preprocessing.size, " and ".join(lost), *instead),
            stacklevel=3,
        )


def _unused_name(out: Path) -> Path:
    names = (out.resolve().with_name(f"{out.resolve().name}-interrupted-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def fit(
    images: Images,
    labels: Values | None = None,
    *,
    model: ModelLike | None = None,
    pretrained: bool = False,
    method: str = "auto",
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    balance: bool = True,
    max_labels: int | None = None,
    img_size: int | Sequence[int] | None = None,
    in_chans: int | None = None,
    background: str = "white",
    model_args: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    shift: int | None = None,
    flip: bool = False,
    precision: str | None = None,
    optimizer: str | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = True,
    log: Log | None = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    license: str | None = None,
    command: str | None = None,
) -> FitResult:
    """Trains a classifier, scores it on images that it did not learn from, and calibrates its probabilities.

    Without `model` it starts from the shipped foundation model, fits a linear head to its frozen features, and
    fine-tunes only where validation shows a gain. Ctrl-C returns the best model so far, with a warning.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow images or paths.
        labels: Text or integers, one for each image, unless the data has its own.
        model: Another model to train: a registry name, a folder, `hf-hub:REPO`, or a timm model, which is copied.
        pretrained: Start from the named model's weights. A live model always starts from its own.
        method: Without `model`: "head" or "fine-tune" decides what "auto" leaves to validation.
        groups: One for each image; the images of a group stay in one split and one fold.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        balance: Give uneven classes equal weight, and choose by balanced accuracy.
        max_labels: Learn from at most this many images.
        img_size: The model's input: a side, or a height and a width. By default its own.
        in_chans: 1 for grey or 3 for RGB; by default the model's own.
        background: The colour behind transparent pixels.
        model_args: Arguments for the model's constructor.
        epochs: Passes over the training images. The manual gives the defaults of this and the next six.
        batch_size: Images in each step.
        lr: The peak learning rate.
        shift: The largest random shift, in pixels.
        flip: Mirror training images at random.
        precision: "fp32" or "bf16".
        optimizer: "adamw" or "muon".
        seed: For the splits and for training.
        device: "cpu", "cuda", "mps", or "auto" for a GPU where there is one. The result is always on the CPU.
        progress: Show a progress bar in a terminal or notebook.
        log: A function, such as `print`, that gets a line about the splits and one for each epoch.
        out: A folder to save the result to. It is checked before the work starts.
        force: Replace the model in an existing `out`.
        license: The licence of the weights; by default that of the weights that training started from.
        command: What the model card gives as the way to reproduce the model.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> result = fit(digits.images[:30] / 16, digits.target[:30])
        >>> result.method, result.scores["cross-validation"].balanced_accuracy > 0.8
        ('head', True)
    """
    stated: dict[str, Any] = dict(
        epochs=epochs, batch_size=batch_size, lr=lr, shift=shift, precision=precision, optimizer=optimizer
    )
    require_valid(**stated, method=method, in_chans=in_chans, background=background, max_labels=max_labels, seed=seed)
    stated = {name: value for name, value in stated.items() if value is not None} | {"flip": bool(flip)}
    if model is not None and method != "auto":
        raise HybridsError(f"{option('method', method)} is for the default model; for a head on another, run probe.")
    with as_found(progress):
        data, log = (
            as_dataset(images, labels, groups=groups, group=group, label_column=label_column),
            log or (lambda line: None),
        )
        choice = _choose_model(model, pretrained, model_args or {}, in_chans, image_size(img_size), background)
        inputs, place = (*data.sources, *(() if model is None else model_sources(model))), pick_device(device or "auto")
        if out is not None:
            check_output(Path(out), force, FOLDER, inputs=inputs)

        splits = given_splits(data)
        if model is not None or splits.targets(splits.rows["train"]).bincount().min() > FEW_LABELS:
            splits = hold_out(splits, seed)
        splits = limit_labels(splits, max_labels, seed)
        start, parent = choice.build(splits.classes, seed)
        head_first = model is None and foundation.starts_with_head(splits, method)
        preprocessing = choice.preprocessing()
        if head_first:
            preprocessing = replace(RAW_GREY_24.for_input(size=preprocessing.size), background=background)
        log(splits.describe())
        job = Job.decode(splits, preprocessing, balance, seed, place, log)
        _warn_of_losses(splits, preprocessing, model is None)

        if head_first:
            fitted = foundation.head_then_tune(job, start, parent, stated, method)
        elif model is None:
            fitted = foundation.tune_on_many(job, start, parent, stated)
        else:
            fitted = whole.train_model(job, start, parent, stated)

        history = fitted.history
        with finishing() as pressed:
            result = FitResult(
                **vars(assess(job, fitted.trained, inputs, license, command)),
                method=fitted.method,
                reason=fitted.reason,
                best_epoch=history.best_epoch,
                epochs=history.epochs,
            )
            result.interrupted = history.interrupted
            if out is not None:
                # Half a run must not replace a whole one.
                taken = history.interrupted and Path(out).exists() and any(Path(out).iterdir())
                result.save(_unused_name(Path(out)) if taken else out, force=force)
        result.interrupted |= pressed.is_set()
        if result.interrupted:
            warnings.warn("Interrupted: this is the best model so far.", stacklevel=2)
    return result
