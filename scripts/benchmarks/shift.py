"""The tables of docs/shift.md: how often images are flagged, and `check` raises an alarm."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import rotate

import timm_hybrids
from timm_hybrids.data.corruptions import blur, noise
from timm_hybrids.data.dataset import select_rows
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import as_dataset, read_data
from timm_hybrids.data.splits import given_splits, hold_out
from timm_hybrids.inference.model_run import ModelRun, run_model
from timm_hybrids.inference.predictor import Predictor
from timm_hybrids.inference.run import accuracy, logits
from timm_hybrids.inference.shift.batch import compare_batch
from timm_hybrids.output.markup import table
from timm_hybrids.weights.provenance import origin_of
from timm_hybrids.weights.registry import GREY_24

RATE = 0.05
DEFAULT_RATE = 0.01
SAMPLE = 2000
BATCH = 64
MODELS = ("edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24")


def invert_a_tenth(images: Tensor) -> Tensor:
    mixed = images.clone()
    mixed[::10] = 255 - images[::10]
    return mixed


SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda images: images,
    "inversion": lambda images: 255 - images,
    "noise": lambda images: noise(images, 0.1, torch.Generator().manual_seed(0)),
    "blur": lambda images: blur(images, 1.0),
    "rotation 15°": lambda images: rotate(images, 15, InterpolationMode.BILINEAR),
    "rotation 90°": lambda images: images.rot90(1, (2, 3)),
    "half contrast": lambda images: images // 2 + 64,
    "mirrored": lambda images: images.flip(3),
    "a tenth inverted": invert_a_tenth,
}


def read_all(source: str) -> Tensor:
    data = read_data(source)
    return decode(data, range(len(data)), GREY_24, warn=False)


def image_sets(clean: Tensor, transfer: Path | None) -> dict[str, Tensor]:
    """The test images, a sample of them under each shift, and images of other kinds."""
    sets = {name: shift(clean[:SAMPLE]) for name, shift in SHIFTS.items()}
    sets["none"] = clean
    sets["digits"] = read_all("digits")
    if transfer:
        for name in ("steel", "photos"):
            sets[name] = read_all(str(transfer / f"{name}.npz"))
    sets["constant frames"] = torch.arange(256).byte().view(-1, 1, 1, 1).expand(-1, 1, 24, 24)
    return sets


def alarm_rate(run: ModelRun, images: int, trials: int) -> float:
    """What `check` says of random batches, without running the model again for each."""
    random = np.random.RandomState(0)
    alarms = []
    for _ in range(trials):
        batch = random.choice(images, BATCH, replace=False)
        alarms.append(compare_batch(run, batch, DEFAULT_RATE).shifted)
    return float(np.mean(alarms))


def confidence(outputs: Tensor) -> Tensor:
    return outputs.softmax(1).amax(1)


@dataclass(frozen=True, kw_only=True)
class ModelColumns:
    """One model's cells in the two tables, by the heading of their row."""

    single_images: dict[str, str]
    batches: dict[str, str]


def measure(
    name: str, sets: dict[str, Tensor], labels: list[str], validation: Tensor, trials: int
) -> ModelColumns:
    """`labels` are those of the sample. `validation` sets the threshold of the softmax baseline."""
    model = timm.create_model(name, pretrained=True).eval()
    origin = origin_of(model)
    optimized = timm_hybrids.optimize(model)
    predictor = Predictor(optimized, GREY_24, origin.reference)
    targets = torch.tensor([origin.contract.labels.index(label) for label in labels])
    usual_confidence = confidence(logits(optimized, validation, GREY_24))

    def flagged(run: ModelRun, outputs: Tensor, rate: float) -> str:
        """Percent by novelty, and in brackets by the softmax."""
        by_novelty = np.mean(run.novelty > predictor.calibration.threshold_at(rate))
        by_softmax = (confidence(outputs) < usual_confidence.quantile(rate)).float().mean()
        return f"{100 * by_novelty:.1f} ({100 * by_softmax:.1f})"

    single_images = {}
    batches = {}
    for shift, images in sets.items():
        rows = np.arange(len(images))
        run = run_model(
            predictor, as_dataset(images), rows, title=shift, keep=lambda output: (output,)
        )
        outputs = torch.from_numpy(run.kept[0])
        if shift != "a tenth inverted":
            single_images[shift] = flagged(run, outputs, RATE)
        if shift == "none":  # It comes first.
            clean_accuracy = accuracy(outputs[:SAMPLE], targets)
            at_default_rate = flagged(run, outputs, DEFAULT_RATE)
            batches[shift] = f"{alarm_rate(run, len(images), 5 * trials):.1%}"
            continue
        batches[shift] = f"{alarm_rate(run, len(images), trials):.1%}"
        if shift in SHIFTS:
            change = accuracy(outputs, targets) - clean_accuracy
            batches[shift] += f" ({100 * change:+.1f})"
    single_images["none, at the default rate"] = at_default_rate
    return ModelColumns(single_images=single_images, batches=batches)


def print_columns(heading: str, columns: list[dict[str, str]]) -> None:
    rows = [[row, *(column[row] for column in columns)] for row in columns[0]]
    print(table((heading, *MODELS), rows), end="\n\n")


def shipped_tables(transfer: Path | None, trials: int) -> None:
    data = read_data("fashion-mnist")
    test_rows = select_rows(data, "test")
    labels = [data.labels[row] for row in test_rows[:SAMPLE]]
    sets = image_sets(decode(data, test_rows, GREY_24), transfer)
    validation_rows = hold_out(given_splits(data), 0, ["val"]).rows["val"]
    validation = decode(data, validation_rows[::2], GREY_24)
    measured = [measure(name, sets, labels, validation, trials) for name in MODELS]
    print_columns("Images", [columns.single_images for columns in measured])
    print_columns("Shift", [columns.batches for columns in measured])


def ten_of_each(labels: np.ndarray, classes: np.ndarray, seed: int) -> np.ndarray:
    random = np.random.RandomState(seed)
    rows = [random.permutation(np.flatnonzero(labels == name))[:10] for name in classes]
    return np.concatenate(rows)


def letters_table(transfer: Path, draws: int = 3) -> None:
    """A default fit to ten images of each Latin letter, on the other Latin and on Korean ones."""
    stored = np.load(transfer / "letters.npz")
    images = stored["images"]
    labels = stored["labels"]
    is_latin = np.char.startswith(labels, "Latin/")
    is_korean = np.char.startswith(labels, "Korean/")
    rows = []
    for seed in range(draws):
        learnt = ten_of_each(labels, np.unique(labels[is_latin]), seed)
        others = np.setdiff1d(np.flatnonzero(is_latin), learnt)
        model = timm_hybrids.fit(images[learnt], labels[learnt], seed=seed).model
        latin = timm_hybrids.predict(model, images[others], false_alarm_rate=RATE)
        korean = timm_hybrids.predict(model, images[is_korean], false_alarm_rate=RATE)
        softmax_threshold = np.quantile(latin.probabilities.max(1), RATE)
        korean_by_softmax = korean.probabilities.max(1) < softmax_threshold
        flags = (latin.unfamiliar, korean.unfamiliar, korean_by_softmax)
        rows.append([seed, *(f"{flagged.mean():.1%}" for flagged in flags)])
    print(table(("Draw", "other Latin", "Korean", "Korean, by softmax"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "transfer", type=Path, nargs="?", help="a folder with steel.npz, photos.npz and letters.npz"
    )
    parser.add_argument(
        "--trials", type=int, default=100, help="for each shift; five times as many without one"
    )
    parser.add_argument("--only", choices=("shipped", "letters"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", timm_hybrids.DomainShiftWarning)
    if args.only != "letters":
        shipped_tables(args.transfer, args.trials)
    if args.transfer and args.only != "shipped":
        letters_table(args.transfer)


if __name__ == "__main__":
    main()
