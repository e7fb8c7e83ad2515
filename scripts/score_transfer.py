"""Few-label accuracy of frozen features: a ridge head on a few images a class."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import timm_hybrids as th
from timm_hybrids.output.markup import table

DRAWS = 10
FOLDER = "the folder with letters.npz, steel.npz, clothes.npz, photos.npz and one_shot_runs.npz"
TASKS = {
    "letters": "Omniglot, 8 alphabets (fonts showed 6 or a close relative in print)",
    "steel": "NEU surface defects",
    "clothes": "Fashion-MNIST, test (2000 images)",
    "photos": "CIFAR-10 in grey",
    "one-shot runs": "Omniglot, one-shot runs (fonts showed many of the scripts in print)",
}
Embed = Callable[[np.ndarray], np.ndarray]
# Accuracy, by task and labels a class.
Scores = dict[tuple[str, int], float]


def ridge_guesses(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Centre, scale to unit length, and regress on one-hot labels."""
    centre = support.mean(0)
    support = F.normalize(support - centre, dim=1)
    query = F.normalize(query - centre, dim=1)
    gram = support @ support.T + 0.5 * torch.eye(len(support))
    coefficients = torch.linalg.solve(gram, F.one_hot(labels).float())
    return (query @ support.T @ coefficients).argmax(1)


def few_labels(features: np.ndarray, names: np.ndarray, shots: int) -> float:
    """Mean accuracy on all other images, over draws of `shots` images a class."""
    vectors = torch.from_numpy(features)
    _, numbers = np.unique(names, return_inverse=True)
    labels = torch.from_numpy(numbers)
    accuracies = []
    for seed in range(DRAWS):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        labelled = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            of_class = order[labels[order] == label]
            labelled[of_class[:shots]] = True
        guesses = ridge_guesses(vectors[labelled], labels[labelled], vectors[~labelled])
        accuracies.append((guesses == labels[~labelled]).float().mean())
    return float(np.mean(accuracies))


def embed_task(embed: Embed, folder: Path, task: str) -> tuple[np.ndarray, np.ndarray]:
    """Vectors and labels."""
    data = np.load(folder / f"{task}.npz")
    return embed(data["images"]), data["labels"]


def by_alphabet(vectors: np.ndarray, letters: np.ndarray, shots: int) -> dict[str, float]:
    """Each alphabet is a task of its own. `letters` have the form ALPHABET/LETTER."""
    alphabets = np.char.partition(letters, "/")[:, 0]
    accuracies = {}
    for alphabet in np.unique(alphabets):
        rows = alphabets == alphabet
        accuracies[str(alphabet)] = few_labels(vectors[rows], letters[rows], shots)
    return accuracies


def development(embed: Embed, folder: Path) -> Scores:
    scores = {}
    vectors, letters = embed_task(embed, folder, "letters")
    for shots in (1, 5):
        accuracies = by_alphabet(vectors, letters, shots)
        scores["letters", shots] = float(np.mean(list(accuracies.values())))
    for task in ("steel", "clothes", "photos"):
        vectors, labels = embed_task(embed, folder, task)
        for shots in (5, 20):
            scores[task, shots] = few_labels(vectors, labels, shots)
    return scores


def one_shot_runs(embed: Embed, folder: Path) -> float:
    """Omniglot's 20 published runs, 20-way and one-shot. A test: choose nothing by it."""
    data = np.load(folder / "one_shot_runs.npz")

    def vectors_by_run(name: str) -> Tensor:
        vectors = embed(data[name].reshape(-1, 24, 24))
        return torch.from_numpy(vectors).reshape(20, 20, -1)

    runs = zip(vectors_by_run("support"), vectors_by_run("query"), data["answers"], strict=True)
    hits = []
    for support, query, answers in runs:
        hits.append(ridge_guesses(support, torch.arange(20), query).numpy() == answers)
    return float(np.mean(hits))


def embedder(name: str) -> Embed:
    if name == "pixels":
        return lambda images: images.reshape(len(images), -1).astype(np.float32) / 255
    is_grey = th.contract(name).preprocessing.channels == 1
    return partial(th.embed, name if is_grey else th.adapt(name))


def accuracies_by_heading(name: str, args: argparse.Namespace) -> dict[str, float]:
    embed = embedder(name)
    if args.alphabets:
        vectors, letters = embed_task(embed, args.folder, "letters")
        accuracies = by_alphabet(vectors, letters, shots=1)
    else:
        scores = development(embed, args.folder)
        accuracies = {f"{task} {shots}": accuracy for (task, shots), accuracy in scores.items()}
    if args.test:
        accuracies["one-shot runs"] = one_shot_runs(embed, args.folder)
    return accuracies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=FOLDER)
    parser.add_argument(
        "models", nargs="+", help="models, or pixels; an RGB model goes through the adapter"
    )
    parser.add_argument(
        "--test", action="store_true", help="also the one-shot runs: for final weights only"
    )
    parser.add_argument(
        "--alphabets", action="store_true", help="instead, each alphabet with one label a letter"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore", th.DomainShiftWarning)
    rows = []
    for name in args.models:
        accuracies = accuracies_by_heading(name, args)
        rows.append([name, *(f"{100 * accuracy:.1f}" for accuracy in accuracies.values())])
    print(table(["Features", *accuracies], rows))


if __name__ == "__main__":
    main()
