"""Exported files on real images: the flag in ONNX, and int8 in ONNX and TensorFlow Lite Micro.

FOLDER holds steel.npz and bottles.npz. It needs the export and litert extras, Fashion-MNIST and
ResNet-18's weights.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import timm
import torch
from torch import nn

import timm_hybrids as th
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import read_data
from timm_hybrids.deploy import micro, tflite_file
from timm_hybrids.output.markup import table

SHIPPED = ("edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24")
Rows = Iterator[list[str]]


@dataclass(frozen=True)
class Case:
    """A model, images to calibrate it on, and other images with their labels."""

    model: nn.Module
    calibration: np.ndarray
    images: np.ndarray
    labels: np.ndarray | None = None


def steel(folder: Path, max_parameters: int | None = None) -> Case:
    with np.load(folder / "steel.npz") as data:
        order = np.random.RandomState(0).permutation(len(data["labels"]))
        images = data["images"][order]
        labels = data["labels"][order]
    model = th.fit(images[:300], labels[:300], max_parameters=max_parameters).model
    return Case(model, calibration=images[:300], images=images[300:], labels=labels[300:])


def shipped(name: str) -> Case:
    data = read_data("fashion-mnist")
    rows = [*range(1000), *range(60_000, 62_000)]
    model = timm.create_model(name, pretrained=True)
    images = decode(data, rows, th.contract(model).preprocessing)[:, 0].numpy()
    labels = np.array(data.labels)[rows]
    return Case(model, calibration=images[:1000], images=images[1000:], labels=labels[1000:])


def bottles(folder: Path) -> Case:
    with np.load(folder / "bottles.npz") as data:
        good = data["good"]
        others = np.concatenate([good[60:], data["images"]])
    model = th.fit(good[:60], method="one-class").model
    return Case(model, calibration=good[:60], images=others)


def with_odd_images(images: np.ndarray) -> np.ndarray:
    """With a tenth as many of noise, and as many blank frames."""
    draw = np.random.RandomState(1)
    shape = (len(images) // 10, *images.shape[1:])
    blank = np.stack([np.full(shape[1:], grey) for grey in draw.randint(0, 256, shape[0])])
    noise = draw.randint(0, 256, shape)
    return np.concatenate([images, noise, blank]).astype(np.uint8)


def flags_in_onnx(path: Path, images: np.ndarray) -> np.ndarray:
    """As a user would get them, for images that have the model's size."""
    session = onnxruntime.InferenceSession(path)
    scaling = json.loads(session.get_modelmeta().custom_metadata_map["input"])
    pixels = images.reshape(*images.shape[:3], -1)
    inputs = (pixels / scaling["divisor"] - scaling["mean"]) / scaling["std"]
    inputs = inputs.transpose(0, 3, 1, 2).astype(np.float32)
    return np.concatenate([session.run(["unfamiliar"], {"images": x[None]})[0] for x in inputs])


def flag_rows(folder: Path, scratch: Path) -> Rows:
    cases = {
        "`fit` on steel": steel(folder),
        SHIPPED[2]: shipped(SHIPPED[2]),
        "a detector of bottles": bottles(folder),
    }
    for name, case in cases.items():
        images = with_odd_images(case.images[:1000])
        expected = th.predict(case.model, images).unfamiliar
        row = [name, f"{len(images):,}", f"{np.mean(expected):.0%}"]
        for options in ({}, {"precision": "int8", "data": case.calibration}):
            done = th.export(case.model, scratch / "a.onnx", novelty=True, force=True, **options)
            row.append(f"{np.mean(flags_in_onnx(done.out, images) == expected):.1%}")
        yield row


def against_pytorch(case: Case, logits: np.ndarray) -> list[str]:
    """The agreement, and the change of accuracy in points."""
    assert case.labels is not None
    classes = np.array(th.contract(case.model).labels)
    before = classes[th.predict(case.model, case.images).probabilities.argmax(1)]
    after = classes[logits.argmax(1)]
    truth = case.labels.astype(str)
    change = np.mean(after == truth) - np.mean(before == truth)
    return [f"{np.mean(before == after):.1%}", f"{100 * change:+.1f}"]


def export_int8(case: Case, path: Path) -> th.ExportResult:
    """As a file that takes pixels over 255."""
    return th.export(
        case.model, path, precision="int8", data=case.calibration, normalize=True, force=True
    )


def onnx_rows(_folder: Path, scratch: Path) -> Rows:
    for name in SHIPPED:
        case = shipped(name)
        session = onnxruntime.InferenceSession(export_int8(case, scratch / "a.onnx").out)
        (logits,) = session.run(None, {"images": np.float32(case.images[:, None] / 255)})
        yield [name, *against_pytorch(case, logits)]


def micro_rows(folder: Path, scratch: Path) -> Rows:
    cases = {name: shipped(name) for name in SHIPPED}
    for most in (300_000, 80_000):
        cases[f"steel, {most:,} parameters"] = steel(folder, max_parameters=most)
    for name, case in cases.items():
        done = export_int8(case, scratch / "a.tflite")
        inputs = torch.tensor(case.images[:, None] / 255).float()
        (logits,), _ = micro.run(tflite_file.Runtime(done.out), inputs)
        sizes = (done.bytes, done.arena_bytes, done.esp32s3_arena_bytes)
        kilobytes = [f"{size / 1000:.0f}" for size in sizes]
        yield [name, *kilobytes, *against_pytorch(case, logits.numpy())]


COSTS = ("Agreement", "Accuracy, points")
TABLES = {
    "flags": (flag_rows, ("Model", "Images", "Flagged", "Same flag, fp32", "int8")),
    "onnx": (onnx_rows, ("Model", *COSTS)),
    "micro": (micro_rows, ("Model", "File, kB", "Cortex-M, kB", "ESP32-S3, kB", *COSTS)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Noise and blank frames are given on purpose.
    with TemporaryDirectory() as scratch:
        for name in args.tables:
            make_rows, header = TABLES[name]
            rows = list(make_rows(args.folder, Path(scratch)))
            print(table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
