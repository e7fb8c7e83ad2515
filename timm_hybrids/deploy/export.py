"""From a model to a file that has been run against it: the steps that all back ends share."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.preprocess import decode, normalize
from ..errors import HybridsError, first_line
from ..hub.paths import without_paths
from ..inference.run import Device, on_device, sample_images
from ..output.progress import progress
from ..weights.provenance import Origin, origin_of
from ..weights.state_dicts import require_finite
from . import tflite_file
from .backend import Conversion
from .fuse import frozen_copy, fused_copy
from .header import Header, prefix_for, tag_cutoffs
from .options import ExportOptions
from .resize import Resize
from .result import ExportResult
from .served import Served, input_of, input_scaling, left_to_the_caller
from .verify import Verifier, decides

MOST_COMPARED = 10_000
_FEWEST_CALIBRATING = 8
_MOST_PIXELS_AT_ONCE = 2**25


@dataclass(frozen=True)
class _Rows:
    """The images that calibrate int8, and the others on which the file is measured."""

    calibration: np.ndarray
    measured: np.ndarray


def _at_most(count: int, how: Preprocessing) -> int:
    """So many images, or fewer if they are too large to hold at once."""
    return min(count, max(_FEWEST_CALIBRATING, _MOST_PIXELS_AT_ONCE // math.prod(how.size)))


def _choose_rows(data: Dataset | None, how: Preprocessing, int8: bool) -> _Rows:
    """From train and from test, where the data has those."""
    if data is None:
        return _Rows(calibration=np.arange(0), measured=np.arange(0))
    rows = np.random.RandomState(0).permutation(len(data))
    splits = np.array([split or "" for split in data.splits])[rows]
    spare = rows[splits == "train"] if "train" in splits else rows[splits != "test"]
    if len(spare) in (0, len(rows)):  # No split sets images aside, so half are.
        spare = rows[: len(rows) // 2]
    wanted = _at_most(1024 if max(how.size) <= 64 else 128, how) if int8 else 0
    calibration = spare[:wanted]
    candidates = rows[splits == "test"] if "test" in splits else rows
    measured = np.setdiff1d(candidates, calibration, assume_unique=True)
    if int8 and (len(calibration) < _FEWEST_CALIBRATING or not len(measured)):
        raise HybridsError(
            f"int8 needs at least 16 images, half to calibrate and half to check; got {len(data)}."
        )
    return _Rows(calibration=calibration, measured=measured[:MOST_COMPARED])


@contextmanager
def _naming_failures(runtime_name: str) -> Iterator[None]:
    """Exporters raise whatever their passes do, with the cause at the end of a chain."""
    try:
        yield
    except (HybridsError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise HybridsError(
            f"This model cannot be exported for {runtime_name}: {first_line(cause)}"
        ) from error


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except HybridsError as error:
        raise HybridsError(f"Nothing was written. {error}") from error


def _conversion(
    exact: nn.Module, origin: Origin, options: ExportOptions, calibration: Tensor | None
) -> Conversion:
    contract = origin.contract
    how = contract.preprocessing
    model = fused_copy(exact)
    metadata = {
        "contract": json.dumps(without_paths(contract).to_dict()),
        "labels": json.dumps(contract.labels),
        "input": json.dumps(left_to_the_caller(how, options.built_in)),
        "precision": options.precision,
    }
    if options.flagging is not None:
        model = options.flagging.predictor(model, how, origin.reference)
        flag = {"threshold": model.threshold, "false_alarm_rate": model.false_alarm_rate}
        metadata["novelty"] = json.dumps(flag)
    served = Served(model, contract, options.built_in)
    file_input = input_of(how, options.built_in)
    example = sample_images(how)
    example[0, :, 0, 0] = 0
    example[1, :, 0, 0] = 1
    labels = contract.labels or ()
    return Conversion(
        model=served,
        example=normalize(example, file_input),
        output_names=served.output_names,
        metadata=metadata,
        calibration=None if calibration is None else normalize(calibration, file_input),
        budget=options.budget(contract),
        cutoffs=tag_cutoffs(contract),
        # A novelty score is a small difference of large numbers, and a reading can be one too.
        float_head=options.flagging is not None or contract.error_bound is not None,
        scaling=None if options.as_header else input_scaling(how, options.built_in),
        labels=labels if len(labels) == contract.num_classes else (),
        resize=Resize(how) if options.built_in == "everything" else None,
        for_micro=options.for_micro(contract),
    )


def compares_on_data(contract: Contract, options: ExportOptions) -> bool:
    """Whether the file gives any answer that is compared on all the images."""
    return decides(contract) or bool(contract.error_bound) or options.flagging is not None


def _with_comparison(
    result: ExportResult, verifier: Verifier, data: Dataset, rows: np.ndarray
) -> ExportResult:
    agreement, accuracy = verifier.compare(data, rows)
    with _as_refusal():
        verifier.require_agreeing(agreement, result.runtime)
    result = replace(
        result,
        images=agreement.images,
        agreement=agreement.decisions,
        number_error=agreement.number_error,
    )
    if agreement.flags is not None and result.flag_agreement is not None:
        result = replace(result, flag_agreement=min(agreement.flags, result.flag_agreement))
    if accuracy is None:
        return result
    return replace(
        result,
        accuracy=accuracy.value,
        accuracy_change=accuracy.change,
        accuracy_images=accuracy.images or None,
    )


def _for_boards(
    result: ExportResult, options: ExportOptions, verifier: Verifier, pixels: Tensor, draft: Path
) -> ExportResult:
    """With what a microcontroller needs. The draft becomes a header if one is asked for."""
    from . import boards

    result = boards.with_operators(result, draft)
    try:
        report = boards.check(result, verifier, pixels, draft)
    except HybridsError as error:
        if options.as_header:
            raise HybridsError(f"Nothing was written. {error}") from error
        warnings.warn(f"{options.out.name} is for LiteRT alone. {error}", stacklevel=4)
        return result
    if options.as_header:
        contract = verifier.contract
        assert isinstance(verifier.runtime, tflite_file.Runtime)
        header = Header(
            prefix=prefix_for(options.out),
            content=draft.read_bytes(),
            operators=result.operators,
            input=verifier.runtime.input,
            outputs=verifier.runtime.outputs,
            scaling=input_scaling(contract.preprocessing, options.built_in),
            contract=contract,
            picks_a_class=decides(contract) and not contract.tag_thresholds,
            arenas=report.arenas,
            known_answer=report.known_answer,
        )
        draft.write_text(header.text(), encoding="ascii")
    return report.result


def write_verified(
    model: nn.Module, options: ExportOptions, data: Dataset | None, draft: Path, device: Device
) -> ExportResult:
    """Write `draft`, which is to become `options.out`. Raises unless it agrees with the model."""
    origin = origin_of(model)
    contract = origin.contract
    how = contract.preprocessing
    backend = options.backend
    require_finite(model.state_dict())
    rows = _choose_rows(data, how, int8=options.precision == "int8")
    calibration = None
    if data is not None:
        # So that data that is no image at all is refused before the slow part.
        decode(data, rows.measured[:1], how, warn=False)
        if len(rows.calibration):
            calibration = decode(data, rows.calibration, how)
    exact = frozen_copy(model).cpu().float()
    conversion = _conversion(exact, origin, options, calibration)

    with progress("Exporting", 2) as advance, _naming_failures(backend.NAME):
        written = backend.write(conversion, draft)
        advance(1)
        verifier = Verifier(
            model=exact,
            contract=contract,
            reference=origin.reference or {},
            runtime=backend.Runtime(draft),
            precision=options.precision,
            file_input=None if conversion.resize else input_of(how, options.built_in),
            flagging=options.flagging,
            most_changed=options.most_changed(contract),
        )
        error = verifier.max_error(data, rows.measured)
    with _as_refusal():
        verifier.require_small(error, backend.NAME)

    verifier = replace(verifier, model=on_device(exact, device))
    flag = json.loads(conversion.metadata.get("novelty", "{}"))
    result = ExportResult(
        out=options.out,
        runtime=backend.NAME,
        precision=options.precision,
        max_error=error,
        int8_layers=written.int8_layers,
        layers=written.layers,
        undelegated=written.undelegated,
        flag_agreement=verifier.flags_on_odd_images(),
        outputs=conversion.output_names,
        bytes=draft.stat().st_size,
        threshold=flag.get("threshold"),
    )
    if data is None:
        return result
    if compares_on_data(contract, options):
        result = _with_comparison(result, verifier, data, rows.measured)
    if conversion.for_micro:
        count = _at_most(500 if result.bytes < 1e6 else 50, how)  # Micro is slow on a PC.
        pixels = decode(data, rows.measured[:count], how, warn=False)
        result = _for_boards(result, options, verifier, pixels, draft)
    return result
