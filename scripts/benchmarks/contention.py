"""How long `fit` takes beside busy processes, with passive waiting and with spinning threads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from timm_hybrids.output.markup import table

# 300,000 is what GNU OpenMP spins for when nothing is set.
WAITING = {
    "the commands' default": {},
    "spinning": {"OMP_WAIT_POLICY": "ACTIVE", "GOMP_SPINCOUNT": "300000"},
}
THREAD_SETTINGS = ("OMP_", "GOMP_", "MKL_", "OPENBLAS_")


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


def fit_seconds(settings: dict[str, str], epochs: int, limit: float) -> str:
    """Under these settings of the threads, and no inherited ones."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(THREAD_SETTINGS)
    }
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", "hybrid_vit_nano_24", "--epochs", str(epochs)]
        command = [sys.executable, "-m", "timm_hybrids", "fit", "digits", *flags]
        command += ["--out", f"{folder}/model"]
        start = time.perf_counter()
        try:
            subprocess.run(
                command, env=inherited | settings, check=True, capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            return f"over {limit:.0f}"
        return f"{time.perf_counter() - start:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--busy", type=int, nargs="+", default=[0, 1, 4], help="numbers of busy processes"
    )
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--limit", type=float, default=120, help="seconds for one run")
    args = parser.parse_args()
    rows = []
    for busy in args.busy:
        with busy_processes(busy):
            seconds = [fit_seconds(way, args.epochs, args.limit) for way in WAITING.values()]
        rows.append([busy, *seconds])
    print(table(("Busy processes", *(f"{name}, s" for name in WAITING)), rows))


if __name__ == "__main__":
    main()
