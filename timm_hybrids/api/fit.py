"""From labelled images to a trained Hub folder."""

import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from .. import plots
from ..data.dataset import Dataset, require_memory
from ..data.preprocess import decode, is_grey
from ..data.splits import make_splits
from ..drift.statistics import make_reference
from ..files import check_output
from ..hub.folder import write_folder
from ..hub.push import PICTURES
from ..inference.run import accuracy, logits
from ..progress import say
from ..training.job import ModelChoice, announce, trained_contract
from ..training.loop import Recipe, train
from ..weights.provenance import bare


def _unused_name(out: Path) -> Path:
    names = (out.resolve().with_name(f"{out.resolve().name}-interrupted-{number}") for number in range(1, 10**6))
    return next(name for name in names if not name.exists())


def fit(
    data: Dataset,
    choice: ModelChoice,
    out: Path,
    recipe: Recipe,
    *,
    seed: int = 0,
    max_labels: int | None = None,
    license: str | None = None,
    command: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    check_output(out, force)
    splits, preprocessing = make_splits(data, seed, max_labels), choice.preprocessing()
    model, parent = choice.build(splits.classes, seed)
    announce(splits)
    # The test images too, so that a damaged one stops the run before training.
    require_memory(sum(splits.sizes().values()) * math.prod(preprocessing.input_size), "The decoded images")
    parts = {name: (decode(data, rows, preprocessing), splits.targets(rows)) for name, rows in splits.rows.items()}
    training = parts.pop("train")
    if preprocessing.channels == 1 and not is_grey(data, splits.rows["train"]):
        warnings.warn("The images have colour, which this model does not see; --in-chans 3 keeps it.", stacklevel=2)

    recipe = recipe.for_job(len(training[0]), min(preprocessing.size), model)
    start = f"the weights of {parent.name}" if parent else "random weights"
    say("training on {}×{}×{} images from {}".format(*preprocessing.input_size, start))
    history = train(model, training, parts["val"], preprocessing, recipe, seed)

    outputs = {name: logits(model, images, preprocessing) for name, (images, _) in parts.items()}
    scores = {name: accuracy(outputs[name], targets) for name, (_, targets) in parts.items()}
    shown = "test" if "test" in parts else "val"
    matrix = plots.confusion_matrix(parts[shown][1].numpy(), outputs[shown].argmax(1).numpy(), splits.classes, shown)
    pictures = zip(PICTURES, (plots.learning_curve(history.epochs, history.best_epoch), matrix), strict=True)
    stopped = f", interrupted after {len(history.epochs)}" if history.interrupted else ""
    note = (
        f"Trained on {len(training[0])} images for {recipe.epochs} epochs{stopped}; epoch {history.best_epoch} was "
        f"chosen on validation. Optimiser {recipe.optimizer}, learning rate {recipe.lr:g}, "
        f"batch {recipe.batch_size}, shifts of up to {recipe.shift} px, {'with' if recipe.flip else 'no'} flips."
    )
    architecture = bare(model).pretrained_cfg["architecture"]
    contract = trained_contract(
        architecture, splits, preprocessing, parent, scores, license=license, command=command, notes=(note,)
    )
    if history.interrupted and out.exists() and any(out.iterdir()):
        out = _unused_name(out)  # Half a run must not replace a whole one.
    reference = make_reference(model, data, splits.rows["val"], preprocessing)
    extras = {name: partial(plots.write, canvas) for name, canvas in pictures}
    write_folder(model, out, contract, reference, force=force, extras=extras)
    return {
        "out": str(out),
        "val_accuracy": scores["val"],
        "test_accuracy": scores.get("test"),
        "accuracy_by_split": scores,
        "images_by_split": splits.sizes(),
        "labels": splits.classes,
        "best_epoch": history.best_epoch,
        "epochs": history.epochs,
        "interrupted": history.interrupted,
    }
