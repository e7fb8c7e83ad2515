"""Balanced accuracy of `fit` from ten labels a class, on eight tasks, and what it is sure of."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import balanced_accuracy_score
from tasks import TASKS, Task

from timm_hybrids import fit, predict

SETTINGS = {
    "default": {},
    "foundation": {"backbones": ["hybrid_vit_micro_24"]},
    "small": {"max_parameters": 300_000},
}
MIN_PROBABILITY = 0.9


def measure(task: Task, seed: int, options: dict) -> tuple[float, int, int, int]:
    """Balanced accuracy in percent; then the test images, the sure answers, and the right ones."""
    labelled, _, test = task.split(seed, 10)
    model = fit(task.images[labelled], task.labels[labelled], **options).model
    found = predict(model, task.images[test], min_probability=MIN_PROBABILITY)
    sure = ~found.unsure
    right = found.labels == task.labels[test]
    accuracy = 100 * balanced_accuracy_score(task.labels[test], found.labels)
    return accuracy, len(test), int(sure.sum()), int(right[sure].sum())


def report(name: str, results: np.ndarray) -> None:
    accuracy, images, sure, right = results.mean(0)
    kept = f"{sure / images:.0%} answered, and {right / max(sure, 1e-9):.1%} of those right"
    print(f"{name}: {accuracy:.2f}; at {MIN_PROBABILITY}, {kept}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds each task's .npz file")
    parser.add_argument("--setting", choices=SETTINGS, default="default")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="the defaults were chosen on others"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = []
    for name in args.tasks:
        task = Task.load(args.folder, name)
        results.append([measure(task, seed, SETTINGS[args.setting]) for seed in args.seeds])
        report(name, np.array(results[-1]))
    report("mean", np.concatenate(results))


if __name__ == "__main__":
    main()
