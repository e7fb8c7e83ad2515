"""`export`: a model as a verified file for another runtime."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..contracts import Contract
from ..data.memory import Images, Values
from ..data.reader import as_dataset
from ..deploy.export import compares_on_data, write_verified
from ..deploy.options import ExportOptions, has_random_outputs
from ..deploy.result import ExportResult, Precision, warn_of_costs
from ..deploy.served import BuiltIn
from ..deploy.verify import Flagging, has_accuracy
from ..errors import HybridsError, option
from ..hub.resolve import ModelLike, as_model, model_sources, open_model
from ..inference.predictor import USUAL_RATE
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..inference.shift.batch import require_rate
from ..models.folding import is_fused
from ..output.files import check_file, staged_file
from ..tasks.registry import task_named
from ..weights.provenance import origin_of
from .keywords import require_valid


def _built_in(normalize: bool, preprocess: bool) -> BuiltIn:
    if preprocess:
        return "everything"
    return "normalization" if normalize else "nothing"


def _flagging(false_alarm_rate: float | None, threshold: float | None) -> Flagging:
    if false_alarm_rate is not None and threshold is not None:
        raise HybridsError(f"Give {option('false_alarm_rate')} or {option('threshold')}, not both.")
    require_valid(threshold=threshold)
    rate = USUAL_RATE if false_alarm_rate is None else false_alarm_rate
    require_rate(rate)
    return Flagging(false_alarm_rate=rate, threshold=threshold)


def _require_no_need_of_data(precision: Precision, has_labels: bool, device: Device) -> None:
    fix = f"give {option('data')}"
    if precision == "int8":
        raise HybridsError(f"int8 is calibrated on images like those that it will see; {fix}.")
    if has_labels:
        raise HybridsError(f"Labels need their images; {fix}.")
    if device is not None:
        raise HybridsError(f"{option('device')} is where PyTorch runs over your images; {fix}.")


def _open(model: ModelLike, untrained: bool) -> nn.Module:
    live: nn.Module
    if untrained and not isinstance(model, nn.Module):
        live = open_model(model, pretrained=False)
    else:
        live = as_model(model)
    contract = origin_of(live).contract
    if has_random_outputs(contract) and not untrained:
        part = "untrained weights" if contract.status == "untrained" else "an untrained head"
        raise HybridsError(
            f"{contract.name} has {part}, so its outputs are random; fit it first, "
            f"or export it for timing with {option('untrained', True)}."
        )
    if is_fused(live) and next(live.parameters()).dtype == torch.bfloat16:
        raise HybridsError(
            "This copy was rounded to bfloat16; export the model that it was made from."
        )
    return live


def _require_used(
    contract: Contract, options: ExportOptions, has_rate: bool, has_labels: bool, device: Device
) -> None:
    options.require_suited(contract)
    if has_rate and options.flagging is None:
        raise HybridsError(
            f"{option('false_alarm_rate')} sets the flag for unfamiliar images, which this file "
            f"would lack; add {option('novelty', True)}, or leave it out."
        )
    if has_labels and not has_accuracy(contract):
        raise HybridsError(
            f"`export` measures accuracy only for classes; leave out {option('labels')}."
        )
    if device is not None and not compares_on_data(contract, options):
        raise HybridsError(
            f"An embedding is compared on a few images, on the CPU; leave out {option('device')}."
        )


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
    false_alarm_rate: float | None = None,
    threshold: float | None = None,
    max_disagreement: float | None = None,
    untrained: bool = False,
    device: Device = None,
    force: bool = False,
    progress: bool = True,
) -> ExportResult:
    """Write a model as a file for another runtime, and keep it only if it gives PyTorch's answers.

    The file holds the labels and the preprocessing. A model without a classifier gives what `embed`
    gives. An option that would have no effect is refused.

    Args:
        model: A registry name, a folder, `hf-hub:REPO` or a live model, which is left as it is.
        out: The file: .onnx, .tflite for LiteRT, .h for a microcontroller, or .pte for ExecuTorch.
        precision: "fp32", or "int8", which needs `data`.
        data: Images like those that the model will see, in any form. Some calibrate int8; others
            measure agreement.
        labels: One for each image, to measure a classifier's accuracy too.
        label_column: The column of a table that holds the labels.
        normalize: Build normalisation in, so that the file takes 0..1.
        preprocess: Build resizing in as well, so that the file takes N×H×W×C bytes of any size.
            ONNX only.
        novelty: Add the outputs `novelty` and `unfamiliar`. A detector's file always has them, and
            `map`.
        false_alarm_rate: The share of images like the training data that the file may call
            unfamiliar; 0.01 by default. Only for a file with the flag.
        threshold: The novelty above which an image is unfamiliar, in place of that rate. It adds
            the flag.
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
    options = ExportOptions(
        out=Path(out),
        precision=precision,
        built_in=_built_in(normalize, preprocess),
        max_disagreement=max_disagreement,
    )
    options.require_possible()
    flagging = _flagging(false_alarm_rate, threshold)
    if data is None:
        _require_no_need_of_data(precision, labels is not None or label_column is not None, device)
    with torch_defaults(progress):
        pick_device(device)
        inputs = model_sources(model)
        check_file(options.out, force, inputs=inputs)
        live = _open(model, untrained)
        contract = origin_of(live).contract
        task = task_named(contract.task)
        if novelty or threshold is not None or task.answers_by_flag:
            options = replace(options, flagging=flagging)
        _require_used(
            contract,
            options,
            has_rate=false_alarm_rate is not None,
            has_labels=labels is not None,
            device=device,
        )
        images = None
        if data is not None:
            images = as_dataset(data, labels, label_column=label_column, task=task.reads_labels_as)
            inputs = (*inputs, *images.sources)
        with staged_file(options.out, force, inputs=inputs) as draft:
            result = write_verified(live, options, images, draft, device)
    warn_of_costs(result)
    return result
