"""The tables of docs/shift.md: how often single images are flagged, and how often `check` raises an alarm."""

import argparse
import warnings
from collections.abc import Callable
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

RATE, SAMPLE = 0.05, 2000
MODELS = ("edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24")
SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda images: images,
    "inversion": lambda images: 255 - images,
    "noise": lambda images: noise(images, 0.1, torch.Generator().manual_seed(0)),
    "blur": lambda images: blur(images, 1.0),
    "rotation 15°": lambda images: rotate(images, 15, InterpolationMode.BILINEAR),
    "rotation 90°": lambda images: images.rot90(1, (2, 3)),
    "half contrast": lambda images: images // 2 + 64,
    "mirrored": lambda images: images.flip(3),
    "a tenth inverted": lambda images: torch.where(
        torch.arange(len(images)).view(-1, 1, 1, 1) % 10 > 0, images, 255 - images
    ),
}


def read_all(source: str) -> Tensor:
    data = read_data(source)
    return decode(data, range(len(data)), GREY_24, warn=False)


def alarms(run: ModelRun, images: int, trials: int) -> float:
    """What `check` says of random batches of 64, without running the model again for each."""
    random = np.random.RandomState(0)
    return np.mean(
        [
            compare_batch(run, random.choice(images, 64, replace=False), 0.01).shifted
            for _ in range(trials)
        ]
    )


def shipped_tables(transfer: Path | None, trials: int) -> None:
    data = read_data("fashion-mnist")
    rows = select_rows(data, "test")
    clean, validation = (
        decode(data, rows, GREY_24),
        decode(data, hold_out(given_splits(data), 0, ["val"]).rows["val"][::2], GREY_24),
    )
    sets = {
        name: shift(clean if name == "none" else clean[:SAMPLE]) for name, shift in SHIFTS.items()
    }
    sets["digits"] = read_all("digits")
    if transfer:
        sets |= {name: read_all(str(transfer / f"{name}.npz")) for name in ("steel", "photos")}
    sets["constant frames"] = torch.arange(256).byte().view(-1, 1, 1, 1).expand(-1, 1, 24, 24)
    single, batches = ({name: [name] for name in sets} for _ in range(2))
    single["none, at the default rate"] = ["none, at the default rate"]
    for name in MODELS:
        model = timm.create_model(name, pretrained=True).eval()
        origin, fast = origin_of(model), timm_hybrids.optimize(model)
        targets = torch.tensor(
            [origin.contract.labels.index(data.labels[row]) for row in rows[:SAMPLE]]
        )
        sureness = logits(fast, validation, GREY_24).softmax(1).amax(1)
        for shift, images in sets.items():
            predictor = Predictor(fast, GREY_24, origin.reference)
            every_row = np.arange(len(images))
            run = run_model(
                predictor, as_dataset(images), every_row, title=shift, keep=lambda output: (output,)
            )
            outputs = torch.from_numpy(run.kept[0])
            for row, rate in [
                (shift, RATE),
                *([("none, at the default rate", 0.01)] if shift == "none" else []),
            ]:
                flagged = np.mean(run.novelty > predictor.calibration.threshold_at(rate))
                unsure = (outputs.softmax(1).amax(1) < sureness.quantile(rate)).float().mean()
                single[row].append(f"{100 * flagged:.1f} ({100 * unsure:.1f})")
            cell = f"{alarms(run, len(images), trials * (5 if shift == 'none' else 1)):.1%}"
            if shift == "none":
                base = accuracy(outputs[:SAMPLE], targets)
            elif shift in SHIFTS:
                cell += f" ({100 * (accuracy(outputs, targets) - base):+.1f})"
            batches[shift].append(cell)
    del single["a tenth inverted"]
    print(
        table(("Images", *MODELS), single.values()),
        table(("Shift", *MODELS), batches.values()),
        sep="\n\n",
    )


def letters_table(transfer: Path, draws: int = 3) -> None:
    """A default fit to ten images of each Latin letter, on the other Latin ones and on Korean ones."""
    stored = np.load(transfer / "letters.npz")
    images, labels = stored["images"], stored["labels"]
    latin, korean = (np.char.startswith(labels, alphabet) for alphabet in ("Latin/", "Korean/"))
    rows = []
    for seed in range(draws):
        random = np.random.RandomState(seed)
        learnt = np.concatenate(
            [
                random.permutation(np.flatnonzero(labels == name))[:10]
                for name in np.unique(labels[latin])
            ]
        )
        model = timm_hybrids.fit(images[learnt], labels[learnt], seed=seed).model
        others = np.setdiff1d(np.flatnonzero(latin), learnt)
        found = [
            timm_hybrids.predict(model, images[part], false_alarm_rate=RATE)
            for part in (others, korean)
        ]
        threshold = np.quantile(found[0].probabilities.max(1), RATE)
        shares = [
            *(part.unfamiliar.mean() for part in found),
            (found[1].probabilities.max(1) < threshold).mean(),
        ]
        rows.append([seed, *(f"{share:.1%}" for share in shares)])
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
