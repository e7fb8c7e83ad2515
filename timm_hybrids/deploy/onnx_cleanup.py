"""Takes out of an exported ONNX graph what runtimes cannot follow, or would spend time on."""

import numpy as np
from numpy.typing import ArrayLike
from onnxscript import ir, optimizer


def _shape_with_one_free_side(value: ir.Value) -> list[int] | None:
    """The value's shape with -1 for the side that varies, if exactly one does."""
    sides = [side if isinstance(side, int) else -1 for side in value.shape or ()]
    return sides if sides.count(-1) == 1 else None


def _constant(node: ir.Node, role: str, values: ArrayLike, dtype: type = np.int64) -> ir.Value:
    value = ir.Value(name=f"{node.name}_{role}", const_value=ir.tensor(np.array(values, dtype)))
    node.graph.register_initializer(value)
    return value


def _insert_before(node: ir.Node, operator: str, *inputs: ir.Value) -> ir.Value:
    added = ir.node(operator, inputs)
    node.graph.insert_before(node, added)
    return added.outputs[0]


def _repeats_a_token(expand: ir.Node, images: ir.Value) -> bool:
    """Whether it gives each image a copy of one constant."""
    token = expand.inputs[0]
    if token.const_value is None or token.dtype != images.dtype:
        return False
    if _shape_with_one_free_side(images) is None:
        return False
    return expand.outputs[0].shape[0] == images.shape[0]


def _token_for_each_image(expand: ir.Node, images: ir.Value, sides: list[int]) -> ir.Value:
    """That is the token plus zero times a pixel of each image."""
    token = np.broadcast_to(expand.inputs[0].const_value.numpy(), [1, *sides[1:]])
    starts = _constant(expand, "start", [0, 0, 0])
    ends = _constant(expand, "end", [1, 1, 1])
    axes = _constant(expand, "axes", [1, 2, 3])
    pixels = _insert_before(expand, "Slice", images, starts, ends, axes)
    column_shape = _constant(expand, "column", [-1] + [1] * (len(sides) - 1))
    column = _insert_before(expand, "Reshape", pixels, column_shape)
    zeros = _constant(expand, "zeros", np.zeros_like(token), np.float32)
    zeros = _insert_before(expand, "Mul", column, zeros)
    return _insert_before(expand, "Add", zeros, _constant(expand, "token", token, np.float32))


def drop_shape_arithmetic(model: ir.Model) -> None:
    """OpenCV 4 cannot follow arithmetic on the batch size."""
    images = model.graph.inputs[0]
    for node in list(model.graph):
        if node.op_type not in ("Reshape", "Expand"):
            continue
        source = node.inputs[0]
        output = node.outputs[0]
        sides = _shape_with_one_free_side(output)
        if sides is None:
            continue
        if node.op_type == "Reshape":
            node.replace_input_with(1, _constant(node, "shape", sides))
            node.attributes.pop("allowzero", None)
        elif source.shape == output.shape:
            output.replace_all_uses_with(source)
        elif _repeats_a_token(node, images):
            output.replace_all_uses_with(_token_for_each_image(node, images, sides))
    optimizer.remove_unused_nodes(model)


def _grid_of(node: ir.Node) -> list[bytes]:
    return [value.const_value.tobytes() for value in node.inputs[1:]]


def drop_round_trips(model: ir.Model) -> None:
    """Use bytes as they are, where they would be made floats only to be put on the same grid."""
    for node in list(model.graph):
        source = node.inputs[0].producer() if node.op_type == "QuantizeLinear" else None
        if source is None or source.op_type != "DequantizeLinear":
            continue
        if _grid_of(source) == _grid_of(node):
            node.outputs[0].replace_all_uses_with(source.inputs[0])
    optimizer.remove_unused_nodes(model)


def _bounds_of(node: ir.Node | None) -> np.ndarray | None:
    """A row each for a slice's starts, ends, axes and steps. None unless all are constants."""
    if node is None or node.op_type != "Slice" or len(node.inputs) != 5:
        return None
    if any(value is None or value.const_value is None for value in node.inputs[1:]):
        return None
    return np.stack([value.const_value.numpy() for value in node.inputs[1:]])


def join_slices(model: ir.Model) -> None:
    """Take every nth row and column in one step, so that the rows are not copied whole."""
    for node in list(model.graph):
        second = _bounds_of(node)
        if second is None:
            continue
        earlier = node.inputs[0].producer()
        first = _bounds_of(earlier)
        if first is None:
            continue
        starts, ends, axes, steps = np.concatenate([first, second], axis=1)
        if axes.min() < 0 or len(set(axes)) < len(axes):
            continue
        node.replace_input_with(0, earlier.inputs[0])
        bounds = {"starts": starts, "ends": ends, "axes": axes, "steps": steps}
        for position, (role, values) in enumerate(bounds.items(), start=1):
            node.replace_input_with(position, _constant(node, role, values))
    optimizer.remove_unused_nodes(model)
