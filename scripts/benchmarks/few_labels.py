"""`fit` on few labels and rare classes, beside `probe` with ResNet-18 and an SVM on pixels.

Each draw gives every learner the same labelled images, and scores it on images that it never saw.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.metrics import recall_score
from sklearn.svm import SVC

from timm_hybrids import fit, predict, probe
from timm_hybrids.data.dataset import select_rows
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import read_data
from timm_hybrids.tasks.trained import main_split
from timm_hybrids.weights.registry import GREY_24

Labelled = tuple[np.ndarray, np.ndarray]
LEARNERS = ("fit", "probe", "svm")


@dataclass(frozen=True)
class Task:
    """`counts` are the labels of each class, or one number for all. A class with 0 is left out."""

    title: str
    source: str
    counts: int | Sequence[int]
    shuffled: bool = False


TASKS = {
    "latin": Task("Latin letters, 5 a class", "letters", 5),
    "steel": Task("Steel defects, 20 a class", "steel", 20),
    "clothes": Task("Clothes, 20 a class", "clothes", 20),
    "rare-last": Task("Fashion-MNIST, 5 × 200 and 5 × 10", "fashion-mnist", [200] * 5 + [10] * 5),
    "rare-first": Task("Fashion-MNIST, 5 × 10 and 5 × 200", "fashion-mnist", [10] * 5 + [200] * 5),
    "2000": Task("Fashion-MNIST, 200 a class", "fashion-mnist", 200),
    "shuffled": Task("Clothes, 20 a class, labels shuffled", "clothes", 20, shuffled=True),
    "297-3": Task("297 T-shirts and 3 shirts", "fashion-mnist", [297, 0, 0, 0, 0, 0, 3, 0, 0, 0]),
}


@cache
def load(source: str, folder: Path) -> tuple[Labelled, Labelled | None]:
    """The images to draw from with their class numbers, and the test set if there is one."""
    if source != "fashion-mnist":
        stored = np.load(folder / f"{source}.npz")
        images, names = stored["images"], stored["labels"]
        kept = np.char.startswith(names, "Latin/") if source == "letters" else slice(None)
        return (images[kept], np.unique(names[kept], return_inverse=True)[1]), None
    data = read_data(source)
    labels = np.array([list(data.class_order or ()).index(str(label)) for label in data.labels])

    def images_of(split: str) -> Labelled:
        rows = select_rows(data, split)
        return decode(data, rows, GREY_24).numpy(), labels[rows]

    return images_of("train"), images_of("test")


def draw(task: Task, folder: Path, seed: int) -> tuple[Labelled, Labelled]:
    (images, labels), test = load(task.source, folder)
    random = np.random.RandomState(seed)
    counts = np.broadcast_to(task.counts, labels.max() + 1)
    order = random.permutation(len(labels))
    taken = np.concatenate(
        [order[labels[order] == label][:count] for label, count in enumerate(counts)]
    )
    unseen, answers = test or (np.delete(images, taken, 0), np.delete(labels, taken))
    given = random.permutation(labels[taken]) if task.shuffled else labels[taken]
    in_task = counts[answers] > 0
    return (images[taken], given), (unseen[in_task], answers[in_task])


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """Expected calibration error, in 15 bins of equal width."""
    return float(
        np.abs(np.bincount((15 * confidence).astype(int).clip(max=14), confidence - right)).sum()
        / len(right)
    )


@dataclass(frozen=True)
class Run:
    """One fit: what it said of itself, and what was true."""

    recalls: np.ndarray
    reported: float
    held: bool
    calibration_error: float
    method: str
    seconds: float
    warned: bool


def run_fit(labelled: Labelled, unseen: Labelled, seed: int, method: str) -> Run:
    start = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fit(*labelled, seed=seed, method=method)
    seconds = time.perf_counter() - start
    found = predict(result.model, unseen[0])
    recalls = recall_score(unseen[1], found.labels, average=None)
    scores = result.scores[str(main_split(result.scores))]
    cautions = ("Too few", "The model is not clearly")
    return Run(
        recalls=recalls,
        reported=scores.balanced_accuracy,
        held=scores.interval[0] <= recalls.mean() <= scores.interval[1],
        calibration_error=calibration_error(found.probabilities.max(1), found.labels == unseen[1]),
        method=result.method,
        seconds=seconds,
        warned=any(str(warning.message).startswith(cautions) for warning in caught),
    )


def run_baseline(learner: str, labelled: Labelled, unseen: Labelled, seed: int) -> np.ndarray:
    if learner == "probe":
        guesses = predict(
            probe(*labelled, model="resnet18.a1_in1k", seed=seed).model, unseen[0]
        ).labels
    else:
        svm = SVC(C=10, class_weight="balanced").fit(
            labelled[0].reshape(len(labelled[0]), -1), labelled[1]
        )
        guesses = svm.predict(unseen[0].reshape(len(unseen[0]), -1))
    return recall_score(unseen[1], guesses, average=None)


def measure(
    task: Task, folder: Path, seeds: Sequence[int], learners: Sequence[str], method: str
) -> list[str]:
    draws = [(*draw(task, folder, seed), seed) for seed in seeds]
    counts = np.unique(draws[0][0][1], return_counts=True)[1]

    def cell(recalls: Sequence[np.ndarray]) -> str:
        mean = np.mean(recalls, 0)
        rare = (
            f" ({mean[counts == counts.min()].mean():.1%})" if counts.min() < counts.max() else ""
        )
        return f"{mean.mean():.1%}{rare}"

    baselines = [
        cell([run_baseline(name, *one) for one in draws]) if name in learners else ""
        for name in LEARNERS[1:]
    ]
    if "fit" not in learners:
        return [task.title, "", *baselines, *[""] * 6]
    runs = [run_fit(*one, method) for one in draws]
    return [
        task.title,
        cell([run.recalls for run in runs]),
        *baselines,
        f"{np.mean([run.reported for run in runs]):.1%}",
        f"{sum(run.held for run in runs)} of {len(runs)}",
        f"{sum(run.warned for run in runs)} of {len(runs)}",
        f"{np.mean([run.calibration_error for run in runs]):.3f}",
        ", ".join(f"{name} {count}" for name, count in Counter(run.method for run in runs).items()),
        f"{max(run.seconds for run in runs):.0f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds letters.npz, steel.npz and clothes.npz")
    parser.add_argument("--rows", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument(
        "--first-draw", type=int, default=0, help="the defaults were developed on draws from 100"
    )
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
    parser.add_argument("--method", default="auto", help="fit's")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| Labels | fit | probe | SVM | Reported | Interval held "
        "| Warned | Calibration error | Chose | Slowest, s |"
    )
    print("| --- " * 10 + "|")
    seeds = range(args.first_draw, args.first_draw + args.draws)
    for row in args.rows:
        print(
            "|",
            " | ".join(measure(TASKS[row], args.folder, seeds, args.learners, args.method)),
            "|",
            flush=True,
        )
