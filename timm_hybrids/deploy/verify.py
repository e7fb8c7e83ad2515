"""One verifier for every back end: the file, in its real runtime, against the PyTorch model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.pixels import factors
from ..data.preprocess import batch_size, decode, normalize, stream
from ..data.reader import as_dataset
from ..inference.learnt import seen_in_training
from ..inference.predictor import Predictor
from ..inference.run import relative_error, sample_images
from ..output.progress import progress
from ..tasks.classes.matching import true_outputs
from .backend import Outputs, Runtime
from .resize import pixel_dtype
from .served import Served

Precision = Literal["fp32", "int8"]
_FEW = 4


def _joined(parts: Iterable[Outputs]) -> Outputs:
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def largest_error(actual: Outputs, expected: Outputs, int8: bool) -> float:
    """A flag near its threshold may go either way. In int8 so may its score, which is judged by the flags instead."""
    if [one.shape for one in actual] != [one.shape for one in expected]:
        return torch.inf
    pairs = [pair for pair in zip(actual, expected, strict=True) if pair[1].is_floating_point()]
    return max(relative_error(*pair) for pair in (pairs[:1] if int8 else pairs))


def share_equal(first: Tensor, second: Tensor) -> float:
    return float((first == second).double().mean())


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how the file compares with PyTorch.

    Args:
        out: The file.
        runtime: "ONNX Runtime", "ExecuTorch" or "LiteRT", in which it was run.
        precision: "fp32" or "int8".
        max_error: The largest difference on a few images, relative to the largest output where that is above 1.
        int8_layers: How many of `layers` are int8.
        layers: The convolutions and linear layers; but for LiteRT, without the first and the last.
        undelegated: In a .pte file, the operators that run outside XNNPACK, and so slowly.
        images: How many images the agreement was measured on. None without `data`.
        agreement: The share of them on which the file and PyTorch predict the same class.
        accuracy: The file's accuracy on those that are not known as training images, if all have the model's classes.
        accuracy_change: The file's accuracy minus PyTorch's.
        accuracy_images: How many images `accuracy` was measured on.
        flag_agreement: How often `unfamiliar` is as in `predict`: on the images, or on noise and blank frames if lower.
        outputs: The names of the file's outputs, in order.
        bytes: The model's size, and so the flash that it takes.
        arena_bytes: The RAM in which TensorFlow Lite Micro ran it. None if it did not.
        micro_agreement: The agreement in Micro, on up to 500 of the images, or 50 for a file of over 1 MB.
        operators: In an int8 file for Micro, the operators to register.
        missing_operators: Those of them that Micro lacks.

    Example:
        >>> export(timm.create_model("plain_cnn_24"), "cnn.onnx", untrained=True).max_error < 1e-4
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
    accuracy_images: int | None = None
    flag_agreement: float | None = None
    outputs: tuple[str, ...] = ("output",)
    bytes: int = 0
    arena_bytes: int | None = None
    micro_agreement: float | None = None
    operators: tuple[str, ...] = ()
    missing_operators: tuple[str, ...] = ()

    def __repr__(self) -> str:
        measured = "" if self.agreement is None else f", agreement={self.agreement:.4f}"
        return f"ExportResult({str(self.out)!r}, {self.precision}, max_error={self.max_error:.2g}{measured})"


@dataclass(frozen=True)
class Verifier:
    """`takes` makes the file's input of decoded images, unless it resizes. With a `false_alarm_rate`, it has flags."""

    model: nn.Module
    runtime: Runtime
    contract: Contract
    takes: Preprocessing | None
    reference: Mapping[str, Tensor]
    false_alarm_rate: float | None

    def _expected(self, pixels: Tensor) -> Outputs:
        how, device = self.contract.preprocessing, next(self.model.parameters()).device
        served = Served(self.model, self.contract)
        if self.false_alarm_rate is None:
            return (served(normalize(pixels, how).to(device))[0].cpu(),)
        predictor = Predictor(self.model, how, self.reference, self.false_alarm_rate)
        output, *others = predictor(predictor.input_for(pixels))  # What `predict` runs.
        if served.taps:
            output = served(normalize(pixels, how).to(device))[0].cpu()
        return output, *others

    @torch.no_grad()
    def expected(self, pixels: Tensor) -> Outputs:
        return _joined(map(self._expected, pixels.split(batch_size(pixels.shape[1:]))))

    def _actual(self, pixels: Tensor, data: Dataset | None, rows: np.ndarray) -> Outputs:
        if self.takes:  # A detector's file holds the distances of a whole batch at once.
            parts = normalize(pixels, self.takes).split(
                _FEW if "map" in getattr(self.model, "extra_outputs", ()) else len(pixels)
            )
            return _joined(map(self.runtime, parts))
        assert data is not None
        return _joined(
            self.runtime(image[None])
            for image in _as_stored(data, rows, self.contract.preprocessing)
        )

    def max_error(self, data: Dataset | None, rows: np.ndarray, int8: bool) -> float:
        """On a few images or on noise, at two batch sizes; where the file resizes, at several sizes."""
        how = self.contract.preprocessing
        if not data and not self.takes:
            data, rows = _odd_images(how), np.arange(3)
        pixels = decode(data, rows[:_FEW], how, warn=False) if data else sample_images(how, _FEW)
        parts = [(pixels[:count], rows[:count]) for count in (1, _FEW)]
        return max(
            largest_error(self._actual(part, data, own), self.expected(part), int8)
            for part, own in parts
        )

    def _verdicts(self, pixels: Tensor, data: Dataset, rows: np.ndarray) -> Outputs:
        """PyTorch's classes, the file's, which images were learnt, and which get the same flag."""
        expected, actual = self.expected(pixels), self._actual(pixels, data, rows)
        learnt = torch.from_numpy(seen_in_training(self.reference, pixels, data, rows))
        same_flag = actual[2] == expected[2] if len(expected) > 1 else torch.ones_like(learnt)
        return expected[0].argmax(1), actual[0].argmax(1), learnt, same_flag

    def _flags_on_odd_images(self) -> float:
        odd = _odd_images(self.contract.preprocessing)
        rows = np.arange(len(odd))
        pixels = decode(odd, rows, self.contract.preprocessing, warn=False)
        return share_equal(self._actual(pixels, odd, rows)[2], self.expected(pixels)[2])

    def with_agreement(
        self, found: ExportResult, data: Dataset | None, rows: np.ndarray
    ) -> ExportResult:
        classifies = self.contract.num_classes > 1
        flags = None if self.false_alarm_rate is None else self._flags_on_odd_images()
        if not data or (flags is None and not classifies):
            return replace(found, flag_agreement=flags)
        parts, start = [], 0
        with progress("Comparing", len(rows)) as advance:
            for pixels in stream(data, rows, self.contract.preprocessing):
                parts.append(
                    self._verdicts(pixels, data, rows[start : (start := start + len(pixels))])
                )
                advance(len(pixels))
        before, after, learnt, same_flag = (column.numpy() for column in _joined(parts))
        flags = None if flags is None else min(flags, float(same_flag.mean()))
        found = replace(found, images=len(rows), flag_agreement=flags)
        if not classifies:
            return found
        found = replace(found, agreement=float((before == after).mean()))
        truth = true_outputs(self.contract.labels, data, rows) or {}
        wanted = np.array([truth.get(data.labels[row] or "", -1) for row in rows])
        if (wanted < 0).any():
            return found
        unseen = ~learnt & np.array([data.splits[row] != "train" for row in rows])
        # Training images would flatter an accuracy. Where there are no others, they still show what int8 changes.
        scored = unseen if unseen.any() else ~unseen
        right, was_right = (
            float((classes == wanted)[scored].mean()) for classes in (after, before)
        )
        found = replace(found, accuracy_change=right - was_right)
        return (
            replace(found, accuracy=right, accuracy_images=int(unseen.sum()))
            if unseen.any()
            else found
        )


def _as_stored(data: Dataset, rows: np.ndarray, how: Preprocessing) -> Iterable[Tensor]:
    """Each image as H×W×C, as a file that resizes takes it."""
    for block in data.image.blocks(rows):
        values = block.values * factors(block, how).reshape(-1, 1, 1, 1)
        if block.alpha is not None:
            values = np.concatenate([values, block.alpha], axis=3)
        images = torch.from_numpy(values)
        yield from (
            images.float()
            if pixel_dtype(how).is_floating_point
            else images.round().clamp(0, 255).byte()
        )


def _odd_images(how: Preprocessing) -> Dataset:
    """Noise at three sizes, and three blank frames."""
    draw, (height, width) = np.random.RandomState(0), how.size
    sizes = [
        (round(height * down), round(width * across))
        for down, across in ((1, 1), (1.7, 1.3), (0.7, 0.9))
    ]
    shares = [draw.rand(*size, how.channels) for size in sizes]
    shares += [np.full_like(shares[0], grey) for grey in (0, 0.4, 1)]
    black, white = how.levels or (0, 255)
    wide = np.int32 if how.pixel_type == "integer" else np.float32
    kind = wide if pixel_dtype(how).is_floating_point else np.uint8
    return as_dataset([(black + share * (white - black)).astype(kind) for share in shares])
