"""Detectors on bottles and magnetic tiles, and the false alarms that a stated rate really gives."""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from timm_hybrids import Predictions, fit, predict
from timm_hybrids.output.markup import table

SETTINGS = {"default": None, "foundation": ["hybrid_vit_micro_24.synthetic"]}
RATE = 0.05
DRAWS = 5
GOOD_FRAMES = 40

Images = np.ndarray | Sequence[Path]
# The name of a figure, and its value as a fraction.
Figures = Iterator[tuple[str, float]]


def detect(
    good: Images, new: Images, backbones: list[str] | None, maps: bool = False
) -> Predictions:
    model = fit(good, method="one-class", backbones=backbones).model
    return predict(model, new, false_alarm_rate=RATE, maps=maps)


def on_bottles(folder: Path, backbones: list[str] | None) -> Figures:
    bottles = dict(np.load(folder / "bottles.npz"))
    for count in (8, 100):
        found = detect(bottles["good"][:count], bottles["images"], backbones, maps=True)
        yield f"{count} bottles", roc_auc_score(bottles["labels"] != "good", found.novelty)
        by_pixel = roc_auc_score(bottles["masks"].ravel() > 0, np.ravel(found.maps))
        yield f"{count} bottles, by pixel", by_pixel


def on_tiles(folder: Path, backbones: list[str] | None) -> Figures:
    """Half of the tiles are learnt. The detector is not told which exposures show one tile."""
    tiles = dict(np.load(folder / "tiles.npz"))
    is_good = tiles["labels"] == "Free"
    alarms = []
    for seed in range(DRAWS):
        half = np.random.RandomState(seed).permutation(np.unique(tiles["groups"]))[::2]
        learnt = np.isin(tiles["groups"], half)
        found = detect(tiles["images"][learnt & is_good], tiles["images"][~learnt], backbones)
        alarms.append(np.mean(found.unfamiliar, where=is_good[~learnt]))
        if seed == 0:
            yield "tiles", roc_auc_score(~is_good[~learnt], found.novelty)
    yield "good tiles flagged", float(np.mean(alarms))


def on_frames(folder: Path, backbones: list[str] | None) -> Figures:
    """Each draw learns from some of a product's good frames, and is shown all the others."""
    for product in sorted(path.parent for path in folder.glob("inspection/*/train")):
        good = [*sorted(product.glob("train/good/*")), *sorted(product.glob("test/good/*"))]
        alarms = []
        for seed in range(DRAWS):
            drawn = [good[index] for index in np.random.RandomState(seed).permutation(len(good))]
            found = detect(drawn[:GOOD_FRAMES], drawn[GOOD_FRAMES:], backbones)
            alarms.append(np.mean(found.unfamiliar))
        yield f"good {product.name} flagged", float(np.mean(alarms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds bottles.npz, tiles.npz and inspection/")
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    rows: dict[str, list[str]] = {}
    for backbones in SETTINGS.values():
        for measure in (on_bottles, on_tiles, on_frames):
            for name, share in measure(folder, backbones):
                rows.setdefault(name, [name]).append(f"{100 * share:.1f}")
    print(table((f"Percent, at a rate of {RATE:.0%}", *SETTINGS), rows.values()))


if __name__ == "__main__":
    main()
