"""Takes the arithmetic on the batch size out of an ONNX graph, since OpenCV 4 cannot follow it."""

import numpy as np
from numpy.typing import ArrayLike
from onnxscript import ir, optimizer


def _pattern(value: ir.Value) -> list[int] | None:
    """The value's shape with -1 for the side that varies, if exactly one does."""
    sides = [side if isinstance(side, int) else -1 for side in value.shape or ()]
    return sides if sides.count(-1) == 1 else None


def drop_shape_arithmetic(model: ir.Model) -> None:
    graph, images = model.graph, model.graph.inputs[0]

    def constant(node: ir.Node, role: str, values: ArrayLike, dtype: type = np.int64) -> ir.Value:
        value = ir.Value(name=f"{node.name}_{role}", const_value=ir.tensor(np.array(values, dtype)))
        graph.register_initializer(value)
        return value

    def before(node: ir.Node, operator: str, *inputs: ir.Value) -> ir.Value:
        graph.insert_before(node, added := ir.node(operator, inputs))
        return added.outputs[0]

    for node in list(graph):
        if node.op_type not in ("Reshape", "Expand") or not (
            sides := _pattern(output := node.outputs[0])
        ):
            continue
        source = node.inputs[0]
        if node.op_type == "Reshape":
            node.replace_input_with(1, constant(node, "shape", sides))
            node.attributes.pop("allowzero", None)
        elif source.shape == output.shape:
            output.replace_all_uses_with(source)
        elif (
            source.const_value is not None
            and _pattern(images)
            and output.shape[0] == images.shape[0]
        ):
            # A token for each image is the token plus a zero for each image.
            ends = [
                constant(node, *one)
                for one in (("start", [0] * 3), ("end", [1] * 3), ("axes", [1, 2, 3]))
            ]
            column = constant(node, "column", [-1] + [1] * (len(sides) - 1))
            pixel = before(node, "Reshape", before(node, "Slice", images, *ends), column)
            if source.dtype == images.dtype:
                token = np.broadcast_to(source.const_value.numpy(), [1, *sides[1:]])
                zero = before(
                    node, "Mul", pixel, constant(node, "zeros", np.zeros_like(token), np.float32)
                )
                output.replace_all_uses_with(
                    before(node, "Add", zero, constant(node, "token", token, np.float32))
                )
    optimizer.remove_unused_nodes(model)
