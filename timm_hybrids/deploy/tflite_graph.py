"""A .tflite file as a list of steps that can be read and rewritten. It needs the litert extra."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

# The version of each operator that first took int8, where that is not its first.
_INT8_VERSIONS = {
    **dict.fromkeys(
        """
        ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION
        DEPTH_TO_SPACE DEQUANTIZE EQUAL EXP GATHER GELU GREATER GREATER_EQUAL L2_NORMALIZATION LESS
        LESS_EQUAL LOG LOG_SOFTMAX LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD NOT_EQUAL
        PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
        RSQRT SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUARED_DIFFERENCE
        STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
        """.split(),  # noqa: SIM905
        2,
    ),
    "BROADCAST_TO": 3,
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "MUL": 3,  # Version 2 cannot scale a product up.
    # int8 came with version 4, but only 12 is sure to know of a scale for each channel.
    "FULLY_CONNECTED": 12,
}
_OLDEST_INT8_RUNTIME = b"2.17.0"  # The first TensorFlow Lite with all of those versions.


@dataclass(frozen=True, eq=False)
class Step:
    """One call of an operator. `inputs` and `outputs` are tensors' indices; -1 is none."""

    name: str
    inputs: list[int]
    outputs: list[int]
    operator: schema.OperatorT

    @property
    def options(self):  # type: ignore[no-untyped-def]  # Each operator has a class of its own.
        return self.operator.builtinOptions


class _Builder(flatbuffers.Builder):
    """Writes equal vectors once, and weights on the 16-byte bounds that the format wants."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, values: np.ndarray) -> int:
        key = (values.dtype.str, values.tobytes())
        if key not in self.offsets:
            if values.dtype == np.uint8:
                self.Prep(16, len(values))
            self.offsets[key] = super().CreateNumpyVector(values)
        return self.offsets[key]


class LiteGraph:
    def __init__(self, model: schema.ModelT) -> None:
        self.model = model
        self.subgraph = model.subgraphs[0]
        self.tensors = self.subgraph.tensors
        self.steps = [self._as_step(operator) for operator in self.subgraph.operators]

    @classmethod
    def read(cls, content: bytes) -> "LiteGraph":
        # This puts large weights back inside the flatbuffer, the only place where Micro looks.
        return cls(flatbuffer_utils.read_model_from_bytearray(bytearray(content)))

    def _as_step(self, operator: schema.OperatorT) -> Step:
        return Step(
            name=flatbuffer_utils.opcode_to_name(self.model, operator.opcodeIndex),
            inputs=[int(index) for index in operator.inputs],
            outputs=[int(index) for index in operator.outputs],
            operator=operator,
        )

    def operator_names(self) -> tuple[str, ...]:
        return tuple(sorted({step.name for step in self.steps}))

    def shape(self, tensor: int) -> list[int]:
        sides = self.tensors[tensor].shape
        return [] if sides is None else [int(side) for side in sides]

    def is_int8(self, tensor: int) -> bool:
        return self.tensors[tensor].type == schema.TensorType.INT8

    def size_in_bytes(self, tensor: int) -> int:
        narrow = self.tensors[tensor].type in (schema.TensorType.INT8, schema.TensorType.BOOL)
        return math.prod(self.shape(tensor)) * (1 if narrow else 4)

    def content(self, tensor: int) -> bytes | None:
        """A constant's bytes. None for a tensor that is computed."""
        data = self.model.buffers[self.tensors[tensor].buffer].data
        return None if data is None or len(data) == 0 else bytes(data)

    def _add_buffer(self, content: bytes) -> int:
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def add_integers(self, values: Sequence[int]) -> int:
        """A new constant."""
        buffer = self._add_buffer(np.array(values, "<i4").tobytes())
        self.tensors.append(schema.TensorT([len(values)], schema.TensorType.INT32, buffer))
        return len(self.tensors) - 1

    def add_like(self, tensor: int, shape: Sequence[int]) -> int:
        """A new computed tensor, with another's type and grid."""
        added = copy(self.tensors[tensor])
        added.shape = list(shape)
        added.shapeSignature = None
        added.buffer = 0
        self.tensors.append(added)
        return len(self.tensors) - 1

    def new_step(self, name: str, inputs: list[int], output: int, options: object = None) -> Step:
        """A step that is not yet among `steps`."""
        code = getattr(schema.BuiltinOperator, name)
        codes = self.model.operatorCodes
        present = [flatbuffer_utils.get_builtin_code_from_operator_code(one) for one in codes]
        if code not in present:
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
            present.append(code)
        operator = schema.OperatorT(present.index(code), inputs, [output])
        if options is not None:
            kind = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = options
        return self._as_step(operator)

    def reshape(self, source: int, target: int) -> Step:
        return self.new_step("RESHAPE", [source, self.add_integers(self.shape(target))], target)

    def set_metadata(self, name: str, content: bytes) -> None:
        others = [entry for entry in self.model.metadata or () if entry.name != name.encode()]
        self.model.metadata = [*others, schema.MetadataT(name.encode(), self._add_buffer(content))]

    def name_only_the_ends(self) -> None:
        """Name the input and outputs as the signature does. Other names would only take room."""
        (signature,) = self.model.signatureDefs
        for tensor in self.tensors:
            tensor.name = None
        for entry in (*signature.inputs, *signature.outputs):
            self.tensors[entry.tensorIndex].name = entry.name
        self.subgraph.outputs = [entry.tensorIndex for entry in signature.outputs]

    def set_int8_versions(self) -> None:
        """The quantiser leaves the float versions, which a runtime that is too old would accept."""
        for step in self.steps:
            if any(self.is_int8(tensor) for tensor in step.inputs if tensor >= 0):
                code = self.model.operatorCodes[step.operator.opcodeIndex]
                code.version = max(code.version, _INT8_VERSIONS.get(step.name, 1))
        self.set_metadata("min_runtime_version", _OLDEST_INT8_RUNTIME.ljust(16, b"\0"))

    def order_for_memory(self) -> None:
        """Run first what adds least to the arena, so that a map is pooled before the next one."""
        waiting = self.steps
        self.steps = []
        unmade = {tensor for step in waiting for tensor in step.outputs}
        sizes = {tensor: self.size_in_bytes(tensor) for tensor in unmade}
        reads_left = Counter(tensor for step in waiting for tensor in set(step.inputs))

        def growth(step: Step) -> int:
            last_read = [tensor for tensor in set(step.inputs) if reads_left[tensor] == 1]
            freed = sum(sizes.get(tensor, 0) for tensor in last_read)
            return sum(sizes[tensor] for tensor in step.outputs) - freed

        while waiting:
            chosen = min((step for step in waiting if unmade.isdisjoint(step.inputs)), key=growth)
            waiting.remove(chosen)
            self.steps.append(chosen)
            unmade.difference_update(chosen.outputs)
            reads_left.subtract(set(chosen.inputs))

    def _drop_unused_codes(self) -> None:
        used = sorted({step.operator.opcodeIndex for step in self.steps})
        self.model.operatorCodes = [self.model.operatorCodes[index] for index in used]
        for step in self.steps:
            step.operator.opcodeIndex = used.index(step.operator.opcodeIndex)

    def to_bytes(self) -> bytes:
        self._drop_unused_codes()
        self.subgraph.operators = [step.operator for step in self.steps]
        # As arrays, since those are what the builder aligns and shares.
        for buffer in self.model.buffers:
            if buffer.data is not None:
                buffer.data = np.frombuffer(buffer.data, np.uint8)
        for tensor in self.tensors:
            if tensor.shape is not None:
                tensor.shape = np.array(tensor.shape, np.int32)
        builder = _Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
