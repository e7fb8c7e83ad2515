"""Exported files on real images: the flag in ONNX against `predict`'s, and int8 in TensorFlow Lite Micro.

FOLDER holds steel.npz and bottles.npz. Needs the export and litert extras, Fashion-MNIST and ResNet-18's weights.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import timm
import torch

import timm_hybrids as th
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import read_data
from timm_hybrids.deploy import micro
from timm_hybrids.output.markup import table

SHIPPED = ("edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24")
DRAWS = 3


def steel(folder: Path, draw: int = 0, **options) -> tuple:
    """As each kind of case: a model, images to calibrate on, and others with their labels."""
    with np.load(folder / "steel.npz") as data:
        order = np.random.RandomState(draw).permutation(len(data["labels"]))
        images, labels = data["images"][order], data["labels"][order]
    return (
        th.fit(images[:300], labels[:300], **options).model,
        images[:300],
        images[300:],
        labels[300:],
    )


def shipped(name: str) -> tuple:
    data, rows = read_data("fashion-mnist"), [*range(1000), *range(60_000, 62_000)]
    model = timm.create_model(name, pretrained=True)
    images, labels = (
        decode(data, rows, th.contract(model).preprocessing)[:, 0].numpy(),
        np.array(data.labels)[rows],
    )
    return model, images[:1000], images[1000:], labels[1000:]


def bottles(folder: Path) -> tuple:
    with np.load(folder / "bottles.npz") as data:
        good, others = data["good"], data["images"]
    return (
        th.fit(good[:60], method="one-class").model,
        good[:60],
        np.concatenate([good[60:], others]),
        None,
    )


def as_stated(given: dict, images: np.ndarray) -> np.ndarray:
    """N×C×H×W, of images that have the model's size."""
    x = (images.reshape(*images.shape[:3], -1) / given["divisor"] - given["mean"]) / given["std"]
    return x.transpose(0, 3, 1, 2).astype(np.float32)


def flags(folder: Path, scratch: Path) -> Iterator[list[str]]:
    cases = {
        "`fit` on steel": steel(folder),
        SHIPPED[2]: shipped(SHIPPED[2]),
        "a detector of bottles": bottles(folder),
    }
    for name, (model, known, images, _) in cases.items():
        draw, shape = (
            np.random.RandomState(1),
            (len(images := images[:1000]) // 10, *images.shape[1:]),
        )
        blank = np.broadcast_to(draw.randint(0, 256, shape[0]), shape[::-1]).T
        mix = np.concatenate([images, draw.randint(0, 256, shape), blank]).astype(np.uint8)
        expected, cells = th.predict(model, mix).unfamiliar, []
        for options in ({}, {"precision": "int8", "data": known}):
            session = onnxruntime.InferenceSession(
                th.export(model, scratch / "model.onnx", novelty=True, force=True, **options).out
            )
            x = as_stated(json.loads(session.get_modelmeta().custom_metadata_map["input"]), mix)
            found = np.concatenate(
                [session.run(["unfamiliar"], {"images": one[None]})[0] for one in x]
            )
            cells.append(f"{np.mean(found == expected):.1%}")
        yield [name, f"{len(mix):,}", f"{np.mean(expected):.0%}", *cells]


def in_micro(folder: Path, scratch: Path) -> Iterator[list[str]]:
    cases = {name: shipped(name) for name in SHIPPED}
    for most, draw in product((300_000, 80_000), range(DRAWS)):
        cases[f"steel, {most:,} parameters, draw {draw + 1}"] = steel(
            folder, draw, max_parameters=most
        )
    for name, (model, known, images, labels) in cases.items():
        done = th.export(
            model,
            scratch / "model.tflite",
            precision="int8",
            data=known,
            normalize=True,
            force=True,
        )
        (logits,), arena = micro.run(done.out, torch.tensor(images[:, None] / 255).float())
        before, after = th.predict(model, images).probabilities.argmax(1), logits.argmax(1).numpy()
        classes, labels = np.array(th.contract(model).labels), labels.astype(str)
        change = np.mean(classes[after] == labels) - np.mean(classes[before] == labels)
        sizes = (f"{size / 1000:.0f}" for size in (done.bytes, arena))
        yield [name, *sizes, f"{np.mean(before == after):.1%}", f"{100 * change:+.1f}"]


TABLES = {
    "flags": (flags, ("Model", "Images", "Flagged", "Same flag, fp32", "int8")),
    "micro": (in_micro, ("Model", "File, kB", "Arena, kB", "Agreement", "Accuracy, points")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Noise and blank frames are given on purpose.
    with TemporaryDirectory() as scratch:
        for rows, header in map(TABLES.get, args.tables):
            print(table(header, list(rows(args.folder, Path(scratch)))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
