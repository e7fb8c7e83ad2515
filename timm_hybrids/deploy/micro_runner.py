"""A script that runs a folder's model.tflite on inputs.npy in TensorFlow Lite Micro, in the smallest arena it can find.

It writes outputs.npz. The size that Micro itself reports can be too small to run in.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
from tflite_micro import runtime

_STEP, _MOST = 1024, 2**26


def _runs(content: bytes, image: np.ndarray, arena: int) -> bool:
    def attempt() -> None:
        interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena)
        interpreter.set_input(image[None], 0)
        interpreter.invoke()

    # Forked, since an arena that is too small can crash the interpreter.
    process = multiprocessing.get_context("fork").Process(target=attempt)
    process.start()
    process.join()
    return process.exitcode == 0


def main(folder: Path) -> None:
    content, inputs = (folder / "model.tflite").read_bytes(), np.load(folder / "inputs.npy")
    outputs = len(runtime.convert_bytearray_to_object(content).subgraphs[0].outputs)
    if not _runs(content, inputs[0], _MOST):
        sys.exit(f"it needs over {_MOST >> 20} MiB, or an operator in a form that Micro lacks.")
    arena, step = _MOST, _MOST // 2
    while step >= _STEP:
        if _runs(content, inputs[0], arena - step):
            arena -= step
        step //= 2
    interpreter, rows = runtime.Interpreter.from_bytes(content, arena_size=arena), []
    for image in inputs:
        interpreter.set_input(image[None], 0)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(outputs)])
    np.savez(folder / "outputs.npz", *map(np.concatenate, zip(*rows, strict=True)), arena=arena)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
