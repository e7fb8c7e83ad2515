"""A default `fit` on 100 satellite tiles and `predict` on 1,000, beside ResNet-18 with a logistic regression."""

import argparse
import time
import warnings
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


def ours(images: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
    return predict(fit(images, labels).model, new).labels


@torch.no_grad()
def usual_recipe(images: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))

    def features(pixels: np.ndarray) -> np.ndarray:
        batches = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).split(16)
        return torch.cat(
            [model((F.interpolate(x, 224, mode="bicubic") - mean) / std) for x in batches]
        ).numpy()

    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(
        features(images), labels
    )
    return head.predict(features(new))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds satellite.npz")
    task = Task.load(parser.parse_args().folder, "satellite")
    warnings.simplefilter("ignore")
    (labelled, _, test), seconds = task.split(0, 10), []
    for learner in (ours, usual_recipe):
        start = time.perf_counter()
        learner(task.images[labelled], task.labels[labelled], task.images[np.resize(test, 1000)])
        seconds.append(time.perf_counter() - start)
    first, second = seconds
    print(
        f"fit and predict: {first:.1f} s; the usual recipe: {second:.1f} s; ratio {first / second:.2f}"
    )
