"""`fit` against timm's train.py on Fashion-MNIST, and how its time and memory grow.

It runs on Linux, and needs TIMM_CHECKOUT.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import numpy as np

from timm_hybrids.data.reader import read_data
from timm_hybrids.output.markup import table

MODELS = ("hybrid_vit_lab_24", "edgevit_nano_24", "hybrid_vit_nano_24")
FEW = 6000
MANY = 60_000
BATCH_SIZE = 64  # The default for these images.
# train.py's mean rate, in the last line of an epoch.
EPOCH_RATE = r"Train:.*100%.*?\([\d.]+s, *([\d.]+)/s\)"


class Finished(NamedTuple):
    stdout: str
    stderr: str
    seconds: float
    peak_megabytes: float


def python(*argv: object, cwd: str) -> Finished:
    start = time.perf_counter()
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        command = [sys.executable, *map(str, argv)]
        process = subprocess.Popen(command, cwd=cwd, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)  # Only this gives one child's peak memory.
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(err.read())
        return Finished(
            stdout=out.read(),
            stderr=err.read(),
            seconds=seconds,
            peak_megabytes=usage.ru_maxrss / 1024,
        )


def timm_hybrids(command: str, images: int, model: str, epochs: int, folder: str) -> Finished:
    """Runs `fit` or `prepare`, into a subfolder of that name."""
    flags = ["--model", model, "--epochs", epochs, "--out", command, "--force", "--json"]
    return python("-m", "timm_hybrids", command, f"{images}.npz", *flags, cwd=folder)


def write_data(folder: str) -> None:
    data = read_data("fashion-mnist")
    images = np.stack([data.image(row, "white") for row in range(MANY)])
    for count in (FEW, MANY):
        np.savez(Path(folder, f"{count}.npz"), images=images[:count], labels=data.labels[:count])


def fit_rate(model: str, folder: str) -> float:
    """Images a second, in the fastest epoch."""
    report = json.loads(timm_hybrids("fit", FEW, model, epochs=3, folder=folder).stdout)
    batches = report["images_by_split"]["train"] // BATCH_SIZE
    fastest = min(epoch["seconds"] for epoch in report["epochs"])
    return batches * BATCH_SIZE / fastest


def train_py_rate(model: str, folder: str) -> float:
    """Images a second, in the fastest epoch."""
    timm_hybrids("prepare", FEW, model, epochs=3, folder=folder)
    script = Path(os.environ["TIMM_CHECKOUT"], "train.py").resolve()
    log = python(script, "-c", "prepare/train.yaml", "--experiment", model, cwd=folder).stderr
    return max(float(rate) for rate in re.findall(EPOCH_RATE, log))


def speed_table(folder: str) -> str:
    rows = []
    for model in MODELS:
        ours = fit_rate(model, folder)
        theirs = train_py_rate(model, folder)
        rows.append([model, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}×"])
    return table(("Model", "fit, images/s", "train.py, images/s", "Ratio"), rows)


def growth_table(folder: str) -> str:
    rows = []
    for count in (FEW, MANY):
        run = timm_hybrids("fit", count, "hybrid_vit_nano_24", epochs=1, folder=folder)
        rows.append([f"{count:,}", f"{run.seconds:.0f}", f"{run.peak_megabytes:.0f}"])
    return table(("Images", "Seconds", "Peak MB"), rows)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write_data(scratch)
        print(speed_table(scratch), end="\n\n")
        print(growth_table(scratch))
