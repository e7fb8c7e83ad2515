"""Images in a table or an array."""

import sys
import zipfile

import layouts
import numpy as np
import pytest
from layouts import IMAGES, PIXELS, flat, write_csv, write_parquet
from readings import RIGHT, labelled, pixels, quietly, refused, warned

from timm_hybrids import HybridsError
from timm_hybrids.data.formats import npz
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.weights.registry import GREY_24


def test_the_end_that_holds_the_labels_is_named_or_asked_for(tmp_path):
    warned(write_csv(tmp_path / "first.csv", flat()), "first is read as the labels")
    assert as_dataset(write_csv(tmp_path / "gap.csv", [["", *flat()[0][1:]], *flat()])).labels[
        :2
    ] == [None, "2"]
    last = write_csv(tmp_path / "last.csv", [[*values, label] for label, *values in flat()])
    refused(last, "label_column='last'")
    assert labelled(quietly(last, label_column="last")) == RIGHT
    noisy = (
        [row % 3, *values[1:], label] for row, (label, *values) in enumerate(sorted(flat() * 90))
    )
    refused(write_csv(last, noisy), "either end")
    assert (
        quietly(write_csv(last, [[*values, "cat"] for _, *values in flat()])).labels == ["cat"] * 12
    )
    assert quietly(write_csv(last, [values for _, *values in flat()])).labels == [None] * 12


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ([1] * 36, "line 14: expected 36 numbers"),
        ([1] * 38, "line 14: more cells"),
        ([1] * 36 + ["nan"], "line 14: expected 36 numbers"),
        (["label", *PIXELS], "line 14: expected 36 numbers"),
    ],
)
def test_a_bad_row_of_pixels_is_named(row, text, tmp_path):
    refused(write_csv(tmp_path / "pixels.csv", [["label", *PIXELS], *flat(), row]), text)


@pytest.mark.parametrize("value", [256, 0.5])
def test_a_table_that_holds_no_bytes_is_not_read_as_bytes(value, tmp_path):
    data = as_dataset(
        write_csv(tmp_path / "pixels.csv", [["label", *PIXELS], *flat(), [1] * 36 + [value]])
    )
    with pytest.raises(HybridsError, match="scale them"):
        decode(data, range(13), GREY_24)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_long_table_reads_as_a_short_one(delimiter, tmp_path):
    rows = [[row[0], *row[1:], f"g{index}"] for index, row in enumerate(flat() * 30)]
    rows[300][-1], rows[301][5] = f"two{delimiter}\nlines", f"{rows[301][5]}.0"
    table = [["label", *PIXELS, "group"], *rows[:330], [""] * 38, *rows[330:]]
    data = quietly(write_csv(tmp_path / "long.csv", table, delimiter=delimiter))
    assert np.array_equal(pixels(data), np.tile(IMAGES, (30, 1, 1)))
    assert (data.labels, data.groups) == ([str(row[0]) for row in rows], [row[-1] for row in rows])
    table[-1][7] = "1;2"
    refused(write_csv(tmp_path / "long.csv", table, delimiter=delimiter), "line 363: expected 36")


def test_a_usage_column_gives_the_splits_and_a_test_file_may_lack_labels(tmp_path):
    rows = [[*row, "Training" if index < 8 else "PublicTest"] for index, row in enumerate(flat())]
    write_csv(tmp_path / "train.csv", [["digit", *PIXELS, "Usage"], *rows])
    write_csv(tmp_path / "test.csv", [PIXELS, flat()[0][1:]])
    data = quietly(tmp_path, label_column="digit")
    assert (data.splits[7:], data.labels[11:]) == (
        ["train", *["publictest"] * 4, "test"],
        ["1", None],
    )


def test_parquet_class_names_and_unlabelled_rows(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "one.parquet", range(3), ["up", "down"], kind=[1, -1, 0])
    data = warned(path, "label -1")
    assert (data.labels, data.class_order, data.label_type) == (
        ["down", None, "up"],
        ["up", "down"],
        "text",
    )
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    refused(path, "pip install pyarrow")


def test_several_data_sets_in_one_folder_are_not_mixed(tmp_path):
    for name in ("cifar-10", "cifar-100"):
        np.save(tmp_path / f"{name}-train-images.npy", IMAGES)
    refused(tmp_path, "several data sets.*cifar-10-.*cifar-100-")
    (tmp_path / "cifar-100-train-images.npy").rename(tmp_path / "cifar-10-test-noisy-images.npy")
    assert set(as_dataset(tmp_path).splits) == {"train", "test_noisy"}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.mat", r"fit\(images"),
        ("a.h5", r"fit\(images"),
        ("a.pkl", r"fit\(images"),
        ("a.zip", "unpack"),
    ],
)
def test_an_unread_format_gets_advice(name, advice, tmp_path):
    (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    for source in (tmp_path, tmp_path / name):
        refused(source, f"{name}.*{advice}")


def test_limits_hold_for_tables(tmp_path, monkeypatch):
    with (tmp_path / "endless.csv").open("wb") as file:
        file.truncate(2**24)
    refused(tmp_path / "endless.csv", "line 1 is over the limit")
    table, parquet = (
        layouts.pixel_columns(tmp_path),
        write_parquet(tmp_path / "one.parquet", range(12)),
    )
    for limit in ("MAX_BYTES", "MAX_ROWS"):
        with monkeypatch.context() as patch:
            patch.setattr(f"timm_hybrids.data.dataset.{limit}", 10)
            for path in (table, parquet):
                refused(path, "over the limit")


def test_an_npz_over_the_row_limit_is_refused_from_its_header(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "many.npz", "w") as archive,
        archive.open("images.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(
            member, {"descr": "|u1", "fortran_order": False, "shape": (10**7 + 1, 5, 5)}
        )
    refused(tmp_path / "many.npz", "over the limit of 10,000,000 rows")


def test_only_a_large_npy_file_stays_mapped(tmp_path, monkeypatch):
    np.save(tmp_path / "images.npy", IMAGES)
    assert npz.read_npy(tmp_path / "images.npy").flags.owndata
    monkeypatch.setattr(npz, "MAP_ABOVE", 10)
    assert not npz.read_npy(tmp_path / "images.npy").flags.owndata
