"""Exporters and runtimes talk a lot about their own internals, and some configure logging when imported."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# ONNX Runtime reads this once, when it starts; without it, it reports usage to its publisher.
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


@contextmanager
def quiet() -> Iterator[None]:
    root = logging.getLogger()
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.disable, root.manager.disable)
        undo.callback(root.setLevel, root.level)
        undo.callback(setattr, root, "handlers", list(root.handlers))
        logging.disable(logging.CRITICAL)
        if _NO_TELEMETRY not in os.environ:
            os.environ[_NO_TELEMETRY] = "1"
            undo.callback(os.environ.pop, _NO_TELEMETRY)
        yield
