"""How the tests' processes are set up. The one that only hands out tests imports no torch."""

import gc
import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
os.environ |= {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", "TIMM_HYBRIDS_CACHE": "off"}
# The tests start many interpreters, each of which would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# In the workers, glibc would hand every large tensor's pages back to the system, and fault them in again.
os.environ |= {"MALLOC_TRIM_THRESHOLD_": "2000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}


def pytest_collection(session):
    if not session.config.pluginmanager.has_plugin("dsession"):
        gc.disable()
        session.config.pluginmanager.import_plugin("shared_fixtures")


def pytest_collection_finish():
    """The collector would spend a fifth of an export's time walking over the libraries' objects."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
