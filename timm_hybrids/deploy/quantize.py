"""Calibrated int8 for the layers of an ONNX file whose weights were rounded for it."""

from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from torch import Tensor

from .rounding import PEAK


class _Batches(CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.batches = iter(images.split(4))

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self.batches, None)
        return None if batch is None else {"images": batch.numpy()}


def _on_grid(node: onnx.NodeProto, weight: np.ndarray) -> bool:
    rows = weight.reshape(len(weight), -1) if node.op_type == "Conv" else weight.reshape(-1, weight.shape[-1]).T
    steps = PEAK * rows / np.abs(rows).max(1, keepdims=True).clip(1e-20)
    return bool(np.abs(steps - steps.round()).max() < 0.01)


def _rounded_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The exporter renames and transposes weights, so their values tell which layers were chosen."""
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    # ONNX Runtime would move the max-pool onto bytes, where it is many times slower.
    pooled = {node.output[0] for node in graph.node if node.op_type == "MaxPool"}
    layers = [node for node in graph.node if node.op_type in ("Conv", "MatMul") and node.input[0] not in pooled]
    return [node for node in layers if node.input[1] in weights and _on_grid(node, weights[node.input[1]])]


def _spare_residuals(graph: onnx.GraphProto, chosen: set[str]) -> None:
    """The quantiser hands a layer's rounded input to all its readers; give the float ones the exact tensor back."""
    makers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        for position, name in enumerate(node.input):
            if node.name not in chosen and name in makers and makers[name].op_type == "DequantizeLinear":
                exact = makers[makers[name].input[0]].input[0] if makers[name].input[0] in makers else None
                if exact in makers and makers[exact].name not in chosen:
                    node.input[position] = exact


def quantize(path: Path, images: Tensor) -> int:
    """Rewrite the file, with activation ranges from these normalised images. Returns the number of int8 layers."""
    model = onnx.load(path)
    if not (layers := _rounded_layers(model.graph)):
        return 0
    outputs = {node.output[0] for node in layers if node.op_type == "Conv"}
    # A ReLU that joins its convolution spends no steps on the values that it drops.
    relus = [node for node in model.graph.node if node.op_type == "Relu" and node.input[0] in outputs]
    chosen = [node.name for node in (*layers, *relus)]
    quantize_static(
        model,
        path,
        _Batches(images),
        quant_format=QuantFormat.QDQ,
        op_types_to_quantize=["Conv", "MatMul", "Relu"],
        nodes_to_quantize=chosen,
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        # ONNX Runtime has a matrix product from int8 straight to float, which spares one rounding.
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )
    model = onnx.load(path)
    _spare_residuals(model.graph, set(chosen))
    onnx.save(model, path)
    return len(layers)
