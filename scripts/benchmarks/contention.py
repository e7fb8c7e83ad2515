"""How much longer `fit` takes beside busy processes, with the commands' passive waiting and with spinning threads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from timm_hybrids.output.markup import table

# 300,000 is what GNU OpenMP spins for when nothing is set.
WAITING = {
    "the commands' default": {},
    "spinning": {"OMP_WAIT_POLICY": "ACTIVE", "GOMP_SPINCOUNT": "300000"},
}


def seconds(busy: int, settings: dict[str, str], epochs: int, limit: float) -> str:
    own = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("OMP_", "GOMP_", "MKL_", "OPENBLAS_"))
    }
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        for _ in range(busy):
            stack.callback(
                stack.enter_context(
                    subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
                ).kill
            )
        command = [
            "fit",
            "digits",
            "--model",
            "hybrid_vit_nano_24",
            "--epochs",
            str(epochs),
            "--out",
            f"{out}/model",
        ]
        start = time.perf_counter()
        try:
            words = [sys.executable, "-m", "timm_hybrids", *command]
            subprocess.run(
                words, env=own | settings, check=True, capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            return f"over {limit:.0f}"
        return f"{time.perf_counter() - start:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--busy", type=int, nargs="+", default=[0, 1, 4], help="numbers of busy processes"
    )
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--limit", type=float, default=120, help="seconds for one run")
    args = parser.parse_args()
    rows = [
        [busy, *(seconds(busy, env, args.epochs, args.limit) for env in WAITING.values())]
        for busy in args.busy
    ]
    print(table(("Busy processes", *(f"{name}, s" for name in WAITING)), rows))
