"""One small labelled set of images, written in every layout that is read."""

import csv
import gzip
import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

IMAGES = np.random.RandomState(0).randint(0, 256, (12, 6, 6), np.uint8)
IMAGES[:, 0, 0] = IMAGES[:, -1, -1] = 0
LABELS = np.array([2, 0, 1, 1, 0, 2, 0, 0, 1, 2, 2, 1])
SPLITS = {"train": range(8), "test": range(8, 12)}
SHUFFLED = [7, 2, 11, 0, 5, 9, 3, 10, 1, 8, 6, 4]
PIXELS = [f"pixel{index}" for index in range(36)]


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    return file.getvalue()


def write_images(root, pattern, rows=range(12)):
    for row in rows:
        name = pattern.format(row=row, label=LABELS[row], split="train" if row < 8 else "test")
        place(root / name).write_bytes(png(IMAGES[row]))
    return root


def write_csv(path, rows, **options):
    with place(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def write_jsonl(path, records):
    place(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_idx(path, array):
    content = (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype(np.uint8).tobytes()
    )
    place(path).write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_parquet(path, rows, names=None, **columns):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = columns or {"label": LABELS[rows]}
    features = {
        "img": {"_type": "Image"},
        **{name: {"names": names, "_type": "ClassLabel"} for name in columns},
    }
    table = arrow.table(
        {"img": [{"bytes": png(IMAGES[row]), "path": None} for row in rows], **columns},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    parquet.write_table(table, place(path))
    return path


def named(pattern="s{}.png", rows=SHUFFLED):
    return [[pattern.format(row), int(LABELS[row])] for row in rows]


def flat(rows=range(12)):
    return [[LABELS[row], *IMAGES[row].ravel()] for row in rows]


def class_folders(root):
    return write_images(root, "{label}/{row}.png")


def wrapped_splits(root):
    return write_images(root, "archive/seg_{split}/seg_{split}/{label}/{row}.png")


def image_folder_metadata(root):
    write_csv(root / "metadata.csv", [["file_name", "label"], *named("images/s{}.png")])
    return write_images(root, "images/s{row}.png")


def json_lines_in_splits(root):
    for split, rows in SPLITS.items():
        write_jsonl(
            root / split / "metadata.jsonl",
            [{"file_name": a, "label": b} for a, b in named(rows=rows[::-1])],
        )
    return write_images(root, "{split}/s{row}.png")


def same_ids_in_each_split(root):
    for split, rows in SPLITS.items():
        write_csv(
            root / f"{split}.csv",
            [["Id", "Category"], *([row - rows[0], LABELS[row]] for row in rows)],
        )
        for row in rows:
            place(root / f"{split}_images/{row - rows[0]:03d}.png").write_bytes(png(IMAGES[row]))
    write_csv(root / "sample_submission.csv", [["Id", "Category"], *([row, 0] for row in range(4))])
    return root


def unzipped_twice(root):
    for split, rows in SPLITS.items():
        write_csv(root / f"{split}.csv", [["id", "has_cactus"], *named(rows=rows)])
    return write_images(root, "{split}/{split}/s{row}.png")


def windows_paths(root):
    write_images(root, "scans/s{row}.png")
    return write_csv(
        root / "labels.tsv", [["Bild", "Klasse"], *named(".\\Scans\\S{}.PNG")], delimiter="\t"
    )


def names_without_headings(root):
    return write_csv(write_images(root, "s{row}.png") / "labels.csv", named())


def one_hot_table(root):
    rows = ([name, *(float(label == other) for other in (2, 0, 1))] for name, label in named())
    write_csv(root / "_classes.csv", [["filename", " 2", " 0", " 1"], *rows])
    return write_images(root, "s{row}.png")


def one_hot_npz(root):
    np.savez(root / "data.npz", x=IMAGES, y=np.eye(3, dtype=bool)[LABELS])
    return root / "data.npz"


def pixel_columns(root):
    return write_csv(root / "pixels.csv", [["label", *PIXELS], *flat()])


def pixel_columns_in_splits(root):
    for split, rows in SPLITS.items():
        headings = ["label", *(f"{y}x{x}" for y in range(1, 7) for x in range(1, 7))]
        write_csv(root / f"signs_{split}.csv", [headings, *flat(rows)])
        write_csv(root / f"signs_{split}/signs_{split}.csv", [headings, *flat(rows)])
    return write_images(root, "preview.png", [0])


def pixel_columns_sorted_as_text(root):
    order = sorted(range(36), key=PIXELS.__getitem__)
    rows = ([row, *IMAGES[row].ravel()[order], LABELS[row]] for row in range(12))
    return write_csv(root / "pixels.csv", [["", *sorted(PIXELS), "class"], *rows])


def pixels_with_decimal_commas(root):
    rows = (
        [label, *(f"{value / 255:.4f}".replace(".", ",") for value in pixels)]
        for label, *pixels in flat()
    )
    return write_csv(
        root / "pixels.csv", [["My scans"], [], ["Label", *range(36)], *rows], delimiter=";"
    )


def pixels_without_headings(root):
    return write_csv(root / "pixels.csv", flat())


def pixels_from_savetxt(root):
    np.savetxt(root / "pixels.csv", flat(), delimiter=",")
    return root / "pixels.csv"


def spaced_pixels(root):
    rows = ([label, " ".join(map(str, pixels))] for label, *pixels in flat())
    return write_csv(root / "faces.csv", [["emotion", "pixels"], *rows])


def pixels_in_json_lines(root):
    records = [
        {"image": image.tolist(), "label": int(label)}
        for image, label in zip(IMAGES, LABELS, strict=True)
    ]
    return write_jsonl(root / "pixels.jsonl", records)


def emnist_csv(root):
    return write_csv(
        root / "emnist-digits-train.csv",
        ([LABELS[row], *IMAGES[row].T.ravel()] for row in range(12)),
    )


def parquet_shards(root):
    write_parquet(root / "data/train-00000-of-00002.parquet", range(5))
    write_parquet(root / "data/train-00001-of-00002.parquet", range(5, 8))
    write_parquet(root / "data/test-00000-of-00001.parquet", range(8, 12))
    return root


def flat_npz(root):
    np.savez_compressed(root / "flat.npz", X=IMAGES.reshape(12, -1), y=LABELS)
    return root / "flat.npz"


def npy_with_metadata(root):
    np.save(root / "images.npy", IMAGES)
    write_csv(root / "metadata.csv", [["index", "label"], *enumerate(LABELS)])
    return root


def npy_pairs(root):
    for split, rows in SPLITS.items():
        np.save(root / f"X_{split}.npy", IMAGES[rows])
        np.save(root / f"y_{split}.npy", LABELS[rows])
    return root


def npz_pair(root):
    np.savez(root / "k49-train-imgs.npz", IMAGES)
    np.savez(root / "k49-train-labels.npz", LABELS)
    np.savez(root / "kmnist-train-labels.npz", LABELS[::-1])
    return root / "k49-train-imgs.npz"


def idx_in_folders(root):
    for split, rows in zip(("train", "t10k"), SPLITS.values(), strict=True):
        write_idx(root / f"{split}-images-idx3-ubyte/{split}-images.idx3-ubyte", IMAGES[rows])
        write_idx(root / f"{split}-labels-idx1-ubyte/{split}-labels.idx1-ubyte", LABELS[rows])
    return root


def emnist_idx(root):
    write_idx(root / "emnist-digits-train-images-idx3-ubyte.gz", IMAGES.swapaxes(1, 2))
    write_idx(root / "emnist-digits-train-labels-idx1-ubyte", LABELS)
    return root


WITH_SPLITS = [
    *(
        wrapped_splits,
        json_lines_in_splits,
        same_ids_in_each_split,
        pixel_columns_in_splits,
        parquet_shards,
    ),
    *(npy_pairs, idx_in_folders, unzipped_twice),
]
LAYOUTS = [
    *WITH_SPLITS,
    *(class_folders, image_folder_metadata, windows_paths, names_without_headings, pixel_columns),
    *(
        pixel_columns_sorted_as_text,
        pixels_with_decimal_commas,
        pixels_without_headings,
        pixels_from_savetxt,
    ),
    *(
        spaced_pixels,
        pixels_in_json_lines,
        emnist_csv,
        flat_npz,
        npy_with_metadata,
        npz_pair,
        emnist_idx,
    ),
    *(one_hot_table, one_hot_npz),
]
