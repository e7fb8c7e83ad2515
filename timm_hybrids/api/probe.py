"""`probe`: the best linear classifier on one level of a frozen backbone."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..data.spec import measure_spec
from ..data.splits import drop_unneeded_images, given_splits
from ..features.candidates import input_size
from ..features.views import raw_input
from ..hub.backbones import open_backbone
from ..hub.folder import write_json
from ..hub.resolve import ModelLike
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..training.assess import assess
from ..training.job import Conditions, make_job, silent
from ..training.loop import Log
from ..training.settings import image_size, require_valid
from ..training.trials import Trial, search
from ..weights.filenames import PROBE_REPORT
from .adapt import usual_cut
from .learning import checked_inputs, deliver, result_fields
from .results import TrainingResult, Writers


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
        fields = asdict(replace(self, model=None))  # type: ignore[arg-type]
        report = {
            name: own
            for name, own in fields.items()
            if name not in ("model", "out") and name[0] != "_"
        }
        return super()._extras() | {PROBE_REPORT: partial(write_json, content=report)}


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
    """Finds the size, depth, pooling and polarity at which a frozen backbone classifies these images best.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow images or paths.
        labels: Text or integers, one for each image, unless the data has its own.
        model: The backbone: a registry name, a folder, `hf-hub:REPO` or a timm model, which is left unchanged.
        groups: One for each image; the images of a group stay in one split and one fold.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        img_size: The side, or height and width, at which images are read; by default their own.
        background: The colour behind transparent pixels; by default white, unless that would erase the images.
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
        >>> list(probe(digits.images[:9] / 16, digits.target[:9], model="hybrid_vit_nano_24").scores)
        ['cross-validation', 'test']
    """
    require_valid(background=background, max_labels=max_labels, seed=seed)
    with torch_defaults(progress):
        data = as_dataset(images, labels, groups=groups, group=group, label_column=label_column)
        inputs, seed = checked_inputs(data, [model], max_labels, out, force), int(seed)
        splits, backbone = (
            drop_unneeded_images(given_splits(data), max_labels, seed),
            open_backbone(model),
        )
        spec = measure_spec(data, splits.rows["train"], background)
        known = spec.onto(raw_input(spec.channels, image_size(img_size) or input_size(spec.size)))
        conditions = Conditions(seed, pick_device(device), log or silent, balance, max_labels)
        job = make_job(splits, known, conditions, () if "val" in splits.rows else ("test",))
        (size, _), depth = usual_cut(backbone.model, max(known.size))
        found = search(job, backbone, (size, depth))
        margin = found.chosen.merit(job.balanced) - found.pixels.merit(job.balanced)

        def result() -> ProbeResult:
            return ProbeResult(
                **result_fields(
                    job, found.trained, assess(job, found.trained, license, command), inputs
                ),
                beats_pixels=margin > (found.pixels.standard_error or 0),
                chosen=found.chosen,
                pixels=found.pixels,
                usual_recipe=found.usual_recipe,
                candidates=found.candidates,
            )

        return deliver(result, out, force)
