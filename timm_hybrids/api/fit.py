"""`fit`: from labelled images to a classifier, or from good images to a detector."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..data.spec import measure_spec
from ..data.splits import drop_unneeded_images, given_splits, good_splits, has_one_class, weighed
from ..hub.backbones import listed
from ..hub.resolve import ModelLike
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..training.assess import Assessment, assess
from ..training.job import Conditions, Job, make_job, silent
from ..training.loop import Log
from ..training.one_class import assess_detector
from ..training.settings import image_size, require_valid
from ..training.trained import Trained
from .learning import checked_inputs, deliver, result_fields
from .plans import Request, choose_plan
from .results import FitResult


def _result(
    job: Job, trained: Trained, inputs: tuple[Path, ...], license: str | None, command: str | None
) -> FitResult:
    detects = trained.method == "one-class"
    detection = assess_detector(job, trained, license, command) if detects else None
    found = Assessment({}) if detects else assess(job, trained, license, command)
    return FitResult(
        **result_fields(job, trained, found, inputs),
        method=trained.method,
        reason=trained.reason,
        best_epoch=trained.history.best_epoch,
        epochs=trained.history.epochs,
        detection=detection,
    )


def fit(
    images: Images,
    labels: Values | None = None,
    *,
    model: ModelLike | None = None,
    pretrained: bool | None = None,
    method: str = "auto",
    backbones: Sequence[ModelLike] | None = None,
    max_parameters: int | None = None,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    sample_weight: Values | None = None,
    balance: bool = True,
    max_labels: int | None = None,
    img_size: int | Sequence[int] | None = None,
    in_chans: int | None = None,
    background: str | None = None,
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

    Without `model` it fits a linear head to the frozen features of several branches, and keeps those that help. Data
    with one class gives a detector. Ctrl-C during fine-tuning returns the best model so far, with a warning.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow images or paths.
        labels: Text or integers, one for each image, unless the data has its own.
        model: Another model to train: a registry name, a folder, `hf-hub:REPO`, or a timm model, which is copied.
        pretrained: False trains a named model from random weights. By default it starts from its own, if it has any.
        method: Without `model`: "head", "fine-tune", or "one-class" for a detector. "auto" goes by the labels.
        backbones: The only ones to try, each in any form that `model` takes. By default the foundation model and, for
            colour or larger images, ResNet-18 from the Hub.
        max_parameters: The most that the result may have. Images are then not enlarged past 24 pixels.
        groups: One for each image; the images of a group stay in one split and one fold.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        sample_weight: One for each image: how much it counts in training. 0 leaves it out.
        balance: Give uneven classes equal weight, and choose by balanced accuracy.
        max_labels: Learn from at most this many images.
        img_size: The model's input: a side, or a height and a width. By default the images' own, or `model`'s.
        in_chans: 1 for grey or 3 for RGB; by default as the images need.
        background: The colour behind transparent pixels; by default white, unless that would erase the images.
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
        license: The licence of the weights. The card states none unless you choose one.
        command: What the model card gives as the way to reproduce the model.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> result = fit(digits.images[:30] / 16, digits.target[:30])
        >>> result.method, result.scores["cross-validation"].balanced_accuracy > 0.8
        ('head', True)
    """
    recipe: dict[str, Any] = dict(
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        shift=shift,
        precision=precision,
        optimizer=optimizer,
    )
    require_valid(**recipe, method=method, in_chans=in_chans, background=background, seed=seed)
    require_valid(max_labels=max_labels, max_parameters=max_parameters)
    recipe = {name: value for name, value in recipe.items() if value is not None} | {
        "flip": bool(flip)
    }
    named, size, seed = listed(backbones), image_size(img_size), int(seed)
    request = Request(
        model, pretrained, model_args or {}, method, named, max_parameters, size, in_chans, recipe
    )
    with torch_defaults(progress):
        data = as_dataset(images, labels, groups=groups, group=group, label_column=label_column)
        inputs = checked_inputs(data, [model, *(named or ())], max_labels, out, force)
        data, weights = weighed(data, sample_weight)
        conditions = Conditions(
            seed, pick_device(device or "auto"), log or silent, balance, max_labels, weights
        )
        if model is None and method == "auto" and has_one_class(data):
            request = replace(request, method="one-class")
        splits = good_splits(data) if request.method == "one-class" else given_splits(data)
        splits = drop_unneeded_images(splits, max_labels, seed)
        plan = choose_plan(
            request, splits, measure_spec(data, splits.rows["train"], background), conditions
        )
        job = make_job(splits, plan.preprocessing, conditions, plan.splits)
        trained = plan.learn(job)
        return deliver(lambda: _result(job, trained, inputs, license, command), out, force)
