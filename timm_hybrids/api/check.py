"""Whether images suit a model, as a batch and one by one."""

import os
from pathlib import Path

import numpy as np
from torch import Tensor

from ..data.dataset import select_rows
from ..data.memory import Images, Values, to_array
from ..data.reader import as_dataset
from ..errors import HybridsError
from ..hub.resolve import ModelLike, as_model
from ..inference.feed import batches
from ..inference.process import torch_defaults
from ..inference.run import Device, on_device
from ..inference.shift.batch import ShiftReport, judge, require_rate, tested_rows
from ..inference.shift.watch import Watch
from ..models.guard import range_problem
from ..output.files import check_file, staged_file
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
    false_alarm_rate: float = 0.01,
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
        images: Whatever DATA may be, an array or tensor, a Pillow image, or a list of images or paths.
        false_alarm_rate: The chance that a batch like the training data is called shifted, and that one such image is
            called unfamiliar.
        groups: One for each image. Images of one group, such as frames of one scene, count as one in the test.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels, where the table cannot be read without it.
        split: Only this split of the data.
        background: The colour behind transparency; by default the model's.
        plot: A PNG file to write, with the images' statistics beside the reference's, and the oddest images.
        force: Replace an existing `plot`.
        device: Such as "cuda", "mps" or "auto". By default a live model's own, and otherwise the CPU.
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
        if (
            origin_of(net).contract.preprocessing.levels is None
            and (floats := _floats(images)) is not None
        ):
            if problem := range_problem(float(floats.min()), float(floats.max())):
                return ShiftReport(True, (problem,), "range", len(floats), causes=("range",))
            images = floats.clip(0, 1)
        data = as_dataset(images, groups=groups, group=group, label_column=label_column)
        rows, origin = select_rows(data, split), origin_of(net)
        if plot is not None:
            check_file(Path(plot), force, inputs=inputs_of(model, data))
        net, preprocessing = on_device(net, device), with_background(origin.contract, background)
        watch = Watch(net, preprocessing, origin.reference)
        if watch.threshold:
            watch.model = fast_for(net, len(rows))
        else:  # No image can be named, so the sample will do.
            rows = tested_rows(data, rows)
        if watch.reference:
            with batches("checking", data, rows, preprocessing) as decoded:
                for batch in decoded:
                    watch(batch)
        report = judge(
            net, origin.contract, data, rows, watch, false_alarm_rate, batch_rate=false_alarm_rate
        )
        if plot is not None:
            from ..inference.shift.plot import shift_plot
            from ..output import plots

            with staged_file(Path(plot), force, inputs=inputs_of(model, data)) as draft:
                plots.write(shift_plot(data, rows, watch, false_alarm_rate), draft)
        return report
