"""The entry point: one line for a user's mistake, and nothing but the result on stdout."""

import io
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Any

from ..errors import ON_COMMAND_LINE, HybridsError, one_line, suggest
from .parser import COMMANDS, make_parser

# The last two are what a shell reports for a process that SIGINT or SIGPIPE ended.
_MISTAKE = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {one_line(message)}", file=sys.stderr)


def _wait_passively() -> None:
    """Make idle threads sleep soon, since on a busy machine they take the working one's core.

    The libraries read these settings when they load, and a user's own win.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # 2**4 cycles, in place of 2**28.


def _as_ctrl_c(_: int, frame: FrameType | None) -> None:
    """Do whatever Ctrl-C does just now; training, for one, first keeps its best model."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):  # A shell starts background jobs with Ctrl-C ignored.
        raise KeyboardInterrupt
    handler(signal.SIGINT, frame)


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, _as_ctrl_c)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def _choose_stdout_encoding() -> None:
    """UTF-8 for a redirected result, which Windows would write in its ANSI code page.

    A terminal keeps its encoding, and a character that it lacks is escaped.
    """
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    keeps_encoding = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
    sys.stdout.reconfigure(encoding=None if keeps_encoding else "utf-8", errors="backslashreplace")


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Shows each warning once, as one line."""
    shown = set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            _complain("warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


def _refuse_misspelt(command: str) -> None:
    if command in COMMANDS:
        return
    hint = suggest(command, COMMANDS)
    if hint:
        raise HybridsError(f"Unknown command {command}.{hint}")


def _run(argv: Sequence[str]) -> int:
    if argv:
        _refuse_misspelt(argv[0])
    args = make_parser().parse_args(argv)
    args.argv = argv
    _choose_stdout_encoding()
    with _warnings_as_lines():
        with redirect_stdout(sys.stderr):  # Libraries print, too.
            result = args.run(args)
        if args.json:
            print(json.dumps(result.document(), indent=1))
        else:
            result.show()
    return result.status


def main(argv: Sequence[str] | None = None) -> int:
    token = ON_COMMAND_LINE.set(True)
    try:
        _wait_passively()
        with _sigterm_as_ctrl_c():
            return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        _complain("interrupted", "stopped by Ctrl-C or SIGTERM; no existing output was changed.")
        return _INTERRUPTED
    except BrokenPipeError:
        # Or else Python would fail again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (HybridsError, OSError) as error:
        _complain("error", error)
        return _MISTAKE
    finally:
        ON_COMMAND_LINE.reset(token)
