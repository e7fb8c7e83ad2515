"""What ExecuTorch itself does, for a `Child`."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Method, Program, Runtime, Verification


def lower(program: bytes, metadata: dict[str, str]) -> tuple[bytes, tuple[str, ...]]:
    """The file, and the operators that XNNPACK did not take."""
    edge = to_edge_transform_and_lower(
        torch.export.load(io.BytesIO(program)),
        partitioner=[XnnpackPartitioner()],
        constant_methods=metadata,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    nodes = edge.exported_program().graph.nodes
    calls = [node.target for node in nodes if node.op == "call_function"]
    undelegated = tuple(call.__name__ for call in calls if hasattr(call, "_schema"))
    return edge.to_executorch().buffer, undelegated


@cache
def _load(path: Path) -> tuple[Program, Method]:
    """The program, and its `forward`, which lives no longer than it does."""
    # From bytes, because Windows cannot rename a file that is open.
    program = Runtime.get().load_program(path.read_bytes(), verification=Verification.Minimal)
    return program, program.load_method("forward")


def run(path: Path, batch: np.ndarray) -> list[np.ndarray]:
    _, forward = _load(path)
    rows = []
    for image in torch.from_numpy(batch).split(1):
        rows.append(forward.execute([image.clone(memory_format=torch.contiguous_format)]))
    return [np.concatenate(column) for column in zip(*rows, strict=True)]
