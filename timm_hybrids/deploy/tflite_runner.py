"""What the interpreters of LiteRT and of TensorFlow Lite Micro do, for a `Child`."""

import multiprocessing
import sys
from functools import cache
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

_ARENA_STEP = 1024
_LARGEST_ARENA = 2**26


@cache
def _load(path: Path, threads: int) -> Interpreter:
    # From bytes, because Windows cannot rename a file that is open.
    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
    interpreter.allocate_tensors()
    return interpreter


@cache
def ends(path: Path, threads: int) -> list[dict]:
    """What LiteRT tells of the input, and then of each output."""
    interpreter = _load(path, threads)
    return [*interpreter.get_input_details(), *interpreter.get_output_details()]


def _joined(rows: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def run(path: Path, threads: int, images: np.ndarray) -> list[np.ndarray]:
    interpreter = _load(path, threads)
    input_index, *output_indices = (end["index"] for end in ends(path, threads))
    rows = []
    for image in images:
        interpreter.set_tensor(input_index, image[None])
        interpreter.invoke()
        rows.append([interpreter.get_tensor(index) for index in output_indices])
    return _joined(rows)


def run_in_micro(path: Path, outputs: int, images: np.ndarray, arena: int) -> list[np.ndarray]:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=arena)
    rows = []
    for image in images:
        interpreter.set_input(image[None], 0)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(outputs)])
    return _joined(rows)


def smallest_arena(path: Path, image: np.ndarray) -> int:
    """The smallest in which Micro runs the file. The size that Micro reports can be too small."""
    from tflite_micro import runtime  # noqa: F401  # Once, and not in each fork.

    def runs_in(arena: int) -> bool:
        # Forked, since an arena that is too small can crash the interpreter.
        forking = multiprocessing.get_context("fork")
        process = forking.Process(target=run_in_micro, args=(path, 1, image[None], arena))
        process.start()
        process.join()
        return process.exitcode == 0

    if not runs_in(_LARGEST_ARENA):
        sys.exit(f"it needs over {_LARGEST_ARENA >> 20} MiB, or an operator that Micro lacks.")
    arena = _LARGEST_ARENA
    step = _LARGEST_ARENA // 2
    while step >= _ARENA_STEP:
        if runs_in(arena - step):
            arena -= step
        step //= 2
    return arena
