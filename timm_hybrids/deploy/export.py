"""ONNX files that have been run against PyTorch before they are written."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..analysis.predict import true_outputs
from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.preprocess import decode, normalize, stream
from ..errors import HybridsError, first_line
from ..files import staged_file
from ..inference import logits, relative_error, sample_images
from ..weights.origin import origin_of
from ..weights.reading import require_finite
from .optimize import fused_copy

CALIBRATION_IMAGES, MOST_COMPARED = 128, 10_000
TOLERANCE = {"fp32": 1e-3, "int8": 0.5}


class _Normalizing(nn.Module):
    def __init__(self, model: nn.Module, known: Preprocessing) -> None:
        super().__init__()
        self.model, self.known = model, known

    def forward(self, images: Tensor) -> Tensor:
        return self.model(normalize(images, self.known))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser talk a lot about their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def write_onnx(model: nn.Module, example: Tensor, path: Path) -> None:
    """The model as it is, with a dynamic batch."""
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["output"]}
    try:
        with _quiet():
            torch.onnx.export(model, (example,), path, dynamic_shapes=({0: "batch"},), external_data=False, **names)
    except torch.onnx.OnnxExporterError as error:
        raise HybridsError(f"This model cannot be exported to ONNX: {first_line(error.__cause__ or error)}") from error


def _stamp(path: Path, contract: Contract, expects: Preprocessing, precision: str) -> None:
    import onnx

    graph = onnx.load(path)
    for node in graph.graph.node:  # The exporter's stack traces hold local paths.
        del node.metadata_props[:]
    metadata = {"contract": contract.to_dict(), "labels": contract.labels, "input": expects.to_cfg()}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()} | {"precision": precision})
    onnx.save(graph, path)


def _choose_rows(data: Dataset, calibrating: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rows to calibrate on and other rows to measure on: from train and from test, where the data has those."""
    rows = np.random.RandomState(0).permutation(len(data))
    splits = np.array([split or "" for split in data.splits])[rows]
    pool = rows[splits == "train"] if "train" in splits else rows[: len(rows) // 2]
    calibration = pool[: CALIBRATION_IMAGES * calibrating]
    measured = np.setdiff1d(rows[splits == "test"] if "test" in splits else rows, calibration, assume_unique=True)
    if calibrating and (len(calibration) < 8 or not len(measured)):
        raise HybridsError(f"int8 needs at least 16 images, half to calibrate and half to check; got {len(data)}.")
    return calibration, measured[:MOST_COMPARED]


class _Runtime:
    def __init__(self, path: Path, expects: Preprocessing) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch runs in between.
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.expects = expects

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"images": normalize(images, self.expects).numpy()})[0])


def _measure(model: nn.Module, runtime: _Runtime, contract: Contract, data: Dataset, rows: np.ndarray) -> dict[str, Any]:
    known = contract.preprocessing
    pairs = [(logits(model, batch, known).argmax(1), runtime(batch).argmax(1)) for batch in stream(data, rows, known)]
    before, after = (torch.cat(side).numpy() for side in zip(*pairs, strict=True))
    report = {"images": len(rows), "agreement": float((before == after).mean())}
    if truth := true_outputs(contract.labels, data, rows):
        wanted = np.array([truth.get(data.labels[row] or "", -1) for row in rows])
        if (wanted >= 0).all():
            accuracy = float((after == wanted).mean())
            report |= {"accuracy": accuracy, "accuracy_change": accuracy - float((before == wanted).mean())}
    return report


def export(
    model: nn.Module,
    out: Path,
    precision: str = "fp32",
    data: Dataset | None = None,
    *,
    built_in_normalization: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise HybridsError(f"export needs more packages; run `pip install {' '.join(missing)}`.")
    if precision == "int8" and data is None:
        raise HybridsError("int8 is calibrated on images like those that the model will see; give --data.")
    require_finite(model.state_dict())
    contract, fused = origin_of(model).contract, fused_copy(model)
    expects = known = contract.preprocessing
    if built_in_normalization:
        fused = _Normalizing(fused, known).eval()
        expects = replace(known, mean=(0.0,) * known.channels, std=(1.0,) * known.channels)
    calibration, measured = _choose_rows(data, precision == "int8") if data else (np.arange(0),) * 2
    samples = decode(data, measured[:4], known) if data and precision == "int8" else sample_images(known, 4)

    with staged_file(out, force) as draft:
        write_onnx(fused, normalize(sample_images(known), expects), draft)
        if data and precision == "int8":
            from .quantize import quantize

            with _quiet():
                quantize(draft, normalize(decode(data, calibration, known), expects))
        _stamp(draft, contract, expects, precision)
        runtime = _Runtime(draft, expects)
        error = max(relative_error(runtime(part), logits(model, part, known)) for part in (samples[:1], samples))
        if error > TOLERANCE[precision]:
            raise HybridsError(f"Nothing was written: in {precision}, ONNX Runtime's outputs are off by {error:.2g}.")
        report: dict[str, Any] = {"out": str(out), "precision": precision, "max_error": error}
        report |= dict.fromkeys(("images", "agreement", "accuracy", "accuracy_change"))
        if data and contract.num_classes:
            report |= _measure(model, runtime, contract, data, measured)
    if report["accuracy"] is not None:
        if report["accuracy_change"] < -0.01:
            warnings.warn(f"{precision} costs {-100 * report['accuracy_change']:.1f} points of accuracy.", stacklevel=2)
    elif report["agreement"] is not None and report["agreement"] < 0.99:
        warnings.warn(f"{precision} changes {1 - report['agreement']:.1%} of the predictions.", stacklevel=2)
    return report
