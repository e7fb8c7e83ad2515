"""AUROC of detectors on bottles and magnetic tiles, and their false alarms on unseen good tiles."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from timm_hybrids import fit, predict
from timm_hybrids.output.markup import table

SETTINGS = {"default": None, "foundation": ["hybrid_vit_micro_24"]}
RATE, SPLITS = 0.05, 5


def half_the_groups(groups: np.ndarray, seed: int) -> np.ndarray:
    return np.isin(groups, np.random.RandomState(seed).permutation(np.unique(groups))[::2])


def measure(folder: Path, backbones: list[str] | None) -> dict[str, float]:
    bottles, tiles, shares = (
        dict(np.load(folder / "bottles.npz")),
        dict(np.load(folder / "tiles.npz")),
        {},
    )
    for count in (8, 100):
        found = predict(
            fit(bottles["good"][:count], method="one-class", backbones=backbones).model,
            bottles["images"],
            maps=True,
        )
        shares[f"{count} bottles"] = roc_auc_score(bottles["labels"] != "good", found.novelty)
        shares[f"{count} bottles, by pixel"] = roc_auc_score(
            bottles["masks"].ravel() > 0, found.maps.ravel()
        )
    images, groups, free, alarms = tiles["images"], tiles["groups"], tiles["labels"] == "Free", []
    for seed in range(SPLITS):
        learnt = half_the_groups(groups, seed)
        detector = fit(images[learnt & free], method="one-class", backbones=backbones).model
        alarms.append(
            predict(detector, images[~learnt & free], false_alarm_rate=RATE).unfamiliar.mean()
        )
        if seed == 0:  # The defaults were chosen on the other splits.
            shares["tiles"] = roc_auc_score(
                ~free[~learnt], predict(detector, images[~learnt]).novelty
            )
    return shares | {f"good tiles flagged at a rate of {RATE:.0%}": np.mean(alarms)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds bottles.npz and tiles.npz")
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    columns = [measure(folder, backbones) for backbones in SETTINGS.values()]
    print(
        table(
            ("", *SETTINGS),
            ([row, *(f"{100 * own[row]:.1f}" for own in columns)] for row in columns[0]),
        )
    )
