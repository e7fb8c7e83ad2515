"""Two timings with an empty cache, each as a ratio to a peer in the same run.

On satellite tiles, `fit` and `predict` run beside DINOv2-small under a logistic regression. On
speech, where DINOv2 is dropped, they run beside an earlier release.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tasks import Task

from timm_hybrids import fit, predict

Clock = Callable[[], float]


def images_of(task: Task, new_images: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ten images a class, their labels, and new images."""
    labelled, _, test = task.split(0, 10)
    return task.images[labelled], task.labels[labelled], task.images[np.resize(test, new_images)]


def time_ours(task: Task, new_images: int, clock: Clock) -> tuple[float, float]:
    """The seconds of `fit`, and of `predict`."""
    images, labels, new = images_of(task, new_images)
    start = clock()
    model = fit(images, labels).model
    fitted = clock()
    predict(model, new)
    return fitted - start, clock() - fitted


@torch.no_grad()
def time_recipe(task: Task, new_images: int, clock: Clock) -> float:
    images, labels, new = images_of(task, new_images)
    start = clock()
    name = "vit_small_patch14_dinov2.lvd142m"
    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=224).eval()
    mean = torch.tensor(model.pretrained_cfg["mean"]).view(3, 1, 1)
    std = torch.tensor(model.pretrained_cfg["std"]).view(3, 1, 1)

    def features(pixels: np.ndarray) -> np.ndarray:
        batches = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).split(16)
        enlarged = (F.interpolate(batch, 224, mode="bicubic") for batch in batches)
        return torch.cat([model((batch - mean) / std) for batch in enlarged]).numpy()

    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    head.fit(features(images), labels).predict(features(new))
    return clock() - start


def time_on_speech(source: Path) -> list[float]:
    """`time_ours` for the package in this folder, in a process of its own."""
    command = [sys.executable, __file__, *sys.argv[1:], "--speech-alone"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(finished.stdout)


def report(title: str, ours: float, peer: float) -> None:
    print(f"{title}: {ours:.1f} s against {peer:.1f} s; ratio {ours / peer:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds satellite.npz and speech.npz")
    parser.add_argument("--earlier", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--images", type=int, default=1000, help="how many to predict")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--speech-alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    os.environ["TIMM_HYBRIDS_CACHE"] = "off"
    warnings.simplefilter("ignore")
    if args.speech_alone:
        print(json.dumps(time_ours(Task.load(args.folder, "speech"), args.images, clock)))
        return
    if args.earlier:
        ours = time_on_speech(Path(__file__).resolve().parents[2])
        earlier = time_on_speech(args.earlier)
        report("speech, fit", ours[0], earlier[0])
        report("speech, predict", ours[1], earlier[1])
    satellite = Task.load(args.folder, "satellite")
    total = sum(time_ours(satellite, args.images, clock))
    report("satellite, fit and predict", total, time_recipe(satellite, args.images, clock))


if __name__ == "__main__":
    main()
