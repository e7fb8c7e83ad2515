"""What Python calls at start-up: through the .start file from 3.15 on (PEP 829), and through the .pth file before."""

import os


def install() -> None:
    if os.environ.get("TIMM_HYBRIDS_AUTOLOAD") != "0":
        try:  # noqa: SIM105 - contextlib would slow every start of Python.
            __import__("timm_hybrids")
        except ModuleNotFoundError:  # An editable install whose clone has moved.
            pass
