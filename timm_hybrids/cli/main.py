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


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {one_line(message)}", file=sys.stderr)


def _wait_passively() -> None:
    """Make idle threads sleep soon. Beside busy processes, spinning ones keep the one with the work off its core.

    The libraries read these when they load, and a user's own settings win.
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


def _run(argv: Sequence[str]) -> int:
    if argv and argv[0] not in COMMANDS and (hint := suggest(argv[0], COMMANDS)):
        raise HybridsError(f"Unknown command {argv[0]}.{hint}")
    args = make_parser().parse_args(argv)
    args.argv = argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write a redirected result in its ANSI code page. A label that a terminal lacks is escaped.
        chosen = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=None if chosen else "utf-8", errors="backslashreplace")
    seen = set()

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            _complain("warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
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
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HybridsError, OSError) as error:
        _complain("error", error)
        return 2
    finally:
        ON_COMMAND_LINE.reset(token)
