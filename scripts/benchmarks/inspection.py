"""Detectors on a camera's frames: ours, the plain DINOv2 recipe, and anomalib's PatchCore.

FOLDER holds a folder for each product, in MVTec's layout. PatchCore needs `pip install anomalib`.
The time is the processor's, for learning and for scoring, with the files read in both.
"""

import argparse
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from timm_hybrids import fit, predict
from timm_hybrids.hub.backbones import FOUNDATION, PHOTO_BACKBONE, open_hub_backbone
from timm_hybrids.output.markup import table

# From some frames to the novelty of each, and from the good frames to such a function.
Scorer = Callable[[Sequence[Path]], np.ndarray]
Learner = Callable[[Sequence[Path]], Scorer]

PLAIN_SIDE = 448
PLAIN_PATCHES = 8000
PATCHCORE_SIDE = 256
# The detectors take turns on so many frames, so that a busy machine slows them alike.
FRAMES_IN_A_TURN = 10


def ours(good: Sequence[Path], backbones: list[str] | None = None) -> Scorer:
    model = fit(list(good), method="one-class", backbones=backbones, device="cpu").model
    return lambda frames: np.asarray(predict(model, list(frames)).novelty)


def imagenet_input(path: Path, size: tuple[int, int]) -> Tensor:
    with Image.open(path) as image:
        pixels = to_tensor(image.resize(size[::-1], Image.Resampling.BICUBIC).convert("RGB"))
    return normalize(pixels, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)[None]


def farthest_first(patches: Tensor, count: int) -> Tensor:
    """The usual greedy coreset, on a random projection."""
    points = patches @ torch.randn(patches.shape[1], 32, generator=torch.manual_seed(0))
    lengths = points.square().sum(1)
    gaps = torch.full_like(lengths, torch.inf)
    chosen = [0]
    while len(chosen) < min(count, len(patches)):
        last = chosen[-1]
        gaps = gaps.minimum(lengths + lengths[last] - 2 * (points @ points[last]))
        chosen.append(int(gaps.argmax()))
    return patches[chosen]


def plain_recipe(good: Sequence[Path]) -> Scorer:
    """DINOv2-small's last tokens in eager PyTorch, their exact nearest, and the oddest 1%."""
    with Image.open(good[0]) as image:
        scale = PLAIN_SIDE / math.sqrt(image.width * image.height)
        size = (14 * round(scale * image.height / 14), 14 * round(scale * image.width / 14))
    model = open_hub_backbone("vit_small_patch14_dinov2.lvd142m", img_size=size).model.eval()

    def patches(path: Path) -> Tensor:
        return F.normalize(model.forward_features(imagenet_input(path, size))[0, 1:], dim=1)

    bank = farthest_first(torch.cat([patches(path) for path in good]), PLAIN_PATCHES)

    def novelty(path: Path) -> float:
        distances = 1 - (patches(path) @ bank.T).amax(1)
        return float(distances.topk(len(distances) // 100).values.mean())

    return lambda frames: np.array([novelty(path) for path in frames])


def patchcore(good: Sequence[Path]) -> Scorer:
    """anomalib's own model with its defaults, but for the backbone."""
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    model = PatchcoreModel(layers=["layer2", "layer3"], backbone=PHOTO_BACKBONE)
    read = partial(imagenet_input, size=(PATCHCORE_SIDE, PATCHCORE_SIDE))
    for path in good:
        model(read(path))
    model.subsample_embedding(sampling_ratio=0.1)
    model.eval()
    return lambda frames: np.array([float(model(read(path)).pred_score) for path in frames])


LEARNERS: dict[str, Learner] = {
    "default": ours,
    "resnet": partial(ours, backbones=[PHOTO_BACKBONE]),
    "foundation": partial(ours, backbones=[FOUNDATION]),
    "plain": plain_recipe,
    "patchcore": patchcore,
}


@torch.no_grad()
def measure(product: Path, names: Sequence[str], good_count: int | None) -> list[list[str]]:
    good = sorted(product.glob("train/good/*"))[:good_count]
    frames = sorted(product.glob("test/*/*"))
    scorers = {}
    learning = {}
    for name in names:
        start = time.process_time()
        scorers[name] = LEARNERS[name](good)
        learning[name] = time.process_time() - start

    novelty: dict[str, list[float]] = {name: [] for name in names}
    scoring = dict.fromkeys(names, 0.0)
    for first in range(0, len(frames), FRAMES_IN_A_TURN):
        for name in names:
            start = time.process_time()
            novelty[name].extend(scorers[name](frames[first : first + FRAMES_IN_A_TURN]))
            scoring[name] += time.process_time() - start

    faulty = [path.parent.name != "good" for path in frames]
    return [
        [
            product.name,
            name,
            f"{100 * roc_auc_score(faulty, novelty[name]):.1f}",
            f"{learning[name]:.0f}",
            f"{scoring[name] / len(frames):.2f}",
            f"{learning[name] + scoring[name]:.0f}",
        ]
        for name in names
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--products", nargs="+", help="default: all")
    parser.add_argument("--detectors", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--good", type=int, help="learn from only so many frames")
    args = parser.parse_args()
    os.environ["TIMM_HYBRIDS_CACHE"] = "off"  # The peers have none.
    products = args.products or sorted(path.parent.name for path in args.folder.glob("*/train"))
    headings = ("Product", "Detector", "AUROC", "Learning, s", "A frame, s", "In all, s")
    for product in products:
        print(
            table(headings, measure(args.folder / product, args.detectors, args.good)), flush=True
        )


if __name__ == "__main__":
    main()
