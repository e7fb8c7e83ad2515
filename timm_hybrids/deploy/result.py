"""What `export` returns, and the costs in it that deserve a warning."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import option

Precision = Literal["fp32", "int8"]


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how the file compares with PyTorch.

    Args:
        out: The file.
        runtime: "ONNX Runtime", "ExecuTorch" or "LiteRT", in which it was run.
        precision: "fp32" or "int8".
        max_error: The largest difference on a few images, relative to the largest output where
            that is above 1. For numbers, it is relative to the model's error bound.
        int8_layers: How many of `layers` are int8.
        layers: The convolutions and linear layers that could be int8.
        undelegated: In a .pte file, the operators that run outside XNNPACK, and so slowly.
        images: How many images the agreement was measured on. None without `data`.
        agreement: The share of them on which the file gives PyTorch's class, or all its tags.
        accuracy: The file's accuracy on the labelled ones that are not known as training images.
        accuracy_change: The file's accuracy minus PyTorch's.
        accuracy_images: How many images `accuracy` was measured on.
        flag_agreement: How often `unfamiliar` is as in `predict`: on the images, or on noise and
            blank frames if that is lower.
        outputs: The names of the file's outputs, in order.
        bytes: The model's size, and so the flash that it takes.
        arena_bytes: The RAM to give TensorFlow Lite Micro: what it ran the file in, plus what
            CMSIS-NN's kernels add on a Cortex-M. None if it did not run.
        micro_agreement: The agreement in Micro, on up to 500 images, or 50 for a file over 1 MB.
        operators: In an int8 file for Micro, the operators to register.
        missing_operators: Those of them that Micro lacks.
        esp32s3_arena_bytes: As `arena_bytes`, with what ESP-NN's kernels add on an ESP32-S3.
        number_error: For numbers, the difference from PyTorch that 90% of the images stay within.
        threshold: The novelty above which the file calls an image unfamiliar.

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
    esp32s3_arena_bytes: int | None = None
    number_error: float | None = None
    threshold: float | None = None

    def __repr__(self) -> str:
        measured = f"max_error={self.max_error:.2g}"
        if self.agreement is not None:
            measured += f", agreement={self.agreement:.4f}"
        return f"ExportResult({str(self.out)!r}, {self.precision}, {measured})"


def _costs(result: ExportResult) -> list[str]:
    costs = []
    if result.accuracy is not None and result.accuracy_change is not None:
        if result.accuracy_change < -0.01:
            points = -100 * result.accuracy_change
            costs.append(f"{result.precision} costs {points:.1f} points of accuracy.")
    elif result.agreement is not None and result.agreement < 0.99:
        costs.append(f"{result.precision} changes {1 - result.agreement:.1%} of the predictions.")
    if result.micro_agreement is not None and result.micro_agreement < 0.97:
        changed = 1 - result.micro_agreement
        costs.append(f"In TensorFlow Lite Micro, {changed:.1%} of the predictions change.")
    if result.flag_agreement is not None and result.flag_agreement < 0.97:
        changed = 1 - result.flag_agreement
        costs.append(f"The file's flag differs from `predict`'s on {changed:.1%} of images.")
    if result.precision == "int8" and result.int8_layers < result.layers / 2:
        costs.append(
            "Most layers stay in float, since the model's answers are close calls on these images; "
            f"expect little speed-up. A higher {option('max_disagreement')} trades predictions "
            "for speed."
        )
    return costs


def warn_of_costs(result: ExportResult) -> None:
    for cost in _costs(result):
        warnings.warn(cost, stacklevel=3)
