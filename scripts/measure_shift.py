"""How often `check` raises an alarm for each shipped model, on Fashion-MNIST's test images under each shift."""

import argparse
from collections.abc import Callable

import numpy as np
import timm
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import rotate

from timm_hybrids import check, contract
from timm_hybrids.data.corruptions import blur, noise
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import read_data
from timm_hybrids.inference.run import accuracy, logits
from timm_hybrids.markup import table
from timm_hybrids.weights.registry import GREY_24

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


def alarms(model: torch.nn.Module, images: Tensor, trials: int) -> float:
    random = np.random.RandomState(0)
    return np.mean([check(model, images[random.choice(len(images), 64, replace=False)]).shifted for _ in range(trials)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="for each shift; five times as many without one")
    trials = parser.parse_args().trials
    data, digits = read_data("fashion-mnist"), read_data("digits")
    rows = [row for row, split in enumerate(data.splits) if split == "test"]
    clean = decode(data, rows, GREY_24)
    sets = {name: shift(clean) for name, shift in SHIFTS.items()} | {
        "digits": decode(digits, range(len(digits)), GREY_24)
    }
    cells = {name: [name] for name in sets}
    for name in MODELS:
        model = timm.create_model(name, pretrained=True).eval()
        targets = torch.tensor([contract(name).labels.index(data.labels[row]) for row in rows[:2000]])
        base = accuracy(logits(model, clean[:2000], GREY_24), targets)
        for shift, images in sets.items():
            cell = f"{alarms(model, images, trials * (5 if shift == 'none' else 1)):.1%}"
            if shift not in ("none", "digits"):
                cell += f" ({100 * (accuracy(logits(model, images[:2000], GREY_24), targets) - base):+.1f})"
            cells[shift].append(cell)
    print(table(("Shift", *MODELS), cells.values()))


if __name__ == "__main__":
    main()
