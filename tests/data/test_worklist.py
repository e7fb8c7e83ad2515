"""The table that suggest asks in, and that answers are written to."""

import pytest
from layouts import write_images

from timm_hybrids import HybridsError
from timm_hybrids.data.formats.columns import Columns
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.data.worklist import Worklist


def worklist(root, content=None, name="labels.csv"):
    write_images(root, "s{row}.png", range(5))
    if content is not None:
        (root / name).write_bytes(content.encode())
    return Worklist.of(root, as_dataset(root), Columns())


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('file,label,notes\ns0.png,a,"one\ntwo\r\nthree"\ns1.png,b,\n', [2, 3, 4]),
        ("My parts;;\r\n\r\nfile;label;\r\ns0.png;a;\r\n;;\r\ns1.png;b;", [4, 6, 7]),
        ("sep=;\nfile;label\ns0.png;a\n\ns1.png;b\n", [2, 4, 5]),
        ("s0.png,a\rs1.png,b\r", [1, 2, 3]),
    ],
)
def test_numbers_are_a_spreadsheets_rows(content, rows, tmp_path):
    table = worklist(tmp_path, content)
    table.add([2, 0])
    assert table.lines() == dict(enumerate(rows))
    assert table.path.read_bytes().startswith(content.encode())


@pytest.mark.parametrize(
    ("headings", "row"),
    [("label,file", ",s1.png"), ("notes,Image,class", ",s1.png,"), ("label;Bild", ";s1.png")],
)
def test_names_go_under_their_heading(headings, row, tmp_path):
    table = worklist(tmp_path, headings + "\n")
    table.add([1])
    assert table.path.read_text().splitlines() == [headings, row]
    table.set_labels({1: "a"})
    assert as_dataset(tmp_path).labels == [None, "a", None, None, None]


@pytest.mark.parametrize(
    ("name", "heading"), [("exposure.csv", "exposure_ms"), ("metadata.csv", "group")]
)
def test_a_table_of_something_else_is_left_alone(name, heading, tmp_path):
    log = f"file,{heading}\n" + "".join(f"s{row}.png,{10 + row}\n" for row in range(4))
    worklist(tmp_path, log, name).set_labels({0: "a", 4: "b"})
    assert (tmp_path / name).read_text() == log
    assert as_dataset(tmp_path).labels == ["a", None, None, None, "b"]


def test_a_table_that_may_hold_labels_is_asked_about(tmp_path):
    with pytest.raises(HybridsError, match="unclear whether the column camera"):
        worklist(tmp_path, "file,camera\ns0.png,left\ns1.png,right\n", "log.csv")


def test_a_label_is_set_and_all_else_stays(tmp_path):
    top = '\ufeffParts;;\r\nnote;file;Label\r\n"a;\n007";s0.png;é\r\n'
    table = worklist(tmp_path, top + "=1+1;s1.png\r\n;gone.png;b\r\n")
    table.set_labels({1: 'x;"y"', 2: "z"})
    changed = '=1+1;s1.png;"x;""y"""\r\n;gone.png;b\r\n;s2.png;z\r\n'
    assert table.path.read_bytes() == (top + changed).encode()
    with pytest.raises(HybridsError, match="cannot hold the label"):
        table.set_labels({3: "=1+1"})
    table.set_labels({0: None})
    assert as_dataset(tmp_path).labels == [None, 'x;"y"', "z", None, None]


def test_a_label_is_set_in_json_lines(tmp_path):
    table = worklist(tmp_path, '{"file": "s0.png", "label": "a", "at": [1]}', "metadata.jsonl")
    table.set_labels({0: "b"})
    assert table.path.read_text() == '{"file": "s0.png", "label": "b", "at": [1]}\n'


@pytest.mark.parametrize(
    "content", ["file,mm\ns0.png,1.5\n", "file,a,b\ns0.png,0,0\ns1.png,1,1\n"], ids=["mm", "tags"]
)
def test_rows_are_added_to_tables_of_numbers_and_tags(content, tmp_path):
    table = worklist(tmp_path, content)
    before = as_dataset(tmp_path)
    table.add([3])
    after = as_dataset(tmp_path)
    assert 3 in table.lines() and (after.task, after.labels) == (before.task, before.labels)


@pytest.mark.parametrize("classes", ["good", "{label}"])
def test_labels_in_the_table_add_to_class_folders_and_correct_them(classes, tmp_path):
    write_images(tmp_path, classes + "/{row}.png", range(6))
    table = worklist(tmp_path)
    labels = list(as_dataset(tmp_path).labels)
    changes = {0: "crack", 6: "crack", 7: labels[0]}
    table.set_labels(changes)
    assert as_dataset(tmp_path).labels == [changes.get(row, old) for row, old in enumerate(labels)]


def test_a_correction_to_a_new_class_keeps_the_labels_of_the_folders(tmp_path):
    for name, rows in {"cat": [0, 1], "dog": [2, 3], "hen": [4, 5]}.items():
        write_images(tmp_path, name + "/{row}.png", rows)
    (tmp_path / "labels.csv").write_text("file,label\ncat/0.png,cat\ndog/2.png,wolf\n")
    assert as_dataset(tmp_path).labels == ["cat", "cat", "wolf", "dog", "hen", "hen"]
