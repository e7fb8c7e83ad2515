"""Labels that are numbers or tags."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from layouts import IMAGES, write_csv, write_images, write_jsonl, write_parquet
from numpy.testing import assert_allclose, assert_array_equal
from readings import quietly, refused

from timm_hybrids import HybridsError
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.data.splits import given_splits, has_one_class, hold_out, limit_labels

NAN = float("nan")
TAGS = [[1, 0], [1, 1], [0, 0], [NAN, NAN]]


def table(root, headings, cells, **options):
    write_images(root, "s{row}.png", range(len(cells)))
    rows = ([f"s{row}.png", *np.atleast_1d(cell)] for row, cell in enumerate(cells))
    write_csv(root / "labels.csv", [["file", *headings], *rows], **options)
    return root


@pytest.mark.parametrize(
    "labels",
    [
        [5.4, 2, None, -1.5],
        np.array([5.4, 2, NAN, -1.5], np.float32),
        torch.tensor([[5.4], [2], [NAN], [-1.5]]),
        np.ma.array([5.4, 2, 7, -1.5], mask=[0, 0, 1, 0]),
        pd.Series([5.4, 2, None, -1.5], dtype="Float64"),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_fractions_are_numbers_in_every_container(labels):
    data = pickle.loads(pickle.dumps(as_dataset(IMAGES[:4], labels)))
    assert (data.task, data.target_names) == ("numbers", ("value",))
    assert data.labels == ["5.4", "2", None, "-1.5"]
    assert_allclose(data.targets, [[5.4], [2], [NAN], [-1.5]], rtol=1e-6)


@pytest.mark.parametrize(("point", "delimiter"), [(".", ","), (",", ";"), (",", ",")])
def test_readings_in_a_table_keep_their_heading(point, delimiter, tmp_path):
    cells = [cell.replace(".", point) for cell in ("5.4", "2", "", "NA", "1.5e1")]
    data = as_dataset(table(tmp_path, ["Angle (deg)"], cells, delimiter=delimiter))
    assert data.target_names == ("Angle (deg)",)
    assert_array_equal(data.targets[:, 0], [5.4, 2, NAN, NAN, 15])


def test_doubtful_numbers_are_refused(tmp_path):
    refused(table(tmp_path, ["label"], ["1,250", "900"]), "thousands or decimals")
    refused(table(tmp_path, ["label"], [*["0.5"] * 6, "o.7"]), "no numbers: 'o.7'")
    refused(IMAGES[:2], "finite", labels=[0.5, np.inf])
    refused(IMAGES[:2], "task='number' is unknown", task="number")


def test_whole_numbers_are_classes_unless_the_task_says_otherwise():
    counts = pd.Series([3, 0, -1, 12], name="cells")
    assert as_dataset(IMAGES[:4], counts).task == "classes"
    data = as_dataset(IMAGES[:4], counts, task="numbers")
    assert data.target_names == ("cells",)
    assert_array_equal(data.targets[:, 0], [3, 0, NAN, 12])
    assert as_dataset(IMAGES[:2], [0.5, 1.5], task="classes").labels == ["0.5", "1.5"]


def test_whole_numbers_that_nearly_all_differ_are_not_learnt_as_classes():
    with pytest.raises(HybridsError, match="task='numbers'"):
        given_splits(as_dataset(IMAGES, range(0, 36, 3)))
    for labels, task in [
        (range(0, 36, 3), "classes"),
        (range(12), None),
        (range(1, 13), None),
        (list("abcdefghijkl"), None),
    ]:
        assert len(given_splits(as_dataset(IMAGES, labels, task=task)).classes) == 12


def test_a_model_of_numbers_can_be_run_on_folders_of_any_name(tmp_path):
    data = as_dataset(write_images(tmp_path, "{split}_x{label}/{row}.png"), task="numbers")
    assert set(data.labels) == {None} and np.isnan(data.targets).all()


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (np.array(TAGS), ("0", "1")),
        ([[True, False], [True, True], [False, False], None], ("0", "1")),
        (pd.DataFrame(TAGS, columns=["scratch", "dent"]), ("scratch", "dent")),
        ([["a"], {"b", "a"}, [], None], ("a", "b")),
    ],
)
def test_rows_of_none_or_several_are_tags(labels, names):
    data = as_dataset(IMAGES[:4], labels)
    assert (data.task, data.target_names) == ("tags", names)
    assert data.labels == [names[0], ";".join(names), "none", None]
    assert_array_equal(data.targets, TAGS)


def test_tags_in_files(tmp_path):
    columns = table(tmp_path / "a", ["a", "b"], [[1, 0], [1, 1], [0, ""], ["", ""]])
    lists = [["a"], ["b", "a"], [], None]
    records = [{"file": f"s{row}.png", "labels": tags} for row, tags in enumerate(lists)]
    json_lines = write_jsonl(columns / "other.jsonl", records)
    cells = table(tmp_path / "b", ["labels"], ["a", "b; a", "None", ""])
    np.savez(npz := tmp_path / "c.npz", x=IMAGES[:4], y=TAGS, class_names=["a", "b"])
    parquet = write_parquet(
        tmp_path / "d.parquet", range(4), ["a", "b"], labels=[[0], [1, 0], [], None]
    )
    for data in (
        *map(quietly, (columns / "labels.csv", json_lines, npz, parquet)),
        quietly(cells, task="tags"),
    ):
        assert data.labels == ["a", "a;b", "none", None] and data.target_names == ("a", "b")
        assert_array_equal(data.targets, TAGS)


def test_one_column_of_flags_is_one_tag_if_asked(tmp_path):
    data = as_dataset(table(tmp_path, ["scratch"], [0, 1]), task="tags")
    assert (data.labels, data.target_names) == (["none", "scratch"], ("scratch",))


def test_a_row_without_a_mark_is_refused_where_the_table_has_no_zeros(tmp_path):
    refused(
        table(tmp_path, ["a", "b"], [[1, ""], ["", 1], ["", ""]]), "nothing is marked on line 4"
    )


def test_a_classifier_takes_a_row_of_zeros_as_unlabelled_and_refuses_several():
    assert as_dataset(IMAGES[:2], [[0, 1], [0, 0]], task="classes").labels == ["1", None]
    refused(IMAGES[:4], "1 has several labels", labels=TAGS, task="classes")


@pytest.mark.parametrize("labels", [["a", "a;b"], ["a|b", "b|a"], ["a", "b", "a b"], ["a", "b, a"]])
def test_cells_of_several_tags_are_not_learnt_as_classes(labels):
    images = IMAGES[: len(labels)]
    with pytest.raises(HybridsError, match="several labels.*task='tags'"):
        given_splits(as_dataset(images, labels))
    assert as_dataset(images, labels, task="tags").target_names == ("a", "b")
    assert len(given_splits(as_dataset(images, labels, task="classes")).classes) == len(labels)


@pytest.mark.parametrize("labels", [["a;b", "c;d"], ["boot", "ankle boot"]])
def test_other_names_with_a_separator_are_classes(labels):
    assert given_splits(as_dataset(IMAGES[:2], labels)).classes == tuple(sorted(labels))


def test_splits_of_numbers_span_their_range():
    data = as_dataset(np.zeros((100, 5, 5), np.uint8), np.random.RandomState(0).rand(100))
    splits = limit_labels(hold_out(given_splits(data), 0, ["test"]), 20, 0)
    assert splits.sizes() == {"train": 20, "test": 15} and not has_one_class(data)
    for rows in splits.rows.values():
        assert splits.targets(rows).mean() == pytest.approx(data.targets.mean(), abs=0.02)
