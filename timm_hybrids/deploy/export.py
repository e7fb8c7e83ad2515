"""ONNX files that have been run against PyTorch before they are written."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..api.predict import true_outputs
from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.preprocess import decode, normalize, stream
from ..errors import HybridsError, first_line
from ..files import staged_file
from ..inference.run import logits, relative_error, sample_images
from ..weights.checkpoint import require_finite
from ..weights.provenance import origin_of
from .fuse import fused_copy
from .relayout import relayout
from .rounding import round_weights
from .sensitivity import candidates, choose_layers

MOST_COMPARED = 10_000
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


def write_int8(model: nn.Module, images: Tensor, path: Path, max_disagreement: float | None) -> int:
    """Round a fused model in place and write it. Returns the number of int8 layers.

    With `max_disagreement` None, every candidate layer is rounded, and to the nearest step.
    """
    from .quantize import quantize

    relayout(model)
    if max_disagreement is None:
        round_weights(model, candidates(model), None)
    else:
        round_weights(model, choose_layers(model, images, max_disagreement), images)
    write_onnx(model, images[:2], path)
    with _quiet():
        return quantize(path, images)


def _stamp(path: Path, contract: Contract, expects: Preprocessing, precision: str) -> None:
    import onnx

    graph = onnx.load(path)
    for node in graph.graph.node:  # The exporter's stack traces hold local paths.
        del node.metadata_props[:]
    metadata = {"contract": contract.to_dict(), "labels": contract.labels, "input": expects.to_cfg()}
    onnx.helper.set_model_props(
        graph, {key: json.dumps(value) for key, value in metadata.items()} | {"precision": precision}
    )
    onnx.save(graph, path)


def _choose_rows(data: Dataset, calibrating: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to calibrate on and other rows to measure on: from train and from test, where the data has those."""
    rows = np.random.RandomState(0).permutation(len(data))
    splits = np.array([split or "" for split in data.splits])[rows]
    pool = rows[splits == "train"] if "train" in splits else rows[: len(rows) // 2]
    calibration = pool[:calibrating]
    measured = np.setdiff1d(rows[splits == "test"] if "test" in splits else rows, calibration, assume_unique=True)
    if calibrating and (len(calibration) < 8 or not len(measured)):
        raise HybridsError(f"int8 needs at least 16 images, half to calibrate and half to check; got {len(data)}.")
    return calibration, measured[:MOST_COMPARED]


class Runtime:
    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch runs in between.
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"images": batch.numpy()})[0])


def _measure(
    model: nn.Module, runtime: Callable[[Tensor], Tensor], contract: Contract, data: Dataset, rows: np.ndarray
) -> dict[str, Any]:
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


def _warn(report: dict[str, Any]) -> None:
    precision = report["precision"]
    if report["accuracy"] is not None:
        if report["accuracy_change"] < -0.01:
            warnings.warn(f"{precision} costs {-100 * report['accuracy_change']:.1f} points of accuracy.", stacklevel=2)
    elif report["agreement"] is not None and report["agreement"] < 0.99:
        warnings.warn(f"{precision} changes {1 - report['agreement']:.1%} of the predictions.", stacklevel=2)
    if precision == "int8" and report["int8_layers"] < report["layers"] / 2:
        warnings.warn(
            "Most layers stay in float, since the model's top classes lie close on these images; expect little "
            "speed-up. A higher --max-disagreement trades predictions for speed.",
            stacklevel=2,
        )


def export(
    model: nn.Module,
    out: Path,
    precision: str = "fp32",
    data: Dataset | None = None,
    *,
    built_in_normalization: bool = False,
    max_disagreement: float = 0.015,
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
    calibrating = (1024 if max(known.size) <= 64 else 128) * (precision == "int8")
    calibration, measured = _choose_rows(data, calibrating) if data else (np.arange(0),) * 2
    samples = decode(data, measured[:4], known) if data else sample_images(known, 4)

    with staged_file(out, force) as draft:
        layers = {"int8_layers": 0, "layers": len(candidates(fused))}
        if data and precision == "int8":
            images = normalize(decode(data, calibration, known), expects)
            # Random weights have no accuracy to protect.
            careful = contract.status != "untrained"
            layers["int8_layers"] = write_int8(fused, images, draft, max_disagreement if careful else None)
        else:
            write_onnx(fused, normalize(sample_images(known), expects), draft)
        _stamp(draft, contract, expects, precision)
        session = Runtime(draft)

        def runtime(batch: Tensor) -> Tensor:
            return session(normalize(batch, expects))

        error = max(relative_error(runtime(part), logits(model, part, known)) for part in (samples[:1], samples))
        if error > TOLERANCE[precision]:
            raise HybridsError(f"Nothing was written: in {precision}, ONNX Runtime's outputs are off by {error:.2g}.")
        report: dict[str, Any] = {"out": str(out), "precision": precision, "max_error": error, **layers}
        report |= dict.fromkeys(("images", "agreement", "accuracy", "accuracy_change"))
        if data and contract.num_classes:
            report |= _measure(model, runtime, contract, data, measured)
    _warn(report)
    return report
