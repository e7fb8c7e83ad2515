"""What LiteRT's converter and quantiser do, for a `Child`."""

import io
from collections import Counter
from collections.abc import Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

# Below these, GELU and x·sigmoid(x) are within 0.003 of zero, so no levels are spent there.
_FLOORS = {"GELU": -3.5, "LOGISTIC": -8.0}
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_MASKED = -1e30  # Max pooling pads with minus infinity.


def _in_float(content: bytes, outputs: Sequence[str]) -> schema.ModelT:
    """The float model. Its tensors' names become numbers, since the converter's would be much of a small file."""
    import litert_torch
    import torch

    program = torch.export.load(io.BytesIO(content))
    content = litert_torch.convert(program.module(), program.example_inputs[0]).model_content()
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    for index, tensor in enumerate(graph.tensors):
        tensor.name = b"%d" % index
    for code in model.operatorCodes:
        if (
            code.builtinCode == schema.BuiltinOperator.SELECT
        ):  # Micro has only the later form, which does as much.
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.SELECT_V2
    signature.outputs.sort(key=lambda entry: entry.name)
    for entry, name in zip(
        [*signature.inputs, *signature.outputs], ["images", *outputs], strict=True
    ):
        entry.name = name.encode()
    return model


class _Builder(flatbuffers.Builder):
    """Writes equal vectors once, and weights on the 16-byte bounds that the format wants."""

    def __init__(self) -> None:
        super().__init__()
        self.written: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, values: np.ndarray) -> int:
        if (key := (values.dtype.str, values.tobytes())) not in self.written:
            if values.dtype == np.uint8:
                self.Prep(16, len(values))
            self.written[key] = super().CreateNumpyVector(values)
        return self.written[key]


def _to_bytes(model: schema.ModelT) -> bytes:
    for buffer in model.buffers:
        buffer.data = None if buffer.data is None else np.frombuffer(buffer.data, np.uint8)
    for tensor in model.subgraphs[0].tensors:
        tensor.shape = None if tensor.shape is None else np.array(tensor.shape, np.int32)
    builder = _Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _ranges(model: schema.ModelT, images: np.ndarray) -> dict[int, np.ndarray]:
    """The lowest and highest value of each tensor. The quantiser's own calibration averages them, and so clips."""
    graph = model.subgraphs[0]
    interpreter = Interpreter(
        model_content=_to_bytes(model),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    made = [index for operator in graph.operators for index in operator.outputs]
    watched = [index for index in made if graph.tensors[index].type == schema.TensorType.FLOAT32]
    ranges = {index: np.zeros(2, np.float32) for index in watched}
    for image in images:
        interpreter.set_tensor(graph.inputs[0], image[None])
        interpreter.invoke()
        for index, ends in ranges.items():
            values = interpreter.get_tensor(index)
            if (low := values.min()) < _MASKED:
                low = values.min(where=values >= _MASKED, initial=0)
            ends[:] = min(ends[0], low), max(ends[1], values.max())
    for operator in graph.operators:
        if floor := _FLOORS.get(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)):
            source = operator.inputs[0]
            others = [
                one for one in graph.operators if source in one.inputs and one is not operator
            ]
            if source in ranges and all(operator.outputs[0] in one.inputs for one in others):
                ranges[source][0] = max(ranges[source][0], floor)
    return ranges


def _in_int8(model: schema.ModelT) -> str:
    """A pattern for the operators to quantise, by their outputs' names.

    A novelty score is a small difference of large numbers, so where there is one, int8 ends before the last layer.
    """
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    if len(signature.outputs) == 1:
        return ".*"
    stages = {
        signature.outputs[0].tensorIndex: 0
    }  # How many layers follow a tensor, on the way to `output`.
    chosen: list[int] = []
    for operator in reversed(graph.operators):
        if following := [stages[index] for index in operator.outputs if index in stages]:
            is_layer = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) in _LAYERS
            depth = max(following) + is_layer
            stages |= {index: max(depth, stages.get(index, 0)) for index in operator.inputs}
            chosen += operator.outputs if depth > 1 else []
    return f"^({'|'.join(map(str, chosen))});"


def _quantized(model: schema.ModelT, images: np.ndarray, input_range: list[float]) -> schema.ModelT:
    from ai_edge_quantizer import quantizer
    from ai_edge_quantizer.qtyping import TFLOperationName

    graph = model.subgraphs[0]
    ranges = _ranges(model, images) | {graph.inputs[0]: np.array(input_range, np.float32)}
    calibration = {}
    for index, ends in ranges.items():
        low, high = ends.reshape(2, *[1] * len(graph.tensors[index].shape))
        calibration[graph.tensors[index].name.decode()] = {"min": low, "max": high}
    converter = quantizer.Quantizer(bytearray(flatbuffer_utils.convert_object_to_bytearray(model)))
    for pattern, kind in (
        (_in_int8(model), TFLOperationName.ALL_SUPPORTED),
        (".*", TFLOperationName.INPUT),
    ):
        converter.add_static_config(pattern, kind, activation_num_bits=8, weight_num_bits=8)
    done = converter.quantize(calibration, enable_progress_report=False)
    # Reading puts large weights back inside the flatbuffer. Micro would take any bytes for those outside it.
    return flatbuffer_utils.read_model_from_bytearray(bytearray(done.quantized_model))


def _save_memory(graph: schema.SubGraphT) -> None:
    """Run first whichever operator adds least to the arena, so that a map is pooled before the next one is made."""
    waiting, graph.operators = graph.operators, []
    unmade = {index for operator in waiting for index in operator.outputs}
    sizes = {index: np.prod(graph.tensors[index].shape) for index in unmade}
    readers = Counter(index for operator in waiting for index in set(operator.inputs))

    def growth(operator: schema.OperatorT) -> int:
        freed = sum(sizes.get(index, 0) for index in set(operator.inputs) if readers[index] == 1)
        return sum(sizes[index] for index in operator.outputs) - freed

    while waiting:
        waiting.remove(
            chosen := min((one for one in waiting if unmade.isdisjoint(one.inputs)), key=growth)
        )
        graph.operators.append(chosen)
        unmade.difference_update(chosen.outputs)
        readers.subtract(set(chosen.inputs))


def convert(
    program: bytes,
    outputs: Sequence[str],
    metadata: dict[str, str],
    images: np.ndarray | None,
    span: list[float],
) -> bytes:
    """The file, with its input and outputs named and in order. With `images` it is int8, its input over `span`."""
    model = _in_float(program, outputs)
    model = model if images is None else _quantized(model, images, span)
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    if images is not None:
        _save_memory(graph)
    for tensor in graph.tensors:
        tensor.name = None
    for entry in (*signature.inputs, *signature.outputs):
        graph.tensors[entry.tensorIndex].name = entry.name
    graph.outputs = [entry.tensorIndex for entry in signature.outputs]
    for name, text in metadata.items():
        model.buffers.append(schema.BufferT(data=np.frombuffer(text.encode(), np.uint8)))
        model.metadata = [
            *(model.metadata or ()),
            schema.MetadataT(name.encode(), len(model.buffers) - 1),
        ]
    return _to_bytes(model)
