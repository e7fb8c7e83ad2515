"""What `suggest` gains over random labels, and how many planted wrong labels it finds."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from tasks import TASKS, Task

from timm_hybrids import suggest

ROUNDS = (2, 1, 1, 1)


def in_rounds(task: Task, pool: np.ndarray, seed: int) -> np.ndarray:
    labels = np.full(len(pool), None, object)
    classes = len(set(task.labels))
    for each in ROUNDS:
        chosen = suggest(task.images[pool], labels, count=each * classes, seed=seed).to_label
        labels[chosen] = task.labels[pool[chosen]]
    return pool[np.not_equal(labels, None)]


def random_and_suggested(task: Task, seed: int) -> tuple[float, float]:
    _, pool, test = task.split(seed, 0)
    chosen = in_rounds(task, pool, seed)
    return task.score(pool[: len(chosen)], test), task.score(chosen, test)


def planted(task: Task, seed: int) -> tuple[int, int, int, int]:
    """How many were wrong and listed, wrong, listed, and listed before any was planted."""
    rows = task.split(seed, 15)[0]
    labels = task.labels[rows]
    random = np.random.RandomState(seed)
    wrong = random.choice(len(rows), len(rows) // 15, replace=False)
    clean = suggest(task.images[rows], labels, count=0).to_check
    labels[wrong] = [random.choice(np.setdiff1d(task.labels, label)) for label in labels[wrong]]
    listed = suggest(task.images[rows], labels, count=0).to_check
    return int(np.isin(listed, wrong).sum()), len(wrong), len(listed), len(clean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds each task's .npz file")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(10)))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("steel", "latin"):
        task = Task.load(args.folder, name)
        hits, wrong, listed, clean = np.mean([planted(task, seed) for seed in args.seeds], 0)
        found = f"recall {hits / wrong:.0%}, precision {hits / listed:.0%}"
        print(f"{name}: {found}, {clean:.1f} listed of clean labels")
    means = []
    for name in args.tasks:
        task = Task.load(args.folder, name)
        means.append(np.mean([random_and_suggested(task, seed) for seed in args.seeds], 0))
        print("{}: {:.1f} at random, {:.1f} suggested".format(name, *means[-1]), flush=True)
    if means:
        print("mean: {:.1f} at random, {:.1f} suggested".format(*np.mean(means, 0)))


if __name__ == "__main__":
    main()
