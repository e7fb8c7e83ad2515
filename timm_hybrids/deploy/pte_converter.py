"""What ExecuTorch itself does, for a `Child`."""

import io
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime, Verification


def lower(program: bytes, metadata: dict[str, str]) -> tuple[bytes, tuple[str, ...]]:
    """The file, and the operators that XNNPACK did not take."""
    edge = to_edge_transform_and_lower(
        torch.export.load(io.BytesIO(program)),
        partitioner=[XnnpackPartitioner()],
        constant_methods=metadata,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    calls = [
        node.target for node in edge.exported_program().graph.nodes if node.op == "call_function"
    ]
    return edge.to_executorch().buffer, tuple(
        call.__name__ for call in calls if hasattr(call, "_schema")
    )


@cache
def load(path: Path) -> tuple[Any, Any]:
    """The program, and its `forward`, which lives no longer than it does."""
    # From bytes, because Windows cannot rename a file that is open.
    program = Runtime.get().load_program(path.read_bytes(), verification=Verification.Minimal)
    return program, program.load_method("forward")


def run(path: Path, batch: np.ndarray) -> list[np.ndarray]:
    images = (
        torch.from_numpy(image)[None].clone(memory_format=torch.contiguous_format)
        for image in batch
    )
    return [
        np.concatenate(column)
        for column in zip(*(load(path)[1].execute([one]) for one in images), strict=True)
    ]
