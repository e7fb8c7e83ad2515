"""A file of this folder in a process of its own.

The converters rearrange logging and warning filters, Micro aborts on what it cannot run, and all write to stderr.
"""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from runpy import run_path
from tempfile import TemporaryFile
from typing import Any


class Child:
    """Calls the file's functions by name. The process ends when this object goes."""

    def __init__(self, name: str) -> None:
        command = [sys.executable, "-P", __file__, str(Path(__file__).with_name(name))]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        with ExitStack() as stack:
            self.log, pipe = stack.enter_context(TemporaryFile()), subprocess.PIPE
            process = subprocess.Popen(
                command, env=environment, stdin=pipe, stdout=pipe, stderr=self.log
            )
            stack.enter_context(suppress(OSError))  # From closing the pipe to a process that died.
            self.process: Any = stack.enter_context(process)
            stack.callback(process.kill)
            weakref.finalize(self, stack.pop_all().close)

    def __call__(self, function: str, *arguments: Any) -> Any:
        """Raises RuntimeError with the last line that the process wrote, if it fails."""
        with suppress(EOFError, OSError):
            pickle.dump((function, arguments), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        status = self.process.wait()
        self.log.seek(0)
        raise RuntimeError(
            [
                f"exit status {status}",
                *self.log.read().decode(errors="replace").strip().splitlines(),
            ][-1]
        )


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not get among the replies.
    gc.set_threshold(200_000)  # The collector would take much of a converter's time.
    functions = run_path(sys.argv[1])
    requests: Any = sys.stdin.buffer
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        pickle.dump(functions[function](*arguments), replies)
        replies.flush()
