"""Numbers and tags from 100 labels, beside the usual recipe.

Usage: python scripts/benchmarks/targets.py FOLDER [--tasks NAME ...] [--no-peer]

FOLDER holds smears.npz and clothes.npz. Each score is the mean of three draws of the labels, on
all the other images: R² for numbers, and the mean F1 for tags, in percent.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import f1_score, r2_score
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import timm_hybrids
from timm_hybrids.output.markup import table

LABELS = 100
SEEDS = (0, 1, 2)
PEER = "resnet18.a1_in1k"
Task = tuple[np.ndarray, np.ndarray]


def platelets(folder: Path) -> Task:
    """How many platelets a blood smear shows."""
    data = np.load(folder / "smears.npz")
    return data["whole"], data["platelets"].astype(float)


def tilt(folder: Path) -> Task:
    """The degrees by which a garment was turned."""
    images = np.load(folder / "clothes.npz")["images"][:400]
    angles = np.random.RandomState(0).uniform(-45, 45, len(images))
    pairs = zip(images, angles, strict=True)
    turned = [Image.fromarray(image).rotate(angle, Image.BICUBIC) for image, angle in pairs]
    return np.stack(turned), angles


def smears(folder: Path) -> Task:
    """Whether a part of a smear shows a white cell, and whether a platelet."""
    data = np.load(folder / "smears.npz")
    return data["crops"], data["tags"]


def outfits(folder: Path) -> Task:
    """Which of four garments lie in a 2×2 grid, at any place."""
    data = np.load(folder / "clothes.npz")
    random = np.random.RandomState(0)
    piles = [data["images"][data["labels"] == label] for label in np.unique(data["labels"])[:4]]
    images = np.zeros((400, 48, 48), np.uint8)
    tags = random.rand(400, 4) < 0.35
    for row, present in enumerate(tags):
        for kind, place in zip(np.flatnonzero(present), random.permutation(4), strict=False):
            top = 24 * (place // 2)
            left = 24 * (place % 2)
            images[row, top : top + 24, left : left + 24] = piles[kind][tags[:row, kind].sum()]
    return images, tags


TASKS = {task.__name__: task for task in (platelets, tilt, smears, outfits)}


def score(truth: np.ndarray, answers: np.ndarray) -> float:
    if truth.dtype == bool:
        return f1_score(truth, answers, average="macro")
    return r2_score(truth, answers)


def draws(count: int) -> list[list[np.ndarray]]:
    return [np.split(np.random.RandomState(seed).permutation(count), [LABELS]) for seed in SEEDS]


def ours(images: np.ndarray, targets: np.ndarray) -> tuple[float, float | None]:
    """The score, and the share of true numbers that the intervals held."""
    scores = []
    held = []
    for learnt, new in draws(len(images)):
        task = "tags" if targets.dtype == bool else "numbers"
        model = timm_hybrids.fit(images[learnt], targets[learnt], task=task).model
        found = timm_hybrids.predict(model, images[new])
        scores.append(score(targets[new], found.values if found.tags is None else found.tags))
        if found.intervals is not None:
            low, high = found.intervals.T
            held.append(np.mean((low <= targets[new]) & (targets[new] <= high)))
    return float(np.mean(scores)), float(np.mean(held)) if held else None


def usual_recipe(images: np.ndarray, targets: np.ndarray) -> float:
    """A backbone's pooled features at 224 pixels, standardised, under a linear model."""
    features = timm_hybrids.embed(PEER, images)
    linear = RidgeCV(alphas=np.logspace(-1, 5, 13))
    if targets.dtype == bool:
        linear = MultiOutputClassifier(LogisticRegression(max_iter=2000))
    scores = []
    for learnt, new in draws(len(images)):
        model = make_pipeline(StandardScaler(), linear).fit(features[learnt], targets[learnt])
        scores.append(score(targets[new], model.predict(features[new])))
    return float(np.mean(scores))


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for name in args.tasks:
        images, targets = TASKS[name](args.folder)
        our_score, held = ours(images, targets)
        peer = None if args.no_peer else usual_recipe(images, targets)
        rows.append([name, percent(our_score), percent(peer), percent(held)])
    print(table(("Task", "fit", "Usual recipe", "Intervals held"), rows))


if __name__ == "__main__":
    main()
