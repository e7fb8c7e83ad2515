"""The ONNX back end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from ..errors import HybridsError
from .attention import plain_attention
from .backend import Conversion, OutputTensors, Written, require_extra
from .graph import aten, calls_of
from .int8 import lowered
from .onnx_int8 import (
    drop_empty_shifts,
    means_as_products,
    propagate_by_rows,
    spell_layer,
    spell_skips,
)
from .relayout import plain_operators
from .resize import pixel_dtype

NAME = "ONNX Runtime"
OPSET = 20  # The first with GELU, and the last that ONNX Runtime 1.17 reads.
# Protocol buffers end at 2 GiB, and the graph needs some of that.
MAX_WEIGHT_BYTES = 2**31 - 2**25


def require_packages() -> None:
    require_extra("export", "onnx", "onnxscript", "onnxruntime")


def _require_room(model: nn.Module) -> None:
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise HybridsError(
            f"The weights take {weight_bytes / 2**30:.1f} GiB, and an ONNX file holds under 2 GiB; "
            "export in int8 or to .pte, or call torch.onnx.export with external_data=True."
        )


def _add_tiny(x: Tensor, eps: float) -> Tensor:
    return (x * 2**40 + eps * 2**40) * 2**-40


def _protect_tiny_terms(graph: fx.GraphModule) -> None:
    """The exporter would take them for zero and drop them, and a blank image would give 0 / 0."""
    for call in calls_of(graph, aten.add.Tensor):
        term = call.args[1]
        if isinstance(term, float) and 0 < term < 1e-7:
            call.target = _add_tiny


def write(conversion: Conversion, path: Path) -> Written:
    """The file takes any batch size and, with `resize`, any height, width and channels."""
    import onnx

    from .onnx_cleanup import drop_round_trips, drop_shape_arithmetic, join_slices

    graph, written = lowered(conversion, spell_layer, for_onnx=True)
    if written.int8_layers:
        means_as_products(graph)
        propagate_by_rows(graph)
        drop_empty_shifts(graph)
        plain_attention(graph, flatten_heads=False)
    spell_skips(graph)
    _protect_tiny_terms(graph)
    plain_operators(graph)
    _require_room(graph)

    model: nn.Module = graph
    example = conversion.example
    free_axes = ["batch"]
    if conversion.resize is not None:
        model = nn.Sequential(conversion.resize, graph)
        example = torch.zeros(2, 5, 7, 3, dtype=pixel_dtype(conversion.resize.preprocessing))
        free_axes += ["height", "width", "channels"]
    program = torch.onnx.export(
        model.eval(),
        (example,),
        input_names=["images"],
        output_names=conversion.output_names,
        opset_version=OPSET,
        dynamic_shapes=(dict(enumerate(free_axes)),),
        verbose=False,
    )
    assert program is not None
    drop_shape_arithmetic(program.model)
    if written.int8_layers:
        drop_round_trips(program.model)
        join_slices(program.model)
    for node in program.model.graph:  # The exporter's stack traces hold local paths.
        node.metadata_props.clear()
    program.model.metadata_props.update(conversion.metadata)
    opset = onnx.helper.make_opsetid("", OPSET)
    program.model.ir_version = onnx.helper.find_min_ir_version_for([opset])
    program.save(path, external_data=False)
    return written


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """ONNX Runtime reports usage to its publisher, unless this is set when it starts."""
    name = "ORT_DISABLE_TELEMETRY"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)


class Runtime:
    def __init__(self, path: Path) -> None:
        with _without_telemetry():
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            options.log_severity_level = 4
            # PyTorch runs in between, and needs the cores.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            # From bytes, because Windows cannot rename a file that is open.
            self.session = onnxruntime.InferenceSession(
                path.read_bytes(), options, providers=["CPUExecutionProvider"]
            )

    def __call__(self, batch: Tensor) -> OutputTensors:
        arrays = self.session.run(None, {"images": batch.contiguous().numpy()})
        return tuple(torch.from_numpy(array) for array in arrays)
