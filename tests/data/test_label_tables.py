"""Labels in a table beside the images."""

import layouts
import pytest
from layouts import LABELS, named, write_csv, write_images, write_jsonl
from readings import RIGHT, labelled, not_learnt, quietly, refused, warned

from timm_hybrids import HybridsError
from timm_hybrids.data.reader import as_dataset, with_unlisted_images
from timm_hybrids.data.splits import given_splits


def with_rows(root, *more, headings=("file_name", "label")):
    write_csv(root / "metadata.csv", [headings, *named(), *more])
    return write_images(root, "s{row}.png")


def test_a_plain_table_gives_no_warning_and_its_order_does_not_matter(tmp_path):
    data = quietly(with_rows(tmp_path))
    assert data.names == sorted(data.names) == quietly(tmp_path / "metadata.csv").names
    assert data.label_type == "integer"


def test_missing_and_duplicate_rows_are_named_and_unlisted_images_are_unlabelled(tmp_path):
    assert (
        labelled(warned(with_rows(tmp_path, ["gone.png", 1]), "no image file: gone.png")) == RIGHT
    )
    assert len(warned(with_rows(tmp_path, ["s3.png", 1]), "duplicate rows.*s3.png")) == 12
    refused(with_rows(tmp_path, ["s3", 2]), "disagree.*s3.png")
    write_images(with_rows(tmp_path), "extra.png", [0])
    assert as_dataset(tmp_path).labels.count(None) == 1
    listed = as_dataset(tmp_path / "metadata.csv")
    assert len(listed) == 12 and with_unlisted_images(listed).labels == as_dataset(tmp_path).labels
    assert quietly(with_rows(tmp_path, ["extra.png", ""])).labels.count(None) == 1


def test_whole_numbers_stay_whole_beside_a_missing_one(tmp_path):
    rows = [["file", "label"], ["s0", "2.0"], ["s1", "NaN"], ["s2", "-2.0"], ["s3", ""]]
    table = write_csv(write_images(tmp_path, "s{row}.png", range(4)) / "labels.csv", rows)
    assert warned(table, "label NaN").labels == ["2", None, "-2", None]


def test_several_labels_in_a_row_are_named(tmp_path):
    write_images(tmp_path, "extra.png", [0])
    refused(with_rows(tmp_path, ["extra.png", "[0, 2]"]), "extra.png has several", task="classes")
    refused(with_rows(tmp_path, ["extra.png", "[a, b]"]), "several labels on line 14")
    for label in ("0 2", "0;2", "0|7", "0, 2"):
        not_learnt(with_rows(tmp_path, ["extra.png", label]), "look like several labels")
    quietly(with_rows(tmp_path, ["extra.png", "ankle boot"]))
    records = [{"file": "s0.png", "labels": ["a"]}, {"file": "s1.png", "labels": []}]
    table = write_jsonl(tmp_path / "two.jsonl", records)
    assert as_dataset(table, task="classes").labels == ["a", None]


def test_a_name_cannot_lead_outside(tmp_path):
    private = write_images(tmp_path, "private.png", [0]) / "private.png"
    for name in (
        "../private.png",
        "a/../../private.png",
        "..\\private.png",
        private,
        "C:\\private.png",
    ):
        refused(with_rows(tmp_path / "data", [name, 0]), "private.png, outside")
    (tmp_path / "data/link.png").symlink_to(private)
    refused(with_rows(tmp_path / "data", ["link.png", 0]), "link.png.*through a link")
    write_csv(
        tmp_path / "data/metadata.csv", [["path", "label"], *named(f"{tmp_path}/data/s{{}}.png")]
    )
    assert labelled(as_dataset(tmp_path / "data/metadata.csv")) == RIGHT


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    write_images(write_images(tmp_path, "a/s{row}.png"), "b/s{row}.png")
    refused(write_csv(tmp_path / "labels.csv", [["file", "label"], *named()]), "s7.png could be")


def test_the_column_of_labels_is_chosen_or_asked_for(tmp_path):
    write_images(tmp_path, "s{row}.png")
    rows = [[name, "x", label, name[:2]] for name, label in named()]
    write_csv(tmp_path / "labels.csv", [["image", "note", "Checked By", "writer"], *rows])
    not_learnt(tmp_path, "any of note, checked_by, writer")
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


@pytest.mark.parametrize(
    "address", ["/data/upload/3/9f-{}.png", "https://host.invalid/9f-{}.png?key=1", "9f-{}"]
)
def test_a_tools_row_id_is_no_file_name(address, tmp_path):
    rows = ([task, address.format(row), LABELS[row]] for task, row in enumerate(layouts.SHUFFLED))
    write_csv(
        write_images(tmp_path, "{row}.png") / "export.csv", [["id", "image", "choice"], *rows]
    )
    refused(tmp_path, "export.csv names .*9f-7", label_column="choice")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("file,label\ns0.png,café\n".encode("cp1252"), "not UTF-8"),
        (b"file,label\ns0.png,a\ns1.png,a,b\ns2.png,a\n", "more cells"),
        (b'file,label\ns0.png,"a\ns1.png,b\n', "open quote"),
        (b"label\na\nb\n", "none of its columns"),
        (b"file,class,category\ns0.png,a,b\n", "any of class, category"),
        (b"file,a,b\ns0.png,1,0\ns1.png,n/a,1\n", "not all 0 or 1"),
    ],
)
def test_a_table_of_labels_that_cannot_be_read_is_an_error(content, text, tmp_path):
    (write_images(tmp_path, "s{row}.png") / "mine.csv").write_bytes(content)
    with pytest.raises(HybridsError, match=text):
        given_splits(as_dataset(tmp_path))


def test_a_one_hot_table_keeps_its_class_names(tmp_path):
    rows = [
        ["filename", "Ankle-Boot", "Bag"],
        ["s0.png", 0, 1],
        ["s1.png", "1e+00", "0.0"],
        ["s2.png", "", ""],
    ]
    write_csv(write_images(tmp_path, "s{row}.png", range(3)) / "_classes.csv", rows)
    assert quietly(tmp_path).labels == ["Bag", "Ankle-Boot", None]


@pytest.mark.parametrize(
    ("first", "second", "labels", "label_type"),
    [
        ("7", "", ["7", None], "integer"),
        ("é", "b", ["é", "b"], "text"),
        ("", "", [None, None], "text"),
    ],
)
@pytest.mark.parametrize(("start", "delimiter", "end"), [("", ",", "\n"), ("\ufeff", ";", "\r\n")])
def test_a_folder_that_is_labelled_in_part(
    first, second, labels, label_type, start, delimiter, end, tmp_path
):
    write_images(write_images(tmp_path, "={row}.png", [0]), "s{row}.png", [1, 2])
    text = f"{start}file,label{end}s1.png,{second}{end}./=0.png,{first}{end}"
    (tmp_path / "labels.csv").write_bytes(text.replace(",", delimiter).encode())
    data = as_dataset(tmp_path)
    assert (data.labels, data.label_type, set(data.splits)) == ([*labels, None], label_type, {None})
    (tmp_path / "labels.csv").write_bytes(f"{start}file{delimiter}label{end}".encode())
    assert as_dataset(tmp_path).labels == [None] * 3


def test_folders_that_cut_across_a_table_are_no_classes(tmp_path):
    write_images(
        write_images(tmp_path, "part1/s{row}.png", range(6)), "part2/s{row}.png", range(6, 12)
    )
    table = write_csv(tmp_path / "labels.csv", [["file", "label"], *named()])
    assert labelled(as_dataset(tmp_path)) == RIGHT
    (tmp_path / "part1").rename(tmp_path / "left")
    refused(tmp_path, "left, part2.*different classes")
    assert labelled(quietly(table)) == RIGHT


def test_predictions_saved_beside_the_images_are_no_labels(tmp_path):
    write_csv(
        tmp_path / "found.csv",
        [["image", "label", "probability"], *([*row, 0.9] for row in named())],
    )
    assert set(warned(write_images(tmp_path, "s{row}.png"), "found.csv").labels) == {None}
