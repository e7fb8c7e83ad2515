"""Balanced accuracy of `fit` from ten labels a class, on eight tasks."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from tasks import TASKS, Task

FOUNDATION = "hybrid_vit_micro_24"
SETTINGS = {
    "default": {},
    "foundation": {"backbones": [FOUNDATION]},
    "wide": {"backbones": [FOUNDATION, "efficientnet_b0.ra_in1k", "hf-hub:facebook/dinov2-small"]},
    "small": {"max_parameters": 300_000},
}


def mean_score(task: Task, seeds: list[int], options: dict) -> float:
    return float(np.mean([task.score(*task.split(seed, 10)[::2], **options) for seed in seeds]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds each task's .npz file")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="the defaults were chosen on others"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Task |", " | ".join(args.settings), "|\n" + "| --- " * (1 + len(args.settings)) + "|")
    rows = []
    for name in args.tasks:
        rows.append(
            [
                mean_score(Task.load(args.folder, name), args.seeds, SETTINGS[own])
                for own in args.settings
            ]
        )
        print(f"| {name} |", " | ".join(f"{cell:.1f}" for cell in rows[-1]), "|", flush=True)
    print("| mean |", " | ".join(f"{cell:.1f}" for cell in np.mean(rows, 0)), "|")
