"""What LiteRT's converter and quantiser do, for a `Child`."""

import io
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

# Below these, GELU and x·sigmoid(x) are within 0.003 of zero, so no bytes are spent there.
_FLOORS = {"GELU": -3.5, "LOGISTIC": -8.0}
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_MASKED = -1e30  # Max pooling pads with minus infinity.
# If int8's error is over this share of how the output varies, the norms are tried in float.
_COARSE = 0.1
_WORTH_FLOATS = 0.75  # They stay so if that leaves at most this share of the error.
_TRIAL_IMAGES = 64

Ranges = dict[int, tuple[float, float]]  # The lowest and highest value, by a tensor's index.


def _name(model: schema.ModelT, operator: schema.OperatorT) -> str:
    return flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)


def _in_float(program_file: bytes, output_names: Sequence[str]) -> schema.ModelT:
    """The float model. Each tensor's name is its index, by which the quantiser finds it."""
    import litert_torch
    import torch

    program = torch.export.load(io.BytesIO(program_file))
    converted = litert_torch.convert(program.module(), program.example_inputs[0])
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(converted.model_content()))
    for index, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.name = str(index).encode()
    for code in model.operatorCodes:
        if code.builtinCode == schema.BuiltinOperator.SELECT:
            # Micro has only the later form, which does as much.
            code.builtinCode = schema.BuiltinOperator.SELECT_V2
            code.deprecatedBuiltinCode = schema.BuiltinOperator.SELECT_V2
    (signature,) = model.signatureDefs
    signature.inputs[0].name = b"images"
    signature.outputs.sort(key=lambda entry: entry.name)
    for entry, name in zip(signature.outputs, output_names, strict=True):
        entry.name = name.encode()
    return model


def _measure_ranges(model: schema.ModelT, content: bytes, images: np.ndarray) -> Ranges:
    """The quantiser's own calibration averages each image's extremes, and so clips."""
    graph = model.subgraphs[0]
    interpreter = Interpreter(
        model_content=content,
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    computed = [index for operator in graph.operators for index in operator.outputs]
    floats = [index for index in computed if graph.tensors[index].type == schema.TensorType.FLOAT32]
    ranges = dict.fromkeys(floats, (0.0, 0.0))
    for image in images:
        interpreter.set_tensor(graph.inputs[0], image[None])
        interpreter.invoke()
        for index, (low, high) in ranges.items():
            values = interpreter.get_tensor(index)
            lowest = values.min()
            if lowest < _MASKED:
                lowest = values.min(where=values >= _MASKED, initial=0)
            ranges[index] = (min(low, lowest), max(high, values.max()))
    return ranges


def _raise_floors(model: schema.ModelT, ranges: Ranges) -> None:
    """Cut the range of each tensor that only a GELU reads, as one operator or with a gate."""
    operators = model.subgraphs[0].operators
    for operator in operators:
        floor = _FLOORS.get(_name(model, operator))
        source = operator.inputs[0]
        if floor is None or source not in ranges:
            continue
        others = [one for one in operators if source in one.inputs and one is not operator]
        if all(operator.outputs[0] in one.inputs for one in others):
            low, high = ranges[source]
            ranges[source] = (max(low, floor), high)


def _before_the_last_layer(model: schema.ModelT) -> set[int]:
    """The tensors that a layer follows on the way to the first output."""
    (signature,) = model.signatureDefs
    layers_after = {signature.outputs[0].tensorIndex: 0}
    chosen: set[int] = set()
    for operator in reversed(model.subgraphs[0].operators):
        counts = [layers_after[index] for index in operator.outputs if index in layers_after]
        if not counts:
            continue
        layers_from_here = max(counts) + (_name(model, operator) in _LAYERS)
        for index in operator.inputs:
            layers_after[index] = max(layers_from_here, layers_after.get(index, 0))
        if layers_from_here > 1:
            chosen.update(operator.outputs)
    return chosen


def _has_a_wide_norm(model: schema.ModelT, ranges: Ranges) -> bool:
    """Whether some norm's smallest variance is under one step of the bytes that hold them all."""
    for operator in model.subgraphs[0].operators:
        if _name(model, operator) == "RSQRT":
            _, largest_variance = ranges[operator.inputs[0]]
            _, largest_root = ranges[operator.outputs[0]]
            if largest_variance * largest_root**2 > 255:
                return True
    return False


def _of_norms_and_sums(model: schema.ModelT) -> set[int]:
    """The tensors of the residual stream, and those that a norm makes of it."""
    graph = model.subgraphs[0]
    roots = {one.outputs[0] for one in graph.operators if _name(model, one) == "RSQRT"}
    chosen = set(roots)
    for operator in graph.operators:
        name = _name(model, operator)
        output = operator.outputs[0]
        is_a_moment = name == "FULLY_CONNECTED" and graph.tensors[output].shape[-1] == 1
        is_a_square = name == "MUL" and len(set(operator.inputs)) == 1
        is_scaled = name == "MUL" and not roots.isdisjoint(operator.inputs)
        if name in ("ADD", "SUB") or is_a_moment or is_a_square or is_scaled:
            chosen.add(output)
    return chosen


def _quantized(content: bytes, graph: schema.SubGraphT, ranges: Ranges, tensors: set[int]) -> bytes:
    """With the input in int8, and the operators that make these tensors."""
    from ai_edge_quantizer import quantizer
    from ai_edge_quantizer.qtyping import TFLOperationName

    calibration = {}
    for index, (low, high) in ranges.items():
        shape = [1] * len(graph.tensors[index].shape)
        calibration[str(index)] = {
            "min": np.full(shape, low, np.float32),
            "max": np.full(shape, high, np.float32),
        }
    converter = quantizer.Quantizer(bytearray(content))
    everything = tensors.issuperset(range(len(graph.tensors)))
    pattern = ".*" if everything else f"^({'|'.join(map(str, sorted(tensors)))});"
    bits = {"activation_num_bits": 8, "weight_num_bits": 8}
    converter.add_static_config(pattern, TFLOperationName.ALL_SUPPORTED, **bits)
    converter.add_static_config(".*", TFLOperationName.INPUT, **bits)
    return bytes(converter.quantize(calibration, enable_progress_report=False).quantized_model)


def _first_output(content: bytes, name: str, images: np.ndarray) -> np.ndarray:
    """In floats, whatever the file takes and gives."""
    runner = Interpreter(model_content=content).get_signature_runner()
    step, zero = runner.get_input_details()["images"]["quantization"]
    if step:
        images = (np.rint(images / step) + zero).clip(-128, 127).astype(np.int8)
    outputs = np.concatenate([runner(images=image[None])[name] for image in images]).astype(float)
    step, zero = runner.get_output_details()[name]["quantization"]
    return (outputs - zero) * step if step else outputs


def _in_int8(
    model: schema.ModelT, images: np.ndarray, input_range: tuple[float, float], float_head: bool
) -> bytes:
    """Where a few tokens are far larger than the rest, the rest get too few of a tensor's bytes.

    A norm then magnifies their rounding, so such a model keeps its sums and norms in float.
    """
    graph = model.subgraphs[0]
    content = bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    ranges = _measure_ranges(model, content, images)
    _raise_floors(model, ranges)
    ranges[graph.inputs[0]] = input_range
    tensors = _before_the_last_layer(model) if float_head else set(range(len(graph.tensors)))
    in_bytes = _quantized(content, graph, ranges, tensors)
    if not _has_a_wide_norm(model, ranges):
        return in_bytes

    name = model.signatureDefs[0].outputs[0].name.decode()
    trial_images = images[:_TRIAL_IMAGES]
    exact = _first_output(content, name, trial_images)

    def error(file: bytes) -> float:
        return float(np.mean((_first_output(file, name, trial_images) - exact) ** 2)) ** 0.5

    error_in_bytes = error(in_bytes)
    if error_in_bytes <= _COARSE * exact.var(0).mean() ** 0.5:
        return in_bytes
    mixed = _quantized(content, graph, ranges, tensors - _of_norms_and_sums(model))
    return mixed if error(mixed) <= _WORTH_FLOATS * error_in_bytes else in_bytes


def convert(
    program: bytes,
    *,
    output_names: Sequence[str],
    images: np.ndarray | None,
    input_range: tuple[float, float],
    float_head: bool,
) -> bytes:
    """The file. With `images` it is int8; with `float_head` too, only up to its last layer."""
    model = _in_float(program, output_names)
    if images is None:
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    return _in_int8(model, images, input_range, float_head)
