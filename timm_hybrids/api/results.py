"""What `fit` and `probe` return."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..contracts import CLASSES, Branch
from ..hub.folder import write_folder
from ..hub.push import check_push, upload
from ..hub.statements import described
from ..inference.process import torch_defaults
from ..output import plots
from ..output.marks import write_picture
from ..tasks.good_only.detections import Detection
from ..tasks.registry import task_named
from ..tasks.trained import Epoch, main_split
from ..weights.provenance import origin_of

# For each further file of a folder, a function that writes it.
Writers = dict[str, Callable[[Path], object]]


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingResult:
    """A trained model and its scores: what the results of `fit` and `probe` have in common.

    Args:
        model: A timm model on the CPU in eval mode, which `predict`, `check`, `export` and `save`
            take.
        out: The folder that it was last saved to, if any.
        val_accuracy: The accuracy on the validation split or in cross-validation; None if no image
            could be held out.
        test_accuracy: The accuracy on the test split; None without one.
        accuracy_by_split: The accuracy of each entry of `scores`.
        images_by_split: How many images each split has.
        labels: The classes' names, as text, in the order of the model's outputs.
        scores: By split: "val", "test", any others that the data has, or "cross-validation". Images
            that are copies of training images, or share their group, are scored apart, as "test,
            seen in training" and the like.
        balanced: Whether uneven classes were given equal weight. Probabilities then assume that
            every class is equally common.
        interrupted: Whether Ctrl-C was pressed, so that this is the best model up to then.
        branches: What the model reads; empty for a model that was trained whole.
        task: "classes", "numbers", "tags", or "one-class" for a detector.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> result = fit(digits.images[:6] / 16, digits.target[:6])
        >>> contract(result.save("runs/three")).labels
        ('0', '1', '2')
    """

    model: nn.Module = field(metadata={"json": False})
    out: Path | None = None
    val_accuracy: float | None
    test_accuracy: float | None
    accuracy_by_split: dict[str, float]
    images_by_split: dict[str, int]
    labels: tuple[str, ...]
    scores: dict[str, Any]
    balanced: bool
    interrupted: bool = False
    branches: tuple[Branch, ...] = ()
    task: str = CLASSES
    # The truth and the answers on the split whose scores to believe.
    _guesses: tuple[np.ndarray, np.ndarray] | None
    _inputs: tuple[Path, ...]

    def _headline(self) -> str | None:
        split = main_split(self.scores)
        return f"{split} {self.scores[split].headline()}" if split else None

    def __repr__(self) -> str:
        score = (self._headline() or "no score").partition(";")[0]
        return f"<{type(self).__name__}: {task_named(self.task).summary(self.labels)}, {score}>"

    def _extras(self) -> Writers:
        if self._guesses is None:
            return {}
        truth, answers = self._guesses
        split = str(main_split(self.scores))
        pictures = task_named(self.task).training_pictures(truth, answers, self.labels, split)
        return {name: partial(write_picture, picture) for name, picture in pictures.items()}

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        license: str | None = None,
        force: bool = False,
        push: str | None = None,
        private: bool = True,
    ) -> Path:
        """Writes the Hub folder, with its card and plots, and returns its path.

        Args:
            folder: Where to write.
            license: The licence of the weights. The card states none unless you choose one.
            force: Replace the model in an existing folder or repository.
            push: A Hub repository to upload the folder to.
            private: Whether that repository is private.
        """
        check_push(push, private, force)
        with torch_defaults():
            origin = origin_of(self.model)
            # The plots, like the scores, hold only while the model is the one that was trained.
            extras = self._extras() if origin.contract.metrics else {}
            contract = described(origin.contract, license=license)
            write_folder(
                self.model,
                Path(folder),
                contract,
                origin.reference,
                force=force,
                extras=extras,
                inputs=self._inputs,
            )
            self.out = Path(folder)
            if push:
                upload(self.out, push, private, force)
        return self.out


@dataclass(kw_only=True, repr=False, eq=False)
class FitResult(TrainingResult):
    """The result of `fit`: a `TrainingResult`, and how the model came about.

    Args:
        method: "head" for a linear head on frozen features, "fine-tune", "scratch" for training
            from random weights, or "one-class" for a detector, whose `labels` are the good class
            and then the faults that it was tested on.
        reason: Why that method, in a sentence or two.
        best_epoch: The epoch whose weights the model has; 0 for a head.
        epochs: A dictionary for each epoch, with `epoch`, `train_loss`, `val_loss`, `val_accuracy`,
            `val_balanced_accuracy` and `seconds`; empty for a head.
        detection: A detector's scores on the test split; otherwise None.
        strays: The positions of images that a detector left out, because they are unlike the rest.
        stray_names: Their paths, or their places in the array.
        input_size: The channels, height and width at which the model looks at an image.
        seconds_per_image: About how long `predict` takes for an image on this machine.
        threshold: The novelty above which `predict` flags an image by default; None if it cannot.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> images = digits.images[:30] / 16
        >>> result = fit(images, digits.target[:30], model="plain_cnn_24", epochs=2)
        >>> result.method, len(result.epochs)
        ('scratch', 2)
    """

    method: str
    reason: str
    best_epoch: int
    epochs: list[Epoch]
    detection: Detection | None = None
    strays: list[int] = field(default_factory=list)
    stray_names: list[str] = field(default_factory=list)
    input_size: tuple[int, int, int] | None = None
    seconds_per_image: float | None = None
    threshold: float | None = None

    def _headline(self) -> str | None:
        return str(self.detection) if self.detection else super()._headline()

    def _extras(self) -> Writers:
        extras = super()._extras()
        if self.epochs:
            curve = plots.learning_curve(self.epochs, self.best_epoch)
            extras["learning_curve.png"] = partial(write_picture, curve)
        return extras
