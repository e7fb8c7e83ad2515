"""Few-label accuracy of frozen features: a ridge head on a few images a class, tested on all the others."""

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


def ridge(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Centre, scale to unit length, and regress on one-hot labels."""
    centre = support.mean(0)
    support, query = F.normalize(support - centre, dim=1), F.normalize(query - centre, dim=1)
    gram = support @ support.T + 0.5 * torch.eye(len(support))
    return (query @ support.T @ torch.linalg.solve(gram, F.one_hot(labels).float())).argmax(1)


def few_labels(features: np.ndarray, names: np.ndarray, shots: int) -> float:
    """Mean accuracy on all other images, over draws of `shots` images a class."""
    vectors, labels, scores = (
        torch.from_numpy(features),
        torch.from_numpy(np.unique(names, return_inverse=True)[1]),
        [],
    )
    for seed in range(DRAWS):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        known = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            known[order[labels[order] == label][:shots]] = True
        scores.append(
            (ridge(vectors[known], labels[known], vectors[~known]) == labels[~known]).float().mean()
        )
    return float(np.mean(scores))


def by_alphabet(embed: Embed, folder: Path, shots: tuple[int, ...]) -> dict[int, dict[str, float]]:
    data = np.load(folder / "letters.npz")
    vectors, names = embed(data["images"]), data["labels"]
    alphabets = np.char.partition(names, "/")[:, 0]
    masks = {str(alphabet): alphabets == alphabet for alphabet in np.unique(alphabets)}
    return {
        k: {name: few_labels(vectors[mask], names[mask], k) for name, mask in masks.items()}
        for k in shots
    }


def development(embed: Embed, folder: Path) -> dict[tuple[str, int], float]:
    """Accuracy by task and labels a class."""
    letters = by_alphabet(embed, folder, (1, 5))
    scores = {("letters", k): float(np.mean(list(own.values()))) for k, own in letters.items()}
    for task in ("steel", "clothes", "photos"):
        data = np.load(folder / f"{task}.npz")
        vectors = embed(data["images"])
        scores |= {(task, k): few_labels(vectors, data["labels"], k) for k in (5, 20)}
    return scores


def one_shot_runs(embed: Embed, folder: Path) -> float:
    """Omniglot's 20 published runs, 20-way and one-shot. A test: choose nothing by it."""
    data = np.load(folder / "one_shot_runs.npz")
    support, query = (
        embed(data[name].reshape(-1, 24, 24)).reshape(20, 20, -1) for name in ("support", "query")
    )
    runs = zip(torch.from_numpy(support), torch.from_numpy(query), data["answers"], strict=True)
    return float(
        np.mean(
            [ridge(known, torch.arange(20), asked).numpy() == right for known, asked, right in runs]
        )
    )


def embedder(name: str) -> Embed:
    if name == "pixels":
        return lambda images: images.reshape(len(images), -1).astype(np.float32) / 255
    return partial(
        th.embed, name if th.contract(name).preprocessing.channels == 1 else th.adapt(name)
    )


if __name__ == "__main__":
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
        embed = embedder(name)
        if args.alphabets:
            row = by_alphabet(embed, args.folder, (1,))[1]
        else:
            row = {
                f"{task} {k}": value for (task, k), value in development(embed, args.folder).items()
            }
        if args.test:
            row["one-shot runs"] = one_shot_runs(embed, args.folder)
        rows.append([name, *(f"{100 * value:.1f}" for value in row.values())])
    print(table(["Features", *row], rows))
