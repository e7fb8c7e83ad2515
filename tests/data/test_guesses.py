"""Nothing about a layout is guessed in silence."""

import csv
import io
import os
import sys

import layouts
import numpy as np
import pytest
from layouts import IMAGES, LABELS, write_csv, write_images, write_jsonl
from readings import RIGHT, labelled, not_learnt, pixels, quietly, refused, warned

from timm_hybrids.data.reader import as_dataset
from timm_hybrids.output.markup import write_csv as print_csv


@pytest.mark.parametrize(
    ("labels", "names", "wanted", "text"),
    [
        (["0", "2"], ["2", "0", "1"], ["0", "2"], "not as positions"),
        ([0, 2], ["2", "0", "1"], ["2", "1"], "as positions"),
        ([0, 2], [30, 50, 70], ["30", "70"], None),
        ([1, 3], ["1", "2", "3"], ["1", "3"], None),
    ],
)
def test_class_names_that_are_numbers(labels, names, wanted, text, tmp_path):
    np.savez(path := tmp_path / "data.npz", images=IMAGES[:2], labels=labels, class_names=names)
    assert (warned(path, text) if text else quietly(path)).labels == wanted


def test_the_arrays_of_an_npz_are_used_or_named(tmp_path):
    arrays = {
        "trainX": IMAGES[:2],
        "trainY": [0, 1],
        "x_test": IMAGES[2:3],
        "digit_test": [1],
        "image_ids": [4, 5],
    }
    np.savez(path := tmp_path / "data.npz", **arrays, groups_train=["a", "b"], test_groups=["b"])
    data = warned(path, "ignored the array.s. digit_test, image_ids")
    assert (data.labels, data.groups) == (["0", "1", None], ["a", "b", "b"])
    assert warned(path, "trainY", label_column="digit").labels == [None, None, "1"]


def test_sorted_metadata_is_refused(tmp_path):
    order = np.argsort(LABELS, kind="stable")
    table = layouts.npy_with_metadata(tmp_path) / "metadata.csv"
    for heading, style in [
        ("Unnamed: 0", "{}.0"),
        ("n", "{}"),
        ("id", "{}00"),
        ("file", "s{}"),
        ("scan", "s{}"),
    ]:
        write_csv(table, [[heading, "label"], *([style.format(row), LABELS[row]] for row in order)])
        refused(tmp_path, "not in the order")
        write_csv(
            table, [[heading, "label"], *([style.format(row), LABELS[row]] for row in range(12))]
        )
        assert labelled(quietly(tmp_path)) == RIGHT


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("photos/{label}/{row}.png", "wrapper folder .*photos"),
        ("{split}ing_set/{label}/{row}.png", r"training_set \(train\)"),
        ("{split}/Images/{label}/{row}.png", "wrapper folder train/Images"),
        ("{label}/{split}ed/{row}.png", "merged: 1/tested, 1/trained"),
    ],
)
def test_what_is_assumed_of_folders_is_named(pattern, text, tmp_path):
    assert labelled(warned(write_images(tmp_path, pattern), text)) == RIGHT


def test_a_wrapper_around_unlabelled_test_images_is_no_class(tmp_path):
    write_images(tmp_path, "Final_Training/Images/{label}/{row}.png", range(8))
    data = as_dataset(write_images(tmp_path, "Final_Test/Images/{row}.png", [8]))
    assert (data.splits[0], data.labels[0]) == ("test", None)


@pytest.mark.parametrize("name", ["test", "Validation", "test_images"])
def test_held_out_images_beside_the_classes_are_no_class(name, tmp_path):
    write_images(layouts.class_folders(tmp_path), "test_tube/a.png", [0])
    assert "test_tube" in quietly(tmp_path).labels
    not_learnt(write_images(tmp_path, f"{name}/a.png", [0]), f"has {name} beside its class folders")


def test_masks_beside_the_splits_are_no_class_and_no_split(tmp_path):
    for place in ("ground_truth/cut", "test/cut", "test/good", "train/good"):
        write_images(tmp_path, f"{place}/000.png", [0])
    data = quietly(tmp_path)
    assert (data.splits, data.labels) == (["test", "test", "train"], ["cut", "good", "good"])


def test_hidden_and_empty_class_folders_are_named(tmp_path):
    write_images(
        write_images(layouts.class_folders(tmp_path), ".308/a.png", [0]), ".git/a.png", [0]
    )
    (tmp_path / "rare").mkdir()
    write_jsonl(write_images(tmp_path / "run", "learning_curve.png", [0]) / "contract.json", [{}])
    assert len(warned(tmp_path, r"hidden or empty: \.308, rare\.$")) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_names_that_are_not_utf_8_can_be_printed(tmp_path):
    data = warned(
        write_images(tmp_path, os.fsdecode(b"caf\xe9/\xe9.png"), [0]), "not named in UTF-8"
    )
    assert (
        data.labels == ["caf\\xe9"]
        and data.names[0].encode().endswith(b"\\xe9.png")
        and pixels(data)
    )


def test_control_characters_leave_csv_rows_whole():
    rows, file = [["a\rb", "c\r"], ["d\ne", "\x1b\x85"]], io.StringIO()
    print_csv(file, rows)
    assert list(csv.reader(io.StringIO(file.getvalue(), newline=""))) == rows
