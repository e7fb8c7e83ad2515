"""Keeping Ctrl-C from throwing away work that is nearly done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def finishing() -> Iterator[threading.Event]:
    """The first Ctrl-C inside only sets the event; a second one stops the work."""
    pressed = threading.Event()
    usual_handler = signal.getsignal(signal.SIGINT)
    if not callable(usual_handler) or threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note(number: int, frame: FrameType | None) -> None:
        if pressed.is_set():
            usual_handler(number, frame)
        pressed.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual_handler)
