"""Calibrated int8 for an ONNX file."""

from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from torch import Tensor


class _Batches(CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.batches = iter(images.split(8))

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self.batches, None)
        return None if batch is None else {"images": batch.numpy()}


def quantize(path: Path, images: Tensor) -> None:
    quantize_static(onnx.load(path), path, _Batches(images), quant_format=QuantFormat.QDQ, per_channel=True,
        op_types_to_quantize=["Conv", "MatMul", "Gemm"], activation_type=QuantType.QUInt8, weight_type=QuantType.QInt8)
