"""`probe`: the best linear classifier on one level of a frozen backbone."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial

from ..contracts import CLASSES
from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..data.splits import drop_unneeded_images
from ..errors import HybridsError
from ..features.training_data import Log, RunSettings, load_training_data, silent
from ..hub.backbones import open_backbone
from ..hub.folder import write_json
from ..hub.resolve import ModelLike
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..tasks.base import LearningOptions
from ..tasks.registry import task_named
from ..training.trials import Probed, Trial, try_views, usual_cut
from ..weights.filenames import PROBE_REPORT
from .keywords import image_size, require_valid
from .learning import checked_inputs, deliver, finish, image_spec
from .results import TrainingResult, Writers


@dataclass(kw_only=True, repr=False, eq=False)
class ProbeResult(TrainingResult):
    """The result of `probe`: a `TrainingResult`, and everything that was tried.

    Args:
        beats_pixels: Whether `chosen` is over a standard error better than `pixels`.
        chosen: The candidate that the model is.
        pixels: The same kind of head on raw pixels.
        usual_recipe: The backbone's last layer at 224 pixels, or at its own size if that is
            smaller.
        candidates: Every setting that was tried.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> result = probe(digits.images[:3] / 16, digits.target[:3], model="hybrid_vit_nano_24")
        >>> result.chosen.size
        24
    """

    beats_pixels: bool
    chosen: Trial
    pixels: Trial
    usual_recipe: Trial
    candidates: list[Trial]

    def _extras(self) -> Writers:
        report = asdict(replace(self, model=None))  # type: ignore[arg-type]
        for name in ("model", "out", "_guesses", "_inputs"):
            del report[name]
        return super()._extras() | {PROBE_REPORT: partial(write_json, content=report)}


def _with_trials(result: TrainingResult, probed: Probed) -> ProbeResult:
    margin = probed.chosen.score(result.balanced) - probed.pixels.score(result.balanced)
    return ProbeResult(
        **{shared.name: getattr(result, shared.name) for shared in fields(TrainingResult)},
        beats_pixels=margin > (probed.pixels.standard_error or 0),
        chosen=probed.chosen,
        pixels=probed.pixels,
        usual_recipe=probed.usual_recipe,
        candidates=probed.candidates,
    )


def probe(
    images: Images,
    labels: Values | None = None,
    *,
    model: ModelLike,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    img_size: int | Sequence[int] | None = None,
    background: str | None = None,
    balance: bool = True,
    max_labels: int | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
    log: Log | None = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    license: str | None = None,
    command: str | None = None,
) -> ProbeResult:
    """Finds the size, depth, pooling and polarity at which a frozen backbone classifies best.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow
            images or paths.
        labels: Text or integers, one for each image, unless the data has its own.
        model: The backbone: a registry name, a folder, `hf-hub:REPO` or a timm model, which is left
            unchanged.
        groups: One for each image; the images of a group stay in one split and one fold.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        img_size: The side, or height and width, at which images are read; by default their own.
        background: The colour behind transparent pixels; by default white, unless that would erase
            the images.
        balance: Give uneven classes equal weight, and choose by balanced accuracy.
        max_labels: Learn from at most this many images.
        seed: For the splits and the folds.
        device: Where the backbone runs: "cpu" (the default), "cuda", "mps" or "auto".
        progress: Show a progress bar in a terminal or notebook.
        log: A function, such as `print`, that is told how the data was split.
        out: A folder to save the result to. It is checked before the work starts.
        force: Replace the model in an existing `out`.
        license: The licence of the weights. The card states none unless you choose one.
        command: What the model card gives as the way to reproduce the model.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> result = probe(digits.images[:9] / 16, digits.target[:9], model="hybrid_vit_nano_24")
        >>> list(result.scores)
        ['cross-validation', 'test']
    """
    require_valid(background=background, max_labels=max_labels, seed=seed)
    options = LearningOptions(size=image_size(img_size))
    task = task_named(CLASSES)
    with torch_defaults(progress):
        dataset = as_dataset(images, labels, groups=groups, group=group, label_column=label_column)
        if dataset.task != CLASSES:
            raise HybridsError(
                f"The labels of {dataset.title} are {dataset.task}, but probe takes classes; "
                "use fit."
            )
        inputs = checked_inputs(dataset, [model], max_labels, out, force)
        settings = RunSettings(
            seed=int(seed),
            device=pick_device(device),
            log=log or silent,
            balance=balance,
            max_labels=max_labels,
        )
        splits = drop_unneeded_images(task.split(dataset), max_labels, settings.seed)
        backbone = open_backbone(model)
        spec = image_spec(dataset, splits.rows["train"], background)
        splits_to_make = () if "val" in splits.rows else ("test",)
        preprocessing = task.preprocessing(spec, options)
        data = load_training_data(splits, preprocessing, settings, splits_to_make)
        probed = try_views(data, backbone, usual_cut(backbone, max(preprocessing.size)))

        def result() -> ProbeResult:
            finished = finish(
                task, data, probed.trained, inputs=inputs, license=license, command=command
            )
            return _with_trials(finished, probed)

        return deliver(result, out, force)
