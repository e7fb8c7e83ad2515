"""`export`: a model as a verified file for another runtime."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..deploy.export import ExportResult, Plan, Precision, warn_of_costs, write_verified
from ..deploy.served import BuiltIn
from ..errors import HybridsError, option
from ..hub.resolve import ModelLike, as_model, model_sources, open_model
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..inference.shift.batch import require_rate
from ..models.folding import is_fused
from ..output.files import check_file, staged_file
from ..tasks.registry import task_named
from ..weights.provenance import origin_of


def export(
    model: ModelLike,
    out: str | os.PathLike[str],
    *,
    precision: Precision = "fp32",
    data: Images | None = None,
    labels: Values | None = None,
    label_column: str | None = None,
    normalize: bool = False,
    preprocess: bool = False,
    novelty: bool = False,
    false_alarm_rate: float = 0.01,
    max_disagreement: float | None = None,
    untrained: bool = False,
    device: Device = None,
    force: bool = False,
    progress: bool = True,
) -> ExportResult:
    """Write a model as a file for another runtime, which runs it against PyTorch before it is moved into place.

    The file holds the labels and the preprocessing. A model without a classifier gives what `embed` gives.

    Args:
        model: A registry name, a folder, `hf-hub:REPO` or a live model, which is left as it is.
        out: The file: .onnx, .tflite for LiteRT, .h for a microcontroller, or .pte for ExecuTorch.
        precision: "fp32", or "int8", which needs `data`.
        data: Images like those that the model will see, in any form. Some calibrate int8; others
            measure agreement.
        labels: One for each image, to measure accuracy too.
        label_column: The column of a table that holds the labels.
        normalize: Build normalisation in, so that the file takes 0..1.
        preprocess: Build resizing in as well, so that the file takes N×H×W×C bytes of any size.
            ONNX only.
        novelty: Add the outputs `novelty` and `unfamiliar`. A detector's file always has them, and
            `map`.
        false_alarm_rate: The share of images like the training data that the file may call
            unfamiliar.
        max_disagreement: The share of predictions that int8 may be expected to change; layers stay
            in float to meet it. By default 0.015, or 0.025 for a model with over 100 classes. Not
            for LiteRT, where every layer is int8.
        untrained: Export random weights or a random head, for timing.
        device: Where PyTorch runs over `data` for the comparison. The file is always made and run
            on the CPU.
        force: Replace an existing file.
        progress: Show a bar in a terminal or notebook.

    Example:
        >>> export("hybrid_vit_nano_24", "fashion.onnx", normalize=True).runtime
        'ONNX Runtime'
    """
    built_in: BuiltIn = "everything" if preprocess else "normalization" if normalize else "nothing"
    plan = Plan(Path(out), precision, built_in, max_disagreement)
    plan.require_possible()
    require_rate(false_alarm_rate)
    if data is None and precision == "int8":
        raise HybridsError(
            f"int8 is calibrated on images like those that the model will see; give {option('data')}."
        )
    if data is None and (labels is not None or label_column is not None):
        raise HybridsError(f"Labels need their images; give {option('data')}.")
    with torch_defaults(progress):
        pick_device(device)
        images = None if data is None else as_dataset(data, labels, label_column=label_column)
        inputs = (*model_sources(model), *(images.sources if images else ()))
        check_file(plan.out, force, inputs=inputs)
        random = untrained and not isinstance(model, nn.Module)
        live = open_model(model, pretrained=False) if random else as_model(model)  # type: ignore[arg-type]
        contract = origin_of(live).contract
        if contract.status in ("untrained", "new-head") and not untrained:
            part = "untrained weights" if contract.status == "untrained" else "an untrained head"
            raise HybridsError(
                f"{contract.name} has {part}, so its outputs are random; fit it first, "
                f"or export it for timing with {option('untrained', True)}."
            )
        if is_fused(live) and next(live.parameters()).dtype == torch.bfloat16:
            raise HybridsError(
                "This copy was rounded to bfloat16; export the model that it was made from."
            )
        if novelty or task_named(contract.task).answers_by_flag:
            plan = replace(plan, false_alarm_rate=false_alarm_rate)
        with staged_file(plan.out, force, inputs=inputs) as draft:
            result = write_verified(live, plan, images, draft, device)
    warn_of_costs(result)
    return result
