"""`fit`: from labelled images to a model, or from good images to a detector."""

import os
from collections.abc import Mapping, Sequence

from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..data.splits import drop_unneeded_images, weighed
from ..features.training_data import Log, RunSettings, load_training_data, silent
from ..hub.backbones import listed
from ..hub.resolve import ModelLike
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..tasks.base import LearningOptions
from ..tasks.registry import task_to_learn
from ..training.recipe import RecipeOptions
from .keywords import image_size, require_valid
from .learning import checked_inputs, deliver, finish, image_spec
from .methods import Request, choose_method
from .results import FitResult


def fit(
    images: Images,
    labels: Values | None = None,
    *,
    model: ModelLike | None = None,
    pretrained: bool | None = None,
    method: str = "auto",
    task: str | None = None,
    ignore: Images | None = None,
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
    model_args: Mapping[str, object] | None = None,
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
    """Trains a model, scores it on images that it did not learn from, and calibrates it.

    Without `model` it fits a linear head to the frozen features of several branches, and keeps
    those that help. Data with one class gives a detector. Ctrl-C during fine-tuning returns the
    best model so far, with a warning. An option that the chosen way has no use for is refused.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow
            images or paths.
        labels: One for each image, unless the data has its own: text or integers for classes, other
            numbers for numbers, or N×K zeros and ones for tags.
        model: Another model to train: a registry name, a folder, `hf-hub:REPO`, or a timm model,
            which is copied.
        pretrained: False trains a named model from random weights. By default it starts from its
            own, if it has any.
        method: Without `model`: "head", "fine-tune", or "one-class" for a detector. "auto" goes by
            the labels.
        task: "classes", "numbers" or "tags", where the labels do not show which they are.
        ignore: For a detector: a mask, as a path, a picture or an array. What is white is not
            inspected.
        backbones: The only ones to try, each in any form that `model` takes. By default the
            foundation model and, for colour or larger images, EfficientNet-B0, ResNet-18 and
            DINOv2-small from the Hub.
        max_parameters: The most that the result may have. Images are then not enlarged past 24
            pixels.
        groups: One for each image; the images of a group stay in one split and one fold.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        sample_weight: One for each image: how much it counts in training. 0 leaves it out.
        balance: Give uneven classes equal weight, and choose by balanced accuracy.
        max_labels: Learn from at most this many images.
        img_size: The model's input: a side, or a height and a width. By default the images' own, or
            `model`'s.
        in_chans: 1 for grey or 3 for RGB; by default as the images need.
        background: The colour behind transparent pixels; by default white, unless that would erase
            the images.
        model_args: Arguments for the model's constructor.
        epochs: Passes over the training images. Like the next six, it is for `model` or
            fine-tuning, and the manual gives the defaults. A head takes `flip` too.
        batch_size: Images in each step.
        lr: The peak learning rate.
        shift: The largest random shift, in pixels.
        flip: Mirror training images at random.
        precision: "fp32" or "bf16".
        optimizer: "adamw" or "muon".
        seed: For the splits and for training.
        device: "cpu", "cuda", "mps", or "auto" for a GPU where there is one. The result is always
            on the CPU.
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
    recipe = RecipeOptions(
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        shift=shift,
        flip=True if flip else None,
        precision=precision,
        optimizer=optimizer,
    )
    require_valid(epochs=epochs, batch_size=batch_size, lr=lr, shift=shift)
    require_valid(precision=precision, optimizer=optimizer, method=method, seed=seed)
    require_valid(in_chans=in_chans, background=background)
    require_valid(max_labels=max_labels, max_parameters=max_parameters)
    request = Request(
        model=model,
        pretrained=pretrained,
        model_args=model_args or {},
        method=method,
        backbones=listed(backbones),
        channels=in_chans,
        learning=LearningOptions(
            size=image_size(img_size),
            max_parameters=max_parameters,
            flip=bool(flip),
            ignore=ignore,
            names_backbones=backbones is not None,
        ),
        recipe=recipe,
    )
    with torch_defaults(progress):
        dataset = as_dataset(
            images, labels, groups=groups, group=group, label_column=label_column, task=task
        )
        models = [model, *(request.backbones or ())]
        inputs = checked_inputs(dataset, models, max_labels, out, force)
        dataset, sample_weights = weighed(dataset, sample_weight)
        chosen_task = task_to_learn(dataset, method, names_a_model=model is not None)
        chosen_task.require_used(
            {
                "model": model is not None,
                "fine-tune": method == "fine-tune",
                "ignore": ignore is not None,
                "flip": bool(flip),
                "balance": not balance,
                "sample_weight": sample_weights is not None,
            }
        )
        settings = RunSettings(
            seed=int(seed),
            device=pick_device(device or "auto"),
            log=log or silent,
            balance=balance,
            max_labels=max_labels,
            sample_weights=sample_weights,
        )
        splits = drop_unneeded_images(chosen_task.split(dataset), max_labels, settings.seed)
        spec = image_spec(splits.data, splits.rows["train"], background)
        way = choose_method(request, chosen_task, splits, spec, settings)
        data = load_training_data(splits, way.preprocessing, settings, way.splits_to_make)
        trained = way.learn(data)

        def result() -> FitResult:
            return finish(
                chosen_task, data, trained, inputs=inputs, license=license, command=command
            )

        return deliver(result, out, force)
