import csv
import io
import os
import pickle
import random
import struct
import sys
import warnings
import zipfile
import zlib

import layouts
import numpy as np
import pytest
from layouts import IMAGES, LABELS, PIXELS, flat, named, write_csv, write_images, write_jsonl, write_parquet
from PIL import Image

from timm_hybrids import HybridsError
from timm_hybrids.data.formats import npz
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.output.markup import write_csv as print_csv
from timm_hybrids.weights.registry import GREY_24

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_layout = pytest.mark.parametrize("layout", layouts.LAYOUTS, ids=lambda layout: layout.__name__)
MUTATIONS = int(os.environ.get("MUTATIONS", 30))
RIGHT = {image.tobytes(): str(label) for image, label in zip(IMAGES, LABELS, strict=True)}


def pixels(data):
    return [np.asarray(data.image(row, "white")) for row in range(len(data))]


def labelled(data):
    return {image.tobytes(): label for image, label in zip(pixels(data), data.labels, strict=True)}


def warned(source, text, **options):
    with pytest.warns(UserWarning, match=text):
        return as_dataset(source, **options)


def refused(source, text, **options):
    with pytest.raises(HybridsError, match=text):
        as_dataset(source, **options)


def quietly(source, **options):
    with warnings.catch_warnings(action="error"):
        return as_dataset(source, **options)


@each_layout
def test_each_layout_gives_the_same_labels_on_the_same_images(layout, tmp_path):
    data = pickle.loads(pickle.dumps(as_dataset(layout(tmp_path))))
    assert len(data) == 12 and labelled(data) == RIGHT
    if layout in layouts.WITH_SPLITS:
        tests = {image.tobytes() for image, split in zip(pixels(data), data.splits, strict=True) if split == "test"}
        assert tests == {image.tobytes() for image in IMAGES[8:]} and data.splits.count("train") == 8
    else:
        assert set(data.splits) == {None}


@each_layout
def test_the_sources_are_all_that_is_read(layout, tmp_path):
    source = layout(tmp_path)
    for path in {path for path in tmp_path.rglob("*") if path.is_file()} - set(as_dataset(source).sources):
        path.unlink()
    assert labelled(as_dataset(source)) == RIGHT


def mutated(content, draw):
    at, other = (draw.randrange(min(len(content), draw.choice([16, 150, 10**6]))) for _ in range(2))
    pieces = [b"", b"\n", b'"', b",", b"\0", b"\xff\xff\xff\x7f", b"nan", b"9" * 30, b"[", draw.randbytes(1)]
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


# Labels in a table


def with_rows(root, *more, headings=("file_name", "label")):
    write_csv(root / "metadata.csv", [headings, *named(), *more])
    return write_images(root, "s{row}.png")


def test_a_plain_table_gives_no_warning_and_its_order_does_not_matter(tmp_path):
    data = quietly(with_rows(tmp_path))
    assert data.names == sorted(data.names) == quietly(tmp_path / "metadata.csv").names
    assert data.label_type == "integer"


def test_missing_duplicate_and_unlisted_images_are_named(tmp_path):
    assert labelled(warned(with_rows(tmp_path, ["gone.png", 1]), "no image file: gone.png")) == RIGHT
    assert len(warned(with_rows(tmp_path, ["s3.png", 1]), "duplicate rows.*s3.png")) == 12
    refused(with_rows(tmp_path, ["s3", 2]), "disagree.*s3.png")
    write_images(with_rows(tmp_path), "extra.png", [0])
    assert warned(tmp_path, "no row.*extra.png").labels.count(None) == 1
    assert len(warned(tmp_path / "metadata.csv", "no row.*extra.png")) == 12
    assert quietly(with_rows(tmp_path, ["extra.png", ""])).labels.count(None) == 1


def test_whole_numbers_stay_whole_beside_a_missing_one(tmp_path):
    rows = [["file", "label"], ["s0", "2.0"], ["s1", "NaN"], ["s2", "-2.0"], ["s3", ""]]
    table = write_csv(write_images(tmp_path, "s{row}.png", range(4)) / "labels.csv", rows)
    assert warned(table, "label NaN").labels == ["2", None, "-2", None]


def test_several_labels_in_a_row_are_named(tmp_path):
    write_images(tmp_path, "extra.png", [0])
    refused(with_rows(tmp_path, ["extra.png", "[0, 2]"]), "several labels on line 14")
    for label in ("0 2", "0;2", "0|7", "0, 2"):
        warned(with_rows(tmp_path, ["extra.png", label]), "several labels.*line 14")
    quietly(with_rows(tmp_path, ["extra.png", "ankle boot"]))
    records = [{"file": "s0.png", "labels": ["a"]}, {"file": "s1.png", "labels": []}]
    assert as_dataset(write_jsonl(tmp_path / "two.jsonl", records)).labels == ["a", None]
    refused(write_jsonl(tmp_path / "two.jsonl", [*records, {"file": "s2.png", "labels": [1, 2]}]), "several.*line 3")


def test_a_name_cannot_lead_outside(tmp_path):
    private = write_images(tmp_path, "private.png", [0]) / "private.png"
    for name in ("../private.png", "a/../../private.png", "..\\private.png", private, "C:\\private.png"):
        refused(with_rows(tmp_path / "data", [name, 0]), "private.png, outside")
    (tmp_path / "data/link.png").symlink_to(private)
    refused(with_rows(tmp_path / "data", ["link.png", 0]), "link.png.*through a link")
    write_csv(tmp_path / "data/metadata.csv", [["path", "label"], *named(f"{tmp_path}/data/s{{}}.png")])
    assert labelled(as_dataset(tmp_path / "data/metadata.csv")) == RIGHT


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    write_images(write_images(tmp_path, "a/s{row}.png"), "b/s{row}.png")
    refused(write_csv(tmp_path / "labels.csv", [["file", "label"], *named()]), "s7.png could be")


def test_the_column_of_labels_is_chosen_or_asked_for(tmp_path):
    write_images(tmp_path, "s{row}.png")
    rows = [[name, "x", label, name[:2]] for name, label in named()]
    write_csv(tmp_path / "labels.csv", [["image", "note", "Checked By", "writer"], *rows])
    refused(tmp_path, "any of note, checked_by, writer")
    data = quietly(tmp_path, label_column="checked by", group="Writer")
    assert labelled(data) == RIGHT and len(set(data.groups)) == 10
    refused(tmp_path, "no column named kind", label_column="kind")
    refused(tmp_path / "s0.png", "leave out label_column='kind'", label_column="kind")


def test_class_folders_win_over_a_table_that_is_not_metadata(tmp_path):
    rows = [["image", "label"], *([f"{row}.png", "other"] for row in range(12))]
    table = write_csv(layouts.class_folders(tmp_path) / "guesses.csv", rows)
    assert labelled(warned(tmp_path, "not from .*guesses.csv")) == RIGHT
    assert set(as_dataset(table).labels) == {"other"}
    table = table.rename(tmp_path / "metadata.csv")
    assert set(warned(tmp_path, "differ from the folder").labels) == {"other"}
    write_csv(table, [["image", "group"], *rows[1:]])
    assert labelled(data := quietly(tmp_path)) == RIGHT and set(data.groups) == {"other"}


@pytest.mark.parametrize("address", ["/data/upload/3/9f-{}.png", "https://host.invalid/9f-{}.png?key=1", "9f-{}"])
def test_a_tools_row_id_is_no_file_name(address, tmp_path):
    rows = ([task, address.format(row), LABELS[row]] for task, row in enumerate(layouts.SHUFFLED))
    write_csv(write_images(tmp_path, "{row}.png") / "export.csv", [["id", "image", "choice"], *rows])
    refused(tmp_path, "export.csv names .*9f-7", label_column="choice")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("file,label\ns0.png,café\n".encode("cp1252"), "not UTF-8"),
        (b"file,label\ns0.png,a\ns1.png,a,b\ns2.png,a\n", "more cells"),
        (b'file,label\ns0.png,"a\ns1.png,b\n', "open quote"),
        (b"label\na\nb\n", "none of its columns"),
        (b"file,class,category\ns0.png,a,b\n", "any of class, category"),
        (b"file,a,b\ns0.png,1,0\ns1.png,n/a,1\n", "not one-hot"),
        (b"file,a,b\ns0.png,1,0\ns1.png,1,1\n", "several labels on line 3"),
    ],
)
def test_a_table_of_labels_that_cannot_be_read_is_an_error(content, text, tmp_path):
    (write_images(tmp_path, "s{row}.png") / "mine.csv").write_bytes(content)
    refused(tmp_path, text)


def test_a_one_hot_table_keeps_its_class_names(tmp_path):
    rows = [["filename", "Ankle-Boot", "Bag"], ["s0.png", 0, 1], ["s1.png", "1e+00", "0.0"], ["s2.png", 0, 0]]
    write_csv(write_images(tmp_path, "s{row}.png", range(3)) / "_classes.csv", rows)
    assert quietly(tmp_path).labels == ["Bag", "Ankle-Boot", None]


@pytest.mark.parametrize(
    ("first", "second", "labels", "label_type"),
    [("7", "", ["7", None], "integer"), ("é", "b", ["é", "b"], "text"), ("", "", [None, None], "text")],
)
@pytest.mark.parametrize(("start", "delimiter", "end"), [("", ",", "\n"), ("\ufeff", ";", "\r\n")])
def test_a_folder_that_is_labelled_in_part(first, second, labels, label_type, start, delimiter, end, tmp_path):
    write_images(write_images(tmp_path, "={row}.png", [0]), "s{row}.png", [1, 2])
    text = f"{start}file,label{end}s1.png,{second}{end}./=0.png,{first}{end}"
    (tmp_path / "labels.csv").write_bytes(text.replace(",", delimiter).encode())
    data = as_dataset(tmp_path)
    assert (data.labels, data.label_type, set(data.splits)) == ([*labels, None], label_type, {None})
    (tmp_path / "labels.csv").write_bytes(f"{start}file{delimiter}label{end}".encode())
    assert as_dataset(tmp_path).labels == [None] * 3


def test_folders_that_cut_across_a_table_are_no_classes(tmp_path):
    write_images(write_images(tmp_path, "part1/s{row}.png", range(6)), "part2/s{row}.png", range(6, 12))
    table = write_csv(tmp_path / "labels.csv", [["file", "label"], *named()])
    refused(tmp_path, "part1, part2.*different classes")
    assert labelled(quietly(table)) == RIGHT


def test_predictions_saved_beside_the_images_are_no_labels(tmp_path):
    write_csv(tmp_path / "found.csv", [["image", "label", "probability"], *([*row, 0.9] for row in named())])
    assert set(warned(write_images(tmp_path, "s{row}.png"), "found.csv").labels) == {None}


# Images in a table or an array


def test_the_end_that_holds_the_labels_is_named_or_asked_for(tmp_path):
    warned(write_csv(tmp_path / "first.csv", flat()), "first is read as the labels")
    assert as_dataset(write_csv(tmp_path / "gap.csv", [["", *flat()[0][1:]], *flat()])).labels[:2] == [None, "2"]
    last = write_csv(tmp_path / "last.csv", [[*values, label] for label, *values in flat()])
    refused(last, "label_column='last'")
    assert labelled(quietly(last, label_column="last")) == RIGHT
    noisy = ([row % 3, *values[1:], label] for row, (label, *values) in enumerate(sorted(flat() * 90)))
    refused(write_csv(last, noisy), "either end")
    assert quietly(write_csv(last, [[*values, "cat"] for _, *values in flat()])).labels == ["cat"] * 12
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
    data = as_dataset(write_csv(tmp_path / "pixels.csv", [["label", *PIXELS], *flat(), [1] * 36 + [value]]))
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
    assert (data.splits[7:], data.labels[11:]) == (["train", *["publictest"] * 4, "test"], ["1", None])


def test_parquet_class_names_and_unlabelled_rows(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "one.parquet", range(3), ["up", "down"], kind=[1, -1, 0])
    data = warned(path, "label -1")
    assert (data.labels, data.class_order, data.label_type) == (["down", None, "up"], ["up", "down"], "text")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    refused(path, r"timm-hybrids\[parquet\]")


def test_several_data_sets_in_one_folder_are_not_mixed(tmp_path):
    for name in ("cifar-10", "cifar-100"):
        np.save(tmp_path / f"{name}-train-images.npy", IMAGES)
    refused(tmp_path, "several data sets.*cifar-10-.*cifar-100-")
    (tmp_path / "cifar-100-train-images.npy").rename(tmp_path / "cifar-10-test-noisy-images.npy")
    assert set(as_dataset(tmp_path).splits) == {"train", "test_noisy"}


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.mat", r"fit\(images"), ("a.h5", r"fit\(images"), ("a.pkl", r"fit\(images"), ("a.zip", "unpack")],
)
def test_an_unread_format_gets_advice(name, advice, tmp_path):
    (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    for source in (tmp_path, tmp_path / name):
        refused(source, f"{name}.*{advice}")


def test_limits_hold_for_tables(tmp_path, monkeypatch):
    with (tmp_path / "endless.csv").open("wb") as file:
        file.truncate(2**24)
    refused(tmp_path / "endless.csv", "line 1 is over the limit")
    table, parquet = layouts.pixel_columns(tmp_path), write_parquet(tmp_path / "one.parquet", range(12))
    for limit in ("MAX_BYTES", "MAX_ROWS"):
        with monkeypatch.context() as patch:
            patch.setattr(f"timm_hybrids.data.dataset.{limit}", 10)
            for path in (table, parquet):
                refused(path, "over the limit")


def test_an_npz_over_the_row_limit_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "many.npz", "w") as archive, archive.open("images.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "|u1", "fortran_order": False, "shape": (10**7 + 1, 5, 5)}
        )
    refused(tmp_path / "many.npz", "over the limit of 10,000,000 rows")


def test_only_a_large_npy_file_stays_mapped(tmp_path, monkeypatch):
    np.save(tmp_path / "images.npy", IMAGES)
    assert npz.read_npy(tmp_path / "images.npy").flags.owndata
    monkeypatch.setattr(npz, "MAP_ABOVE", 10)
    assert not npz.read_npy(tmp_path / "images.npy").flags.owndata


# No silent guess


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
    arrays = {"trainX": IMAGES[:2], "trainY": [0, 1], "x_test": IMAGES[2:3], "digit_test": [1], "image_ids": [4, 5]}
    np.savez(path := tmp_path / "data.npz", **arrays, groups_train=["a", "b"], test_groups=["b"])
    data = warned(path, "ignored the array.s. digit_test, image_ids")
    assert (data.labels, data.groups) == (["0", "1", None], ["a", "b", "b"])
    assert warned(path, "trainY", label_column="digit").labels == [None, None, "1"]


def test_sorted_metadata_is_refused(tmp_path):
    order = np.argsort(LABELS, kind="stable")
    table = layouts.npy_with_metadata(tmp_path) / "metadata.csv"
    for heading, style in [("Unnamed: 0", "{}.0"), ("n", "{}"), ("id", "{}00"), ("file", "s{}"), ("scan", "s{}")]:
        write_csv(table, [[heading, "label"], *([style.format(row), LABELS[row]] for row in order)])
        refused(tmp_path, "not in the order")
        write_csv(table, [[heading, "label"], *([style.format(row), LABELS[row]] for row in range(12))])
        assert labelled(quietly(tmp_path)) == RIGHT


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("photos/{label}/{row}.png", "wrapper folder .*photos"),
        ("{split}ing_set/{label}/{row}.png", r"training_set \(train\)"),
        ("{split}/Images/{label}/{row}.png", "wrapper folder Images"),
        ("{label}/{split}/{row}.png", "merged: 1/test, 1/train"),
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
    refused(write_images(tmp_path, f"{name}/a.png", [0]), f"has {name} beside its class folders")


def test_masks_beside_the_splits_are_no_class_and_no_split(tmp_path):
    for place in ("ground_truth/cut", "test/cut", "test/good", "train/good"):
        write_images(tmp_path, f"{place}/000.png", [0])
    data = quietly(tmp_path)
    assert (data.splits, data.labels) == (["test", "test", "train"], ["cut", "good", "good"])


def test_hidden_and_empty_class_folders_are_named(tmp_path):
    write_images(write_images(layouts.class_folders(tmp_path), ".308/a.png", [0]), ".git/a.png", [0])
    (tmp_path / "rare").mkdir()
    write_jsonl(write_images(tmp_path / "run", "learning_curve.png", [0]) / "contract.json", [{}])
    assert len(warned(tmp_path, r"hidden, empty or a saved model: \.308, rare, run\.$")) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_names_that_are_not_utf_8_can_be_printed(tmp_path):
    data = warned(write_images(tmp_path, os.fsdecode(b"caf\xe9/\xe9.png"), [0]), "not named in UTF-8")
    assert data.labels == ["caf\\xe9"] and data.names[0].encode().endswith(b"\\xe9.png") and pixels(data)


def test_control_characters_leave_csv_rows_whole():
    rows, file = [["a\rb", "c\r"], ["d\ne", "\x1b\x85"]], io.StringIO()
    print_csv(file, rows)
    assert list(csv.reader(io.StringIO(file.getvalue(), newline=""))) == rows


# Image files

WIDE = IMAGES[1, :4]


def tiff(values, **more):
    height, width = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 1, 278: height, 279: values.nbytes}
    tags |= {int(name[1:]): value for name, value in more.items()}
    tags[273] = 14 + 12 * (len(tags) + 1)
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + values.tobytes()


def png_line(bits, colour_type, line, *more):
    """A PNG file of two pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, bits, colour_type, 0, 0, 0)
    chunks = [header, *more, b"IDAT" + zlib.compress(b"\0" + line), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


DEEP = np.array([[1, 258, 4095, 700, 65535, 9]], "<u2")


@pytest.mark.parametrize(
    "content", [png_line(16, 2, DEEP.astype(">u2").tobytes()), tiff(DEEP, t256=2, t262=2, t277=3)], ids=["png", "tiff"]
)
def test_colour_keeps_its_16_bits(content, tmp_path):
    (tmp_path / "scan").write_bytes(content)
    assert np.array_equal(next(as_dataset(tmp_path).image.blocks([0])).values, DEEP.reshape(1, 1, 2, 3))


def test_a_fourth_band_of_a_tiff_is_not_dropped(tmp_path):
    (tmp_path / "tile.tif").write_bytes(tiff(WIDE[:, :4], t256=1, t262=2, t277=4, t338=0))
    with pytest.raises(HybridsError, match="4 bands"):
        pixels(as_dataset(tmp_path))


def test_a_plugin_that_is_registered_late_is_used(tmp_path, monkeypatch):
    (write_images(tmp_path, "a.png", [0]) / "b.late").write_bytes(b"late" + layouts.png(IMAGES[1]))
    assert len(as_dataset(tmp_path)) == 1
    monkeypatch.setattr(Image, "ID", [*Image.ID, "LATE"])
    monkeypatch.setitem(Image.EXTENSION, ".late", "LATE")
    opener = (lambda file, name: Image.open(io.BytesIO(file.read()[4:])), lambda start: start[:4] == b"late")
    monkeypatch.setitem(Image.OPEN, "LATE", opener)
    assert np.array_equal(pixels(as_dataset(tmp_path)), IMAGES[:2])


@pytest.mark.parametrize(
    "content",
    [
        tiff(255 - WIDE, t262=0),
        tiff((255 - WIDE) * np.uint16(257), t262=0),
        tiff(1 - WIDE / np.float32(255), t262=0, t339=3),
        tiff(np.rot90(WIDE), t274=6),
        tiff(np.rot90(WIDE) * np.uint16(257), t274=6),
    ],
    ids=["white is 0", "16 bits, white is 0", "floats, white is 0", "turned", "16 bits, turned"],
)
def test_tiff(content, tmp_path):
    (tmp_path / "scan.tif").write_bytes(content)
    assert np.array_equal(pixels(as_dataset(tmp_path))[0], WIDE)


def test_signed_bytes_in_a_tiff_keep_their_sign_and_have_no_usual_white(tmp_path):
    (tmp_path / "scan.tif").write_bytes(tiff(WIDE, t339=2))
    data = as_dataset(tmp_path)
    assert np.array_equal(next(data.image.blocks([0])).values[0, ..., 0], WIDE.view(np.int8))
    with pytest.raises(HybridsError, match="int8.*ambiguous"):
        decode(data, [0], GREY_24)


@pytest.mark.parametrize(
    ("bits", "colour_type", "line", "clear", "wanted"),
    [
        (2, 0, "60", "0001", [255, 170]),
        (4, 0, "12", "0001", [255, 34]),
        (16, 0, "1234 2222", "1234", [255, 34]),
        (16, 2, "1234" * 3 + "3434" * 3, "1234" * 3, [255, 52]),
    ],
)
def test_a_transparent_colour_at_any_depth(bits, colour_type, line, clear, wanted, tmp_path):
    (tmp_path / "ink.png").write_bytes(png_line(bits, colour_type, bytes.fromhex(line), b"tRNS" + bytes.fromhex(clear)))
    with Image.open(tmp_path / "ink.png") as opened:
        for image in pixels(as_dataset([tmp_path / "ink.png", opened, opened])):
            assert image[0, :, 0].tolist() == wanted


def test_rotation_survives_a_malformed_tag_beside_it(tmp_path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(WIDE)).save(tmp_path / "photo.png", exif=exif)
    assert np.array_equal(pixels(as_dataset(tmp_path))[0], WIDE)
