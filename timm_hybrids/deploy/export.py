"""From a model to a file that has been run against it: the steps that all back ends share."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
from torch import Tensor, nn

from ..contracts import Contract
from ..data.dataset import Dataset
from ..data.preprocess import decode, normalize
from ..errors import HybridsError, first_line, option, some
from ..hub.paths import without_paths
from ..inference.predictor import Predictor
from ..inference.run import Device, on_device, sample_images
from ..output.progress import progress
from ..weights.provenance import Origin, origin_of
from ..weights.state_dicts import require_finite
from . import header, micro, onnx_file, pte_file, tflite_file
from .backend import Job
from .fuse import frozen_copy, fused_copy
from .resize import Resize, pixel_dtype
from .served import BuiltIn, Served, input_of, left_to_the_caller
from .verify import ExportResult, Precision, Verifier, largest_error, share_equal

BACKENDS = {".onnx": onnx_file, ".pte": pte_file, ".tflite": tflite_file, ".h": tflite_file}
MOST_COMPARED = 10_000
TOLERANCE = {"fp32": 1e-3, "int8": 0.5}


@dataclass(frozen=True)
class Plan:
    """What is asked for. `built_in` is how much of the preprocessing goes into the file."""

    out: Path
    precision: Precision = "fp32"
    built_in: BuiltIn = "nothing"
    max_disagreement: float | None = None
    false_alarm_rate: float | None = None  # With one, the file has flags.

    @property
    def backend(self) -> ModuleType:
        return BACKENDS[self.out.suffix.lower()]

    @property
    def as_header(self) -> bool:
        return self.out.suffix.lower() == ".h"

    def for_micro(self, contract: Contract) -> bool:
        small = max(contract.preprocessing.size) <= micro.LARGEST_SIDE
        return (
            self.backend is tflite_file and self.precision == "int8" and (small or self.as_header)
        )

    def budget(self, contract: Contract) -> float | None:
        """The share of predictions that int8 may change. None for an output that names no class."""
        if contract.num_classes < 2:
            return None
        if contract.status in ("untrained", "new-head"):
            return 1
        if self.max_disagreement is not None:
            return self.max_disagreement
        # Among many classes the best two are often nearly tied, and swapping those costs little accuracy.
        return 0.015 if contract.num_classes <= 100 else 0.025

    def require_possible(self) -> None:
        if self.out.suffix.lower() not in BACKENDS:
            raise HybridsError(
                f"The suffix of {self.out.name} names no runtime; end it in .onnx, .tflite (LiteRT), "
                ".h (a microcontroller) or .pte (ExecuTorch)."
            )
        if self.precision not in TOLERANCE:
            raise HybridsError(
                f"{option('precision', self.precision)} is unknown; choose fp32 or int8."
            )
        if self.as_header and self.precision != "int8":
            raise HybridsError(
                f"A .h file is for a microcontroller; give {option('precision', 'int8')}."
            )
        if self.max_disagreement is not None and not self.max_disagreement >= 0:
            raise HybridsError(
                f"{option('max_disagreement', self.max_disagreement)} must be at least 0."
            )
        if self.max_disagreement is not None and self.backend is tflite_file:
            raise HybridsError(
                f"In LiteRT every layer is int8, so leave out {option('max_disagreement')}."
            )
        if self.built_in == "everything" and self.backend is not onnx_file:
            raise HybridsError(
                f"A {self.out.suffix} file takes images of one size, so {option('preprocess', True)} is for ONNX; "
                f"use {option('normalize', True)}."
            )
        if not all(map(find_spec, self.backend.PACKAGES)):
            raise HybridsError(
                f'export needs more packages; run `pip install "timm-hybrids[{self.backend.EXTRA}]"`.'
            )


def _choose_rows(data: Dataset, calibrating: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to calibrate on and other rows to measure on: from train and from test, where the data has those."""
    rows = np.random.RandomState(0).permutation(len(data))
    splits = np.array([split or "" for split in data.splits])[rows]
    others = rows[splits == "train"] if "train" in splits else rows[splits != "test"]
    if len(others) in (0, len(rows)):  # No split sets images aside, so half are.
        others = rows[: len(rows) // 2]
    calibration = others[:calibrating]
    measured = np.setdiff1d(
        rows[splits == "test"] if "test" in splits else rows, calibration, assume_unique=True
    )
    if calibrating and (len(calibration) < 8 or not len(measured)):
        raise HybridsError(
            f"int8 needs at least 16 images, half to calibrate and half to check; got {len(data)}."
        )
    return calibration, measured[:MOST_COMPARED]


@contextmanager
def _naming_failures(backend: ModuleType) -> Iterator[None]:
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
            f"This model cannot be exported for {backend.NAME}: {first_line(cause)}"
        ) from error


def _job(exact: nn.Module, origin: Origin, plan: Plan, calibration: Tensor | None) -> Job:
    contract, how, model = origin.contract, origin.contract.preprocessing, fused_copy(exact)
    takes, example = input_of(how, plan.built_in), sample_images(how)
    example[0, :, 0, 0], example[1, :, 0, 0] = 0, 1
    described: dict[str, object] = {
        "contract": without_paths(contract).to_dict(),
        "labels": contract.labels,
        "input": left_to_the_caller(how, plan.built_in),
    }
    if plan.false_alarm_rate is not None:
        model = Predictor(model, how, origin.reference, plan.false_alarm_rate)
        model.require_flags()
        described["novelty"] = {
            "threshold": model.threshold,
            "false_alarm_rate": model.false_alarm_rate,
        }
    return Job(
        served := Served(model, contract, plan.built_in),
        normalize(example, takes),
        served.outputs,
        metadata={key: json.dumps(value) for key, value in described.items()}
        | {"precision": plan.precision},
        calibration=None if calibration is None else normalize(calibration, takes),
        budget=plan.budget(contract),
        resize=Resize(how) if plan.built_in == "everything" else None,
        for_micro=plan.for_micro(contract),
    )


def _run_in_micro(
    result: ExportResult, verifier: Verifier, pixels: Tensor, draft: Path
) -> ExportResult:
    """Raises unless Micro gives what PyTorch gives."""
    assert verifier.takes is not None
    if result.missing_operators:
        raise HybridsError(f"{micro.NAME} lacks the operators {some(result.missing_operators)}.")
    if not micro.installed():
        return result
    (actual, arena), expected = (
        micro.run(draft, normalize(pixels, verifier.takes)),
        verifier.expected(pixels),
    )
    error = largest_error(
        tuple(one[:4] for one in actual), tuple(one[:4] for one in expected), int8=True
    )
    if error > TOLERANCE["int8"]:
        raise HybridsError(f"The outputs of {micro.NAME} are off by {error:.2g}.")
    if result.flag_agreement is not None:
        result = replace(
            result, flag_agreement=min(result.flag_agreement, share_equal(actual[2], expected[2]))
        )
    agreement = (
        share_equal(actual[0].argmax(1), expected[0].argmax(1))
        if verifier.contract.num_classes > 1
        else None
    )
    return replace(result, arena_bytes=arena, micro_agreement=agreement)


def _for_micro(
    result: ExportResult, plan: Plan, verifier: Verifier, pixels: Tensor, draft: Path
) -> ExportResult:
    """With what Micro needs. The draft becomes a header if one is asked for."""
    operators, contract = micro.operators_in(draft), verifier.contract
    missing = tuple(operator for operator in operators if not micro.method_for(operator))
    result = replace(result, operators=operators, missing_operators=missing)
    try:
        result = _run_in_micro(result, verifier, pixels, draft)
    except HybridsError as error:
        if plan.as_header:
            raise HybridsError(f"Nothing was written. {error}") from error
        warnings.warn(f"{plan.out.name} is for LiteRT alone. {error}", stacklevel=4)
    if plan.as_header:
        given = left_to_the_caller(contract.preprocessing, plan.built_in) or {}
        text = header.header_text(
            draft, header.prefix_for(plan.out), contract.labels or (), given, result.arena_bytes
        )
        draft.write_text(text, encoding="ascii")
    return result


def write_verified(
    model: nn.Module, plan: Plan, data: Dataset | None, draft: Path, device: Device = None
) -> ExportResult:
    """Write `draft`, which is to become `plan.out`, and raise unless it agrees with the model."""
    origin, backend, int8 = origin_of(model), plan.backend, plan.precision == "int8"
    contract, how = origin.contract, origin.contract.preprocessing
    require_finite(model.state_dict())
    if (
        int8
        and backend is tflite_file
        and plan.built_in != "nothing"
        and pixel_dtype(how).is_floating_point
    ):
        raise HybridsError(
            f"An int8 input cannot hold raw {how.pixel_type} pixels; leave out {option('normalize', True)}."
        )
    calibrating = (1024 if max(how.size) <= 64 else 128) if int8 else 0
    calibration, measured = _choose_rows(data, calibrating) if data else (np.arange(0),) * 2
    if data:  # So that data that is no image at all is refused before the slow part.
        decode(data, measured[:1], how, warn=False)
    exact = frozen_copy(model).cpu().float()
    job = _job(exact, origin, plan, decode(data, calibration, how) if data and int8 else None)
    with progress("Exporting", 2) as advance, _naming_failures(backend):
        written = backend.write(job, draft)
        advance(1)
        takes = None if job.resize else input_of(how, plan.built_in)
        verifier = Verifier(
            exact,
            backend.Runtime(draft),
            contract,
            takes,
            origin.reference or {},
            plan.false_alarm_rate,
        )
        error = verifier.max_error(data, measured, int8)
    if error > TOLERANCE[plan.precision]:
        raise HybridsError(
            f"Nothing was written: in {plan.precision}, {backend.NAME}'s outputs are off by {error:.2g}."
        )
    verifier = replace(verifier, model=on_device(verifier.model, device))
    result = ExportResult(plan.out, backend.NAME, plan.precision, error, **asdict(written))
    result = replace(result, outputs=job.outputs, bytes=draft.stat().st_size)
    result = verifier.with_agreement(result, data, measured)
    if data and job.for_micro:
        rows = measured[: 500 if result.bytes < 1e6 else 50]  # Micro's kernels are slow on a PC.
        return _for_micro(result, plan, verifier, decode(data, rows, how, warn=False), draft)
    return result


def warn_of_costs(result: ExportResult) -> None:
    messages = []
    if result.accuracy is not None and result.accuracy_change is not None:
        if result.accuracy_change < -0.01:
            messages.append(
                f"{result.precision} costs {-100 * result.accuracy_change:.1f} points of accuracy."
            )
    elif result.agreement is not None and result.agreement < 0.99:
        messages.append(
            f"{result.precision} changes {1 - result.agreement:.1%} of the predictions."
        )
    if result.micro_agreement is not None and result.micro_agreement < 0.97:
        messages.append(
            f"In {micro.NAME}, {1 - result.micro_agreement:.1%} of the predictions change."
        )
    if result.flag_agreement is not None and result.flag_agreement < 0.97:
        messages.append(
            f"The file's flag differs from `predict`'s on {1 - result.flag_agreement:.1%} of images."
        )
    if result.precision == "int8" and result.int8_layers < result.layers / 2:
        messages.append(
            "Most layers stay in float, since the model's top classes lie close on these images; expect little "
            f"speed-up. A higher {option('max_disagreement')} trades predictions for speed."
        )
    for message in messages:
        warnings.warn(message, stacklevel=3)
