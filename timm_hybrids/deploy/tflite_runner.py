"""What the interpreters of LiteRT and of TensorFlow Lite Micro do, for a `Child`."""

import multiprocessing
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

_STEP, _MOST = 1024, 2**26


@cache
def _load(path: Path, threads: int) -> tuple[Interpreter, Any, Any]:
    # From bytes, because Windows cannot rename a file that is open.
    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
    interpreter.allocate_tensors()
    return interpreter, *interpreter.get_input_details(), interpreter.get_output_details()


def ends(path: Path, threads: int) -> tuple[Any, Any]:
    """What LiteRT tells of the input, and of each output."""
    return _load(path, threads)[1:]


def run(path: Path, threads: int, images: np.ndarray) -> list[np.ndarray]:
    (interpreter, given, outputs), rows = _load(path, threads), []
    for image in images:
        interpreter.set_tensor(given["index"], image[None])
        interpreter.invoke()
        rows.append([interpreter.get_tensor(output["index"]) for output in outputs])
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def run_in_micro(path: Path, outputs: int, images: np.ndarray) -> tuple[list[np.ndarray], int]:
    """The outputs, in the smallest arena that runs. The size that Micro itself reports can be too small."""
    from tflite_micro import runtime

    def answers(arena: int, images: np.ndarray) -> list[np.ndarray]:
        interpreter, rows = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=arena), []
        for image in images:
            interpreter.set_input(image[None], 0)
            interpreter.invoke()
            rows.append([interpreter.get_output(index).copy() for index in range(outputs)])
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    def runs(arena: int) -> bool:
        # Forked, since an arena that is too small can crash the interpreter.
        process = multiprocessing.get_context("fork").Process(
            target=answers, args=(arena, images[:1])
        )
        process.start()
        process.join()
        return process.exitcode == 0

    if not runs(_MOST):
        sys.exit(f"it needs over {_MOST >> 20} MiB, or an operator in a form that Micro lacks.")
    arena, step = _MOST, _MOST // 2
    while step >= _STEP:
        arena, step = arena - step * runs(arena - step), step // 2
    return answers(arena, images), arena
