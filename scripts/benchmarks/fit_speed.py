"""`fit` against timm's train.py on Fashion-MNIST, and how its time and memory grow. Linux; needs TIMM_CHECKOUT."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np

from timm_hybrids.data.reader import read_data
from timm_hybrids.output.markup import table


def run(*argv: object, cwd: str) -> tuple[str, str, float, float]:
    """Stdout, stderr, seconds and peak megabytes of a Python process."""
    start = time.perf_counter()
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        process = subprocess.Popen(
            [sys.executable, *map(str, argv)], cwd=cwd, stdout=out, stderr=err
        )
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0), err.seek(0)
        if status:
            sys.exit(err.read())
        return out.read(), err.read(), time.perf_counter() - start, usage.ru_maxrss / 1024


def main(folder: str) -> None:
    data = read_data("fashion-mnist")
    images = np.stack([data.image(row, "white") for row in range(60_000)])
    for count in (6000, 60_000):
        np.savez(Path(folder, f"{count}.npz"), images=images[:count], labels=data.labels[:count])
    rows = []
    for model in ("hybrid_vit_lab_24", "edgevit_nano_24", "hybrid_vit_nano_24"):
        job = ["6000.npz", "--model", model, "--epochs", 3, "--force", "--json"]
        report = json.loads(run("-m", "timm_hybrids", "fit", *job, "--out", "fit", cwd=folder)[0])
        ours = (
            report["images_by_split"]["train"]
            // 64
            * 64
            / min(epoch["seconds"] for epoch in report["epochs"])
        )
        run("-m", "timm_hybrids", "prepare", *job, "--out", "job", cwd=folder)
        script = Path(os.environ["TIMM_CHECKOUT"], "train.py").resolve()
        log = run(script, "-c", "job/train.yaml", "--experiment", model, cwd=folder)[1]
        theirs = max(map(float, re.findall(r"Train:.*100%.*?\([\d.]+s, *([\d.]+)/s\)", log)))
        rows.append([model, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}×"])
    print(table(("Model", "fit, images/s", "train.py, images/s", "Ratio"), rows), end="\n\n")
    rows = []
    for count in (6000, 60_000):
        job = [
            f"{count}.npz",
            "--model",
            "hybrid_vit_nano_24",
            "--epochs",
            1,
            "--out",
            "fit",
            "--force",
        ]
        _, _, seconds, megabytes = run("-m", "timm_hybrids", "fit", *job, cwd=folder)
        rows.append([f"{count:,}", f"{seconds:.0f}", f"{megabytes:.0f}"])
    print(table(("Images", "Seconds", "Peak MB"), rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(scratch)
