"""What `suggest` gains over random labels, and how many planted wrong labels it finds."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from tasks import TASKS, Task

from timm_hybrids import suggest

ROUNDS = (2, 1, 1, 1)


def in_rounds(task: Task, pool: np.ndarray, seed: int) -> np.ndarray:
    labels, classes = np.full(len(pool), None, object), len(set(task.labels))
    for each in ROUNDS:
        chosen = suggest(task.images[pool], labels, count=each * classes, seed=seed).to_label
        labels[chosen] = task.labels[pool[chosen]]
    return pool[np.not_equal(labels, None)]


def random_and_suggested(task: Task, seed: int) -> tuple[float, float]:
    _, pool, test = task.split(seed, 0)
    chosen = in_rounds(task, pool, seed)
    return task.score(pool[: len(chosen)], test), task.score(chosen, test)


def planted(task: Task, seed: int) -> tuple[int, int, int, int]:
    """Wrong labels that were listed, all wrong ones, all that were listed, and those listed before any was planted."""
    rows, random = task.split(seed, 15)[0], np.random.RandomState(seed)
    labels, wrong = task.labels[rows], random.choice(len(rows), len(rows) // 15, replace=False)
    clean = suggest(task.images[rows], labels, count=0).to_check
    labels[wrong] = [random.choice(np.setdiff1d(task.labels, label)) for label in labels[wrong]]
    listed = suggest(task.images[rows], labels, count=0).to_check
    return int(np.isin(listed, wrong).sum()), len(wrong), len(listed), len(clean)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds each task's .npz file")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="the defaults were chosen on others"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("steel", "latin"):
        hits, wrong, listed, clean = np.mean(
            [planted(Task.load(args.folder, name), seed) for seed in args.seeds], 0
        )
        print(
            f"{name}: recall {hits / wrong:.0%}, precision {hits / listed:.0%}, {clean:.1f} listed of clean labels"
        )
    rows = []
    for name in args.tasks:
        rows.append(
            np.mean(
                [random_and_suggested(Task.load(args.folder, name), seed) for seed in args.seeds], 0
            )
        )
        print("{}: {:.1f} at random, {:.1f} suggested".format(name, *rows[-1]), flush=True)
    if rows:
        print("mean: {:.1f} at random, {:.1f} suggested".format(*np.mean(rows, 0)))
