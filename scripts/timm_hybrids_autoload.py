"""What Python calls at start-up.

From 3.15 on it does so through the .start file (PEP 829), and before through the .pth file.
"""

import os


def install() -> None:
    if os.environ.get("TIMM_HYBRIDS_AUTOLOAD") != "0":
        try:  # noqa: SIM105 - contextlib would slow every start of Python.
            __import__("timm_hybrids")
        except ModuleNotFoundError:  # An editable install whose clone has moved.
            pass
