"""`probe`: the best linear classifier on a frozen backbone, for small grey images."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..data.dataset import require_memory
from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..data.splits import make_splits, sample
from ..hub.folder import write_json
from ..hub.layout import FOLDER
from ..hub.resolve import ModelLike, as_model, model_sources, require_weights
from ..inference.process import as_found
from ..inference.run import Device, pick_device
from ..inference.scores import score
from ..models.adapter import RAW_GREY_24
from ..output.files import check_output
from ..training.adapt import usual_cut
from ..training.assess import OutOfFold, Trained, assess, independent_units
from ..training.interrupts import finishing
from ..training.job import Job
from ..training.loop import Log
from ..training.outputs import Outputs
from ..training.result import TrainingResult, Writers
from ..training.search import (
    Search,
    Setting,
    Trial,
    adapter_for,
    cheapest_near_best,
    embed,
    fit_head,
    head_tensors,
    usual_recipe,
)
from ..training.settings import image_size, require_valid
from ..weights.filenames import PROBE_REPORT

# The search takes a sample, in which a rare class keeps at least FEWEST_SEARCHED of its images.
MOST_SEARCHED, FEWEST_SEARCHED = 3000, 10


@dataclass(kw_only=True, repr=False, eq=False)
class ProbeResult(TrainingResult):
    """The result of `probe`: a `TrainingResult`, and everything that was tried.

    Args:
        beats_pixels: Whether `chosen` is over a standard error better than `pixels`.
        chosen: The candidate that the model is.
        pixels: The same kind of head on raw pixels.
        usual_recipe: The backbone's last layer at 224 pixels, or at its own size if that is smaller.
        candidates: Every setting that was tried.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> probe(digits.images[:3] / 16, digits.target[:3], model="hybrid_vit_nano_24").chosen.size
        24
    """

    beats_pixels: bool
    chosen: Trial
    pixels: Trial
    usual_recipe: Trial
    candidates: list[Trial]

    def _extras(self) -> Writers:
        def row(trial: Trial) -> dict[str, object]:
            return {name: value for name, value in asdict(trial).items() if not name.startswith("_")}

        report = {field.name: getattr(self, field.name) for field in fields(self) if not field.name.startswith("_")}
        del report["model"], report["out"]
        report |= {name: row(report[name]) for name in ("chosen", "pixels", "usual_recipe")}
        report["candidates"] = [row(trial) for trial in self.candidates]
        report["scores"] = {name: asdict(own) for name, own in self.scores.items()}
        return super()._extras() | {PROBE_REPORT: partial(write_json, content=report)}


def _train(
    job: Job, search: Search, searched: np.ndarray, trials: list[Trial], chosen: Trial, pixels: Trial
) -> Trained:
    """The chosen adapter with a head on every training image. `searched` are the positions of the search's."""
    (images, targets), classes, setting = job.parts["train"], job.splits.classes, chosen.setting
    parent, adapter = (
        require_weights(search.backbone),
        adapter_for(search.backbone, setting, search.img_size, len(classes)),
    )
    require_memory(4 * len(images) * adapter.num_features, "The features")
    features = embed(adapter, images, job.device)
    adapter.head.load_state_dict(head_tensors(fit_head(features, targets, job.balanced)))
    note = (
        f"A linear head on frozen {parent.name}, fitted to {len(images)} images: size {setting.size}, depth "
        f"{setting.depth}, pool {setting.pool}{', inverted' if setting.invert else ''}."
    )
    if not search.held:
        return Trained(adapter, parent, note, frozen=True)
    note += (
        " The cross-validated score chose this setting, so it is a little optimistic; raw pixels scored "
        f"{pixels.cv_accuracy:.1%}."
    )
    outputs, folds = Outputs.join(search.cross_validate(features[searched])), np.full(len(images), -1)
    folds[searched] = search.folds
    floor, _ = score(outputs.targets, search.guesses_of_a_blind_choice(trials), classes).interval
    return Trained(adapter, parent, note, True, OutOfFold(folds, searched[np.concatenate(search.held)], outputs, floor))


def probe(
    images: Images,
    labels: Values | None = None,
    *,
    model: ModelLike,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    img_size: int | Sequence[int] = 24,
    background: str = "white",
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
    """Finds the size, depth, pooling and polarity at which a frozen backbone classifies these images best.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow images or paths.
        labels: Text or integers, one for each image, unless the data has its own.
        model: The backbone: a registry name, a folder, `hf-hub:REPO` or a timm model, which is left unchanged.
        groups: One for each image; the images of a group stay in one split and one fold.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        img_size: The side, or height and width, at which images are read, in grey.
        background: The colour behind transparent pixels.
        balance: Give uneven classes equal weight, and choose by balanced accuracy.
        max_labels: Learn from at most this many images.
        seed: For the splits and the folds.
        device: Where the backbone runs: "cpu" (the default), "cuda", "mps" or "auto".
        progress: Show a progress bar in a terminal or notebook.
        log: A function, such as `print`, that is told how the data was split.
        out: A folder to save the result to. It is checked before the work starts.
        force: Replace the model in an existing `out`.
        license: The licence of the weights; by default the backbone's.
        command: What the model card gives as the way to reproduce the model.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> list(probe(digits.images[:9] / 16, digits.target[:9], model="hybrid_vit_nano_24").scores)
        ['cross-validation', 'test']
    """
    require_valid(background=background, max_labels=max_labels, seed=seed)
    with as_found(progress):
        data = as_dataset(images, labels, groups=groups, group=group, label_column=label_column)
        inputs, log = (*data.sources, *model_sources(model)), log or (lambda line: None)
        if out is not None:
            check_output(Path(out), force, FOLDER, inputs=inputs)
        splits, backbone = make_splits(data, seed, max_labels, need_val=False), as_model(model)
        require_weights(backbone)
        log(splits.describe())
        # Cross-validation does the choosing, so a validation split is learnt from as well.
        rows = dict(splits.rows)
        rows["train"] = np.concatenate([rows["train"], rows.pop("val", np.empty(0, int))])
        known = replace(RAW_GREY_24.for_input(size=image_size(img_size)), background=background)
        job = Job.decode(replace(splits, rows=rows), known, balance, seed, pick_device(device), log)

        searched = np.flatnonzero(
            np.isin(rows["train"], sample(data, rows["train"], MOST_SEARCHED, seed, FEWEST_SEARCHED))
        )
        learnt, targets = (part[searched] for part in job.parts["train"])
        search = Search(
            backbone, learnt, targets, independent_units(job, "train")[searched], seed, job.balanced, job.device
        )
        pixels, (usual, _) = search.pixels(), search.one(usual_recipe(backbone))
        if search.held:
            trials = [*search.candidates(), usual]
            chosen = cheapest_near_best(trials, job.balanced)
        else:
            (size, _), depth = usual_cut(backbone, max(known.size))
            chosen, _ = search.one(Setting(size, depth, 3))
            trials = [chosen, usual]
        trained = _train(job, search, searched, trials, chosen, pixels)

        with finishing() as pressed:
            result = ProbeResult(
                **vars(assess(job, trained, inputs, license, command)),
                beats_pixels=chosen.merit(job.balanced) > pixels.merit(job.balanced) + (pixels.standard_error or 0),
                chosen=chosen,
                pixels=pixels,
                usual_recipe=usual,
                candidates=trials,
            )
            result.images_by_split = splits.sizes()
            if out is not None:
                result.save(out, force=force)
        if pressed.is_set():
            result.interrupted = True
            warnings.warn("Interrupted after the search, so the model was finished.", stacklevel=2)
    return result
