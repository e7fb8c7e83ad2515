"""Every layout gives the same data, and a damaged one a message."""

import os
import pickle
import random

import layouts
import pytest
from layouts import IMAGES
from PIL import Image
from readings import RIGHT, labelled, pixels

from timm_hybrids import HybridsError
from timm_hybrids.data.reader import as_dataset

each_layout = pytest.mark.parametrize("layout", layouts.LAYOUTS, ids=lambda layout: layout.__name__)
MUTATIONS = int(os.environ.get("MUTATIONS", 30))


@each_layout
def test_each_layout_gives_the_same_labels_on_the_same_images(layout, tmp_path):
    data = pickle.loads(pickle.dumps(as_dataset(layout(tmp_path))))
    assert len(data) == 12 and labelled(data) == RIGHT
    if layout in layouts.WITH_SPLITS:
        tests = {
            image.tobytes()
            for image, split in zip(pixels(data), data.splits, strict=True)
            if split == "test"
        }
        assert (
            tests == {image.tobytes() for image in IMAGES[8:]} and data.splits.count("train") == 8
        )
    else:
        assert set(data.splits) == {None}


@each_layout
def test_the_sources_are_all_that_is_read(layout, tmp_path):
    source = layout(tmp_path)
    for path in {path for path in tmp_path.rglob("*") if path.is_file()} - set(
        as_dataset(source).sources
    ):
        path.unlink()
    assert labelled(as_dataset(source)) == RIGHT


def mutated(content, draw):
    at, other = (draw.randrange(min(len(content), draw.choice([16, 150, 10**6]))) for _ in range(2))
    pieces = [
        b"",
        b"\n",
        b'"',
        b",",
        b"\0",
        b"\xff\xff\xff\x7f",
        b"nan",
        b"9" * 30,
        b"[",
        draw.randbytes(1),
    ]
    return draw.choice(
        [
            content[:at],
            content[:at] + content[other:],
            content[:at] + draw.choice(pieces) + content[at + draw.choice([0, 1, 4]) :],
            content[:at] + draw.randbytes(1) + content[at + 1 :],
        ]
    )


def fuzz(source, files, rounds):
    draw = random.Random(0)
    for _ in range(rounds):
        path = draw.choice(files)
        content = path.read_bytes()
        path.write_bytes(mutated(content, draw))
        try:
            data = as_dataset(source)
            assert len(pixels(data)) == len(data.labels) == len(data.splits) > 0
        except HybridsError as error:
            assert str(error)
        path.write_bytes(content)


@each_layout
def test_a_mutated_file_gives_a_result_or_a_message(layout, tmp_path):
    source = layout(tmp_path)
    files = as_dataset(source).sources
    fuzz(source, [path for path in files if path.suffix != ".png"] or files, MUTATIONS)


@pytest.mark.parametrize("kind", ["png", "jpg", "tif", "gif", "bmp", "webp", "pgm"])
def test_a_mutated_image_gives_a_result_or_a_message(kind, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(IMAGES[0]).save(path := tmp_path / f"image.{kind}", exif=exif)
    fuzz(path, [path], MUTATIONS)
