"""A file of this folder in a process of its own.

The converters rearrange logging and warning filters, Micro aborts on what it cannot run, and all
of them write to stderr.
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

    def __init__(self, file_name: str) -> None:
        script = Path(__file__).with_name(file_name)
        with ExitStack() as cleanup:
            self.log = cleanup.enter_context(TemporaryFile())
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(script)],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
            )
            # Closing the pipe to a process that died raises this.
            cleanup.enter_context(suppress(OSError))
            cleanup.enter_context(self.process)
            cleanup.callback(self.process.kill)
            weakref.finalize(self, cleanup.pop_all().close)

    def __call__(self, function: str, *arguments: object, **keywords: object) -> Any:
        """Raises RuntimeError with the last line that the process wrote, if it fails."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump((function, arguments, keywords), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, OSError):
            raise RuntimeError(self._last_line()) from None

    def _last_line(self) -> str:
        status = self.process.wait()
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {status}"


def _serve(script: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not get among the replies.
    gc.set_threshold(200_000)  # The collector would take much of a converter's time.
    functions = run_path(script)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, arguments, keywords = pickle.load(requests)
        pickle.dump(functions[function](*arguments, **keywords), replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
