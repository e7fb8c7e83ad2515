"""TensorFlow Lite Micro, the runtime of microcontrollers: its operators, and a run of a file."""

from importlib.util import find_spec

from torch import Tensor

from ..errors import HybridsError
from . import tflite_file
from .backend import OutputTensors

NAME = "TensorFlow Lite Micro"
LARGEST_SIDE = 96
# The built-in operators, as MicroMutableOpResolver's Add methods spell them.
_OPERATORS = """
    Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo
    Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div Elu
    EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd
    Greater GreaterEqual HardSwish L2Normalization L2Pool2D LeakyRelu Less LessEqual Log LogSoftmax
    LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg
    NotEqual Pack Pad PadV2 Prelu Quantize ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear
    ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd
    SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Tanh
    Transpose TransposeConv Unpack ZerosLike
"""
_METHODS = {name.upper(): f"Add{name}" for name in _OPERATORS.split()}


def method_for(operator: str) -> str | None:
    """The resolver's method for an operator, as AddConv2D for CONV_2D. None if Micro lacks it."""
    return _METHODS.get(operator.replace("_", ""))


def installed() -> bool:
    return find_spec("tflite_micro") is not None


def run(file: tflite_file.Runtime, batch: Tensor) -> tuple[OutputTensors, int]:
    """The file's outputs with the reference kernels, and the smallest arena that gives them."""
    images = file.to_input(batch)
    try:
        arena = file.child("smallest_arena", file.path, images[0])
        arrays = file.child("run_in_micro", file.path, len(file.outputs), images, arena)
    except RuntimeError as error:
        raise HybridsError(f"{NAME} does not run this model: {error}") from error
    return file.from_outputs(arrays), arena
