"""From a model to a file that has been run against it: the steps that all back ends share."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.preprocess import decode, normalize
from ..errors import HybridsError, first_line, option
from ..inference.features import forward_embedding
from ..inference.run import Device, on_device, sample_images
from ..output.progress import progress
from ..weights.state_dicts import require_finite
from . import onnx_file, pte_file
from .fuse import frozen_copy, fused_copy
from .graph import capture
from .int8 import candidates, quantize
from .quiet import quiet
from .relayout import unfold_skips
from .resize import Resize
from .verify import Agreement, Verifier

Precision = Literal["fp32", "int8"]
MOST_COMPARED = 10_000
TOLERANCE = {"fp32": 1e-3, "int8": 0.5}


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how the file compares with PyTorch.

    Args:
        out: The file.
        runtime: "ONNX Runtime" or "ExecuTorch", in which it was run.
        precision: "fp32" or "int8".
        max_error: The largest difference on a few images, relative to the largest output where that is above 1.
        int8_layers: How many of `layers` are int8.
        layers: The convolutions and linear layers, without the first and the last.
        undelegated: In a .pte file, the operators that run outside XNNPACK, and so slowly.
        images: How many images the rest was measured on. None without `data` or without a classifier.
        agreement: The share of them on which the file and PyTorch predict the same class.
        accuracy: The file's accuracy, if all of them are labelled with the model's classes.
        accuracy_change: That accuracy minus PyTorch's.

    Example:
        >>> export("hybrid_vit_nano_24", "hybrid.onnx").max_error < 1e-4
        True
    """

    out: Path
    runtime: str
    precision: Precision
    max_error: float
    int8_layers: int
    layers: int
    undelegated: tuple[str, ...] = ()
    images: int | None = None
    agreement: float | None = None
    accuracy: float | None = None
    accuracy_change: float | None = None

    def __repr__(self) -> str:
        measured = "" if self.agreement is None else f", agreement={self.agreement:.4f}"
        return f"ExportResult({str(self.out)!r}, {self.precision}, max_error={self.max_error:.2g}{measured})"


@dataclass(frozen=True)
class Plan:
    """What is asked for. `built_in` is how much of the preprocessing goes into the file."""

    out: Path
    precision: Precision = "fp32"
    built_in: Literal["nothing", "normalization", "everything"] = "nothing"
    max_disagreement: float | None = None

    @property
    def backend(self) -> Any:
        return pte_file if self.out.suffix.lower() == ".pte" else onnx_file

    def budget(self, contract: Contract) -> float | None:
        """The share of predictions that int8 may change. Random weights and embeddings have none to protect."""
        if contract.status == "untrained" or contract.num_classes < 2:
            return None
        if self.max_disagreement is not None:
            return self.max_disagreement
        # Among many classes the best two are often nearly tied, and swapping those costs little accuracy.
        return 0.015 if contract.num_classes <= 100 else 0.025

    def require_possible(self) -> None:
        if self.precision not in TOLERANCE:
            raise HybridsError(f"{option('precision', self.precision)} is unknown; choose fp32 or int8.")
        if self.max_disagreement is not None and not self.max_disagreement >= 0:
            raise HybridsError(f"{option('max_disagreement', self.max_disagreement)} must be at least 0.")
        if self.built_in == "everything" and self.backend is pte_file:
            raise HybridsError(
                f"A .pte file takes images of one size, so {option('preprocess', True)} is for ONNX; "
                f"use {option('normalize', True)}."
            )
        if missing := [name for name in self.backend.PACKAGES if not find_spec(name)]:
            raise HybridsError(f"export needs more packages; run `pip install {' '.join(missing)}`.")


class _Wrapped(nn.Module):
    """A model with something else for a forward pass."""

    def __init__(self, model: nn.Module, run: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.run = model, run
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.run(self.model, images)


def _as_embedder(model: nn.Module, contract: Contract) -> nn.Module:
    """Without a classifier, the file gives what `embed` gives."""
    if contract.num_classes or not contract.embedding:
        return model
    return _Wrapped(model, lambda inner, x: forward_embedding(inner, x, contract.embedding))


def _choose_rows(data: Dataset, calibrating: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to calibrate on and other rows to measure on: from train and from test, where the data has those."""
    rows = np.random.RandomState(0).permutation(len(data))
    splits = np.array([split or "" for split in data.splits])[rows]
    others = rows[splits == "train"] if "train" in splits else rows[splits != "test"]
    if len(others) in (0, len(rows)):  # No split sets images aside, so half are.
        others = rows[: len(rows) // 2]
    calibration = others[:calibrating]
    measured = np.setdiff1d(rows[splits == "test"] if "test" in splits else rows, calibration, assume_unique=True)
    if calibrating and (len(calibration) < 8 or not len(measured)):
        raise HybridsError(f"int8 needs at least 16 images, half to calibrate and half to check; got {len(data)}.")
    return calibration, measured[:MOST_COMPARED]


@contextmanager
def _naming_failures(backend: Any) -> Iterator[None]:
    """Exporters raise whatever their passes do, with the cause at the end of a chain."""
    try:
        yield
    except (HybridsError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise HybridsError(f"This model cannot be exported for {backend.NAME}: {first_line(cause)}") from error


def int8_graph(fused: nn.Module, backend: Any, images: Tensor, budget: float | None) -> tuple[nn.Module, int, int]:
    """A fused model in the back end's int8 operators, how many layers are int8, and how many could have been."""
    unfold_skips(fused)
    with quiet():
        graph = capture(fused, images[:2])
    eligible = len(candidates(graph))
    count = quantize(graph, images, budget, narrow_sums=backend.NARROW_SUMS)
    backend.adapt_int8(graph)
    return graph, count, eligible


def _metadata(contract: Contract, left: Preprocessing | None, precision: str) -> dict[str, str]:
    described = {"contract": contract.to_dict(), "labels": contract.labels, "input": left and left.to_cfg()}
    return {key: json.dumps(value) for key, value in described.items()} | {"precision": precision}


def _left_to_the_caller(how: Preprocessing, plan: Plan) -> Preprocessing | None:
    """As timm's fields, which know no range but 0..1."""
    if plan.built_in == "everything":
        return None
    low, high = how.value_range
    mean, std = (tuple((one - low) / (high - low) for one in how.mean), tuple(one / (high - low) for one in how.std))
    if plan.built_in == "normalization":
        mean, std = (0.0,) * how.channels, (1.0,) * how.channels
    return replace(how, mean=mean, std=std, value_range=(0.0, 1.0))


def write_verified(
    model: nn.Module, contract: Contract, plan: Plan, data: Dataset | None, draft: Path, device: Device = None
) -> ExportResult:
    """Write `draft`, which is to become `plan.out`, and raise unless it agrees with the model."""
    backend, how, int8 = plan.backend, contract.preprocessing, plan.precision == "int8"
    if backend is onnx_file:
        onnx_file.require_room(sum(weight.numel() for weight in model.parameters()) * (1 if int8 else 4))
    require_finite(model.state_dict())
    calibrating = (1024 if max(how.size) <= 64 else 128) if int8 else 0
    calibration, measured = _choose_rows(data, calibrating) if data else (np.arange(0),) * 2
    left = _left_to_the_caller(how, plan)
    front = nn.Identity() if left else Resize(how)
    exact = frozen_copy(model).cpu().float()
    inner, exact = _as_embedder(fused_copy(exact), contract), _as_embedder(exact, contract)
    int8_layers, layers = 0, max(0, sum(isinstance(part, nn.Linear | nn.Conv2d) for part in inner.modules()) - 2)
    if plan.built_in != "nothing":
        inner = _Wrapped(inner, lambda wrapped, x: wrapped(normalize(x, how)))
    takes = left or replace(how, mean=(0.0,) * how.channels, std=(1.0,) * how.channels, value_range=(0.0, 1.0))
    example = normalize(sample_images(how), takes)

    with progress("Exporting", 3) as advance, _naming_failures(backend):
        if data and int8:
            images = normalize(decode(data, calibration, how), takes)
            inner, int8_layers, layers = int8_graph(inner, backend, images, plan.budget(contract))
        advance(1)
        if not left:
            inner, example = nn.Sequential(front, inner).eval(), torch.zeros(2, 5, 7, 3, dtype=torch.uint8)
        undelegated = backend.write(inner, example, draft, _metadata(contract, left, plan.precision))
        advance(1)
        verifier = Verifier(exact, backend.Runtime(draft), contract, left)
        error = verifier.max_error(data, measured)
    if error > TOLERANCE[plan.precision]:
        raise HybridsError(
            f"Nothing was written: in {plan.precision}, {backend.NAME}'s outputs are off by {error:.2g}."
        )
    found = (
        verifier.agreement(data, measured, on_device(exact, device)) if data and contract.num_classes else Agreement()
    )
    return ExportResult(
        plan.out, backend.NAME, plan.precision, error, int8_layers, layers, undelegated, **asdict(found)
    )


def warn_of_costs(result: ExportResult) -> None:
    messages = []
    if result.accuracy_change is not None:
        if result.accuracy_change < -0.01:
            messages.append(f"{result.precision} costs {-100 * result.accuracy_change:.1f} points of accuracy.")
    elif result.agreement is not None and result.agreement < 0.99:
        messages.append(f"{result.precision} changes {1 - result.agreement:.1%} of the predictions.")
    if result.precision == "int8" and result.int8_layers < result.layers / 2:
        messages.append(
            "Most layers stay in float, since the model's top classes lie close on these images; expect little "
            f"speed-up. A higher {option('max_disagreement')} trades predictions for speed."
        )
    for message in messages:
        warnings.warn(message, stacklevel=3)
