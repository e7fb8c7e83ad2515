"""`check`: whether images suit a model, as a batch and one by one."""

import os
from pathlib import Path

import numpy as np
from torch import Tensor

from ..data.dataset import select_rows
from ..data.memory import Images, Values, to_array
from ..data.reader import as_dataset
from ..errors import HybridsError
from ..hub.resolve import ModelLike, as_model
from ..inference.model_run import ModelRun, run_model
from ..inference.predictor import USUAL_RATE, Predictor
from ..inference.process import torch_defaults
from ..inference.run import Device, on_device
from ..inference.shift.batch import ShiftReport, require_rate, shift_report, tested_rows
from ..inference.shift.threshold import Calibration
from ..models.guard import range_problem
from ..output.files import check_file, staged_file
from ..output.marks import write_picture
from ..tasks.registry import task_named
from ..weights.provenance import origin_of
from .running import fast_for, inputs_of, with_background


def _floats(images: Images) -> np.ndarray | None:
    """A batch of floats, whose range is a finding here and an error elsewhere."""
    if not isinstance(images, Tensor | np.ndarray):
        return None
    array = to_array(images)
    if array.dtype.kind != "f" or array.ndim not in (3, 4) or not array.size:
        return None
    if not np.isfinite(array).all():
        raise HybridsError("The images hold NaN or infinite values.")
    return array


def check(
    model: ModelLike,
    images: Images,
    *,
    false_alarm_rate: float = USUAL_RATE,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    background: str | None = None,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
    device: Device = None,
    progress: bool = True,
) -> ShiftReport:
    """Compare images with the model's contract and with the images that it learnt from.

    Args:
        model: A registry name, a Hub folder, `hf-hub:REPO` or a live model, which is left as it is.
        images: Whatever DATA may be, an array or tensor, a Pillow image, or a list of images or
            paths.
        false_alarm_rate: The chance that a batch like the training data is called shifted, and that
            one such image is called unfamiliar.
        groups: One for each image. Images of one group, such as frames of one scene, count as one
            in the test.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels, where the table cannot be read
            without it.
        split: Only this split of the data.
        background: The colour behind transparency; by default the model's.
        plot: A PNG file to write, with the images' statistics beside the reference's, and the
            oddest images.
        force: Replace an existing `plot`.
        device: Such as "cuda", "mps" or "auto". By default a live model's own, and otherwise the
            CPU.
        progress: False hides the progress bar.

    Example:
        >>> import torch
        >>> report = check("ceit_nano_24", torch.rand(32, 24, 24))
        >>> report.shifted, len(report.unfamiliar)
        (True, 32)
    """
    require_rate(false_alarm_rate)
    with torch_defaults(progress):
        net = as_model(model)
        origin = origin_of(net)
        floats = None if origin.contract.preprocessing.levels else _floats(images)
        if floats is not None:
            problem = range_problem(float(floats.min()), float(floats.max()))
            if problem:
                return ShiftReport(
                    shifted=True,
                    findings=(problem,),
                    method="range",
                    images=len(floats),
                    causes=("range",),
                )
            images = floats.clip(0, 1)
        reads_as = task_named(origin.contract.task).reads_labels_as
        data = as_dataset(
            images, groups=groups, group=group, label_column=label_column, task=reads_as
        )
        rows = select_rows(data, split)
        inputs = inputs_of(model, data)
        if plot is not None:
            check_file(Path(plot), force, inputs=inputs)
        if Calibration.stored_in(origin.reference or {}) is None:
            rows = tested_rows(data, rows)  # No image can be named, so the sample will do.

        net = on_device(net, device)
        preprocessing = with_background(origin.contract, background)
        if origin.reference:
            fast = fast_for(net, len(rows))
            predictor = Predictor(fast, preprocessing, origin.reference, false_alarm_rate)
            run = run_model(predictor, data, rows, title="checking")
        else:
            run = ModelRun(data=data, rows=rows, predictor=Predictor(net, preprocessing, None))
        report = shift_report(net, origin.contract, run, false_alarm_rate)
        if plot is not None:
            from ..inference.shift.plot import shift_plot

            with staged_file(Path(plot), force, inputs=inputs) as draft:
                write_picture(shift_plot(run), draft)
        return report
