"""The server's end of the learning process.

In a process of its own, learning never holds up a label, and can be ended at any moment.
"""

import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from .messages import Report, Request, Stopped
from .worker import work

SECONDS_TO_END = 2
ENDED = "The learning process ended, perhaps for lack of memory; start the command again."


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A process that starts inside inherits this, and so leaves Ctrl-C to the server."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class Learner:
    """Requests wait in line until the process takes them."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[Request | None] = SimpleQueue()

    def ask(self, request: Request) -> None:
        self._requests.put(request)

    @contextmanager
    def running(self, on_report: Callable[[Report], None]) -> Iterator[None]:
        """`on_report` is called from another thread."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=[theirs], daemon=True)

        def send() -> None:
            with suppress(OSError):
                for request in iter(self._requests.get, None):
                    ours.send(request)

        def receive() -> None:
            with suppress(EOFError, OSError):
                while True:
                    on_report(ours.recv())
            on_report(Stopped(ENDED, can_save=False))

        with _ignoring_ctrl_c():
            process.start()
        theirs.close()
        try:
            threading.Thread(target=send, daemon=True).start()
            threading.Thread(target=receive, daemon=True).start()
            yield
        finally:
            self._requests.put(None)
            process.terminate()
            process.join(SECONDS_TO_END)
            process.kill()
            process.join()
