"""The entry point: one line for a user's mistake, and nothing but the result on stdout."""

import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from ..errors import ON_COMMAND_LINE, HybridsError
from .parser import make_parser


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _run(argv: Sequence[str]) -> int:
    args = make_parser().parse_args(argv)
    args.argv = argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label that the terminal cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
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
    return int(result.status)


def main(argv: Sequence[str] | None = None) -> int:
    token = ON_COMMAND_LINE.set(True)
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        _complain("interrupted", "stopped by Ctrl-C; no existing output was changed.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HybridsError, OSError) as error:
        _complain("error", error)
        return 2
    finally:
        ON_COMMAND_LINE.reset(token)
