"""The learning process, as the server sees it.

In a process of its own, learning never holds up a label, and can be ended at any moment. This
module imports nothing heavy, so that both processes can load torch at the same time.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .messages import Report, Request

SECONDS_TO_END = 2


def _end_with_the_server() -> None:
    server = multiprocessing.parent_process()
    assert server
    server.join()
    os._exit(0)


def _learn(connection: Connection) -> None:
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    gc.disable()  # The collector would take a third of the import's time.
    from .worker import work

    gc.freeze()
    gc.enable()
    work(connection)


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

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._requests: SimpleQueue[Request | None] = SimpleQueue()
        threading.Thread(target=self._send, daemon=True).start()

    def _send(self) -> None:
        with suppress(OSError):
            for request in iter(self._requests.get, None):
                self._connection.send(request)

    def ask(self, request: Request | None) -> None:
        """None is the last."""
        self._requests.put(request)

    def report_to(self, on_report: Callable[[Report], None], on_end: Callable[[], None]) -> None:
        """Both are called from another thread."""

        def receive() -> None:
            with suppress(EOFError, OSError):
                while True:
                    on_report(self._connection.recv())
            on_end()

        threading.Thread(target=receive, daemon=True).start()


@contextmanager
def running_learner() -> Iterator[Learner]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_learn, args=[theirs], daemon=True)
    learner = Learner(ours)
    with _ignoring_ctrl_c():
        process.start()
    try:
        theirs.close()
        yield learner
    finally:
        learner.ask(None)
        process.terminate()
        process.join(SECONDS_TO_END)
        process.kill()
        process.join()
