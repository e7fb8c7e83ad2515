"""The ResNet-18 graft in int8 beside its fp32 file, on random crops of the photographs in a folder.

Needs the export extra and the graft's weights. Files that are already in --cache are only timed.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import interleave

import timm_hybrids
from timm_hybrids.deploy.onnx_file import Runtime

GRAFT = "hybrid_vit_r18_224"


def crops(folder: Path, count: int, seed: int) -> np.ndarray:
    """Squares of 40 to 100% of a photograph's shorter side, at 256 pixels."""
    photos, draw = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())], np.random.RandomState(seed)
    taken = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = min(photo.size) * draw.uniform(0.4, 1)
        left, top = (draw.uniform(0, whole - side) for whole in photo.size)
        taken.append(photo.resize((256, 256), box=(left, top, left + side, top + side)))
    return np.stack(taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="the folder for the two files")
    parser.add_argument("--images", type=int, default=1000, help="to measure on; 128 others calibrate")
    parser.add_argument("--max-disagreement", type=float)
    args = parser.parse_args()
    exact, rounded = args.cache / "graft.onnx", args.cache / f"graft_int8_{args.max_disagreement or 'default'}.onnx"
    if not exact.exists():
        timm_hybrids.export(GRAFT, exact)
    if not rounded.exists():
        data = crops(args.photos, 128 + args.images, seed=0)
        done = timm_hybrids.export(GRAFT, rounded, precision="int8", data=data, max_disagreement=args.max_disagreement)
        print(f"{done.int8_layers} of {done.layers} layers; {done.agreement:.1%} agreement on {done.images} images")
    times = interleave({"fp32": Runtime(exact), "int8": Runtime(rounded)}, torch.randn(1, 3, 224, 224), rounds=20)
    before, after = times["fp32"][1], times["int8"][1]
    print(f"fp32 {before:.1f} ms, int8 {after:.1f} ms: {before / after:.2f}×")


if __name__ == "__main__":
    main()
