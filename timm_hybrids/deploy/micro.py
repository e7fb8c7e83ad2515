"""TensorFlow Lite Micro, the runtime of microcontrollers: the operators that a file needs, and a run of it."""

from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from ..errors import HybridsError
from . import tflite_file
from .backend import Outputs

NAME = "TensorFlow Lite Micro"
LARGEST_SIDE = 96
# The built-in operators, as MicroMutableOpResolver's Add methods spell them.
_METHODS = """
    Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo Cast Ceil
    Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div Elu EmbeddingLookup Equal Exp ExpandDims
    Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd Greater GreaterEqual HardSwish L2Normalization L2Pool2D
    LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum
    MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear
    ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split
    SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose TransposeConv Unpack ZerosLike
"""


def method_for(operator: str) -> str | None:
    """The resolver's method that registers an operator, such as AddConv2D for CONV_2D. None if Micro lacks it."""
    return next(
        (f"Add{name}" for name in _METHODS.split() if name.upper() == operator.replace("_", "")),
        None,
    )


def operators_in(path: Path) -> tuple[str, ...]:
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.convert_bytearray_to_object(path.read_bytes())
    return tuple(
        sorted(
            {
                flatbuffer_utils.opcode_to_name(model, code)
                for code in range(len(model.operatorCodes))
            }
        )
    )


def installed() -> bool:
    return find_spec("tflite_micro") is not None


def run(path: Path, batch: Tensor) -> tuple[Outputs, int]:
    """The file's outputs, and the size of the arena that gave them."""
    file = tflite_file.Runtime(path)
    try:
        arrays, arena = file.child("run_in_micro", path, len(file.outputs), file.to_input(batch))
    except RuntimeError as error:
        raise HybridsError(f"{NAME} does not run this model: {error}") from error
    return file.from_outputs(arrays), arena
