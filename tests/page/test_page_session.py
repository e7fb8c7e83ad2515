"""What the page does to labels, classes and the score, without a browser."""

import errno
import io
import os
import random

import numpy as np
import pytest
from labelling import give, on_disk, open_session, write_stripes
from PIL import Image

from timm_hybrids import HybridsError
from timm_hybrids.data.formats import table_file
from timm_hybrids.data.spec import measure_spec
from timm_hybrids.page import book
from timm_hybrids.page.messages import Guesses, Suggested
from timm_hybrids.page.score import learning_curve


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(book, "SECONDS_TO_SETTLE", 0)


def in_memory(session):
    return {row: label for row, label in enumerate(session.labels) if label}


@pytest.mark.parametrize(
    "names",
    [
        ["{row:02d}.png"],
        ["{kind}/{row:02d}.png"],
        ["{kind}/{row:02d}.png", "unlabelled/{row:02d}.png"],
        ["good/{row:02d}.png", "{row:02d}.png"],
        ["holiday/{row:02d}.png"],
    ],
    ids=["flat", "classes", "some classes", "good", "one folder"],
)
def test_fit_reads_what_the_page_shows_after_any_actions(names, tmp_path):
    for name in names:
        write_stripes(tmp_path, 8, name)
    session = open_session(tmp_path, "a", "b")
    choose = random.Random(0).choice
    steps = []
    for turn in range(40):
        try:
            match choose(["label"] * 4 + ["rename", "merge", "undo", "undo"]):
                case "label":
                    steps.append(give(session, {choose(session.rows): choose(session.classes)}))
                case "rename":
                    steps.append(session.rename_class(choose(session.classes), f"name {turn}"))
                case "merge" if len(session.classes) > 2:
                    steps.append(session.merge_class(*session.classes[-2:]))
                case "undo" if steps:
                    session.undo(steps.pop())
        except HybridsError as error:
            assert "class folders" in str(error) and names[0] != "{row:02d}.png"
        assert in_memory(session) == on_disk(tmp_path)
    assert (tmp_path / "labels.csv").exists()


def test_a_change_that_class_folders_would_overrule_is_refused(tmp_path):
    session = open_session(write_stripes(tmp_path, 8, "{kind}/{row}.png"))
    with pytest.raises(HybridsError, match="Rename the folder"):
        session.rename_class("across", "level")
    assert session.classes == ["across", "down"] and not (tmp_path / "labels.csv").exists()


def test_renaming_and_merging_are_undone(tmp_path):
    session = open_session(write_stripes(tmp_path), "a", "b", "c")
    give(session, {0: "a", 1: "b", 2: "c"})
    steps = [session.rename_class("a", "A"), session.merge_class("b", "c")]
    assert (session.classes, on_disk(tmp_path)) == (["A", "c"], {0: "A", 1: "c", 2: "c"})
    for step in reversed(steps):
        session.undo(step)
    assert (session.classes, on_disk(tmp_path)) == (["a", "b", "c"], {0: "a", 1: "b", 2: "c"})


@pytest.mark.parametrize(
    "name", ["", "Cat", " cat ", "c\u200bat", "NA", "?", "1.5", "1.0", "=A1", "a;b", "[a]", "a\x07"]
)
def test_a_name_that_the_table_would_misread_makes_no_class(name, tmp_path):
    session = open_session(write_stripes(tmp_path, 2), "cat")
    with pytest.raises(HybridsError):
        session.add_class(name)
    with pytest.raises(HybridsError, match="no class"):
        give(session, {0: name})


def test_an_older_copy_of_the_table_loses_no_label_and_keeps_its_own_edits(tmp_path):
    table = write_stripes(tmp_path) / "labels.csv"
    table.write_text("file,label\n00.png,\n01.png,\n02.png,\n")
    session = open_session(tmp_path, "a", "b")
    give(session, {0: "a"})
    older = table.read_text()
    for labels in ({0: "b"}, {1: "a"}, {2: "a"}, {3: "a"}):
        give(session, labels)
    table.write_text(older.replace("02.png,", "02.png,c"))
    session.refresh()
    assert on_disk(tmp_path) == in_memory(session) == {0: "b", 1: "a", 2: "c", 3: "a"}

    table.write_text(table.read_text().replace("01.png,a", "01.png,"))
    session.refresh()
    assert on_disk(tmp_path) == in_memory(session) == {0: "b", 2: "c", 3: "a"}


def test_nothing_is_written_to_a_broken_table_until_it_is_mended(tmp_path):
    session = open_session(write_stripes(tmp_path), "cat")
    give(session, {0: "cat"})
    table = tmp_path / "labels.csv"
    whole = table.read_text()
    table.write_text(whole + "01.png,Cat\n")
    with pytest.raises(HybridsError, match="differ only in case"):
        give(session, {2: "cat"})
    table.write_text(whole)
    give(session, {2: "cat"})
    assert on_disk(tmp_path) == {0: "cat", 2: "cat"}


def test_a_full_disk_leaves_no_half_of_a_label(tmp_path, monkeypatch):
    def write_half(path, content, mode):
        with path.open(mode) as file:
            file.write(content[:-2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    session = open_session(write_stripes(tmp_path), "cat")
    give(session, {0: "cat"})
    monkeypatch.setattr(table_file, "_write_through", write_half)
    with pytest.raises(HybridsError, match="No space"):
        give(session, {1: "cat"})
    assert on_disk(tmp_path) == in_memory(session) == {0: "cat"}


def test_a_label_without_its_group_is_refused(tmp_path):
    (write_stripes(tmp_path) / "labels.csv").write_text("file,label,group\n00.png,,x\n")
    session = open_session(tmp_path, "a")
    give(session, {0: "a"})
    with pytest.raises(HybridsError, match="no group for 01.png"):
        give(session, {1: "a"})
    assert on_disk(tmp_path) == {0: "a"}


def guess_always(session, name, copies=()):
    count = len(session.labels)
    is_copy = np.isin(np.arange(count), copies)
    session.take(Guesses(version=0, classes=(name,), numbers=np.zeros(count, int), is_copy=is_copy))


def test_only_drawn_images_with_an_earlier_guess_are_scored(tmp_path):
    session = open_session(write_stripes(tmp_path, 60), "a", "b")
    session.take(Suggested(list(range(60))))
    first_round = list(session.rounds.rows)
    session.undo(give(session, {first_round[0]: "a"}))  # A head may have seen this label.
    guess_always(session, "a", copies=[first_round[1]])
    give(session, dict.fromkeys(first_round, "a"))
    assert {trial.row for trial in session.trials} == set(first_round[2:])

    second_round = list(session.rounds.rows)
    drawn = session.rounds.drawn.intersection(second_round)
    assert (len(second_round), len(drawn)) == (12, 4)
    step = give(session, dict.fromkeys(second_round, "b"))
    guess_always(session, "b")
    session.undo(step)
    give(session, dict.fromkeys(second_round, "b"))
    session.rename_class("a", "c")
    last = learning_curve(session.trials, session.labels)[-1]
    assert (last.right, last.trials) == (10, 14)
    assert (last.low, last.high) == pytest.approx((0.419, 0.916), abs=1e-3)


def test_test_images_are_never_shown(tmp_path):
    write_stripes(tmp_path / "train", 4)
    session = open_session(write_stripes(tmp_path, 4, "test/{row}.png"))
    assert sorted(session.rounds.rows) == [4, 5, 6, 7] and not session.shows(0)


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "uint16"), ("tif", "float32")])
def test_deep_images_share_the_datas_levels(suffix, dtype, tmp_path):
    ramp = np.tile(np.linspace(0, 500, 16), (16, 1))
    for row, base in enumerate((30_000, 31_000)):
        Image.fromarray((base + ramp).astype(dtype)).save(tmp_path / f"{row}.{suffix}")
    session = open_session(tmp_path)

    def extremes():
        thumbnails = (session.pictures.thumbnail(row).content for row in (0, 1))
        return [Image.open(io.BytesIO(content)).getextrema() for content in thumbnails]

    from_sample = extremes()
    session.take(measure_spec(session.book.data, np.arange(2)))
    assert from_sample == extremes() == [(21, 92), (163, 234)]


@pytest.mark.parametrize(
    ("table", "words"),
    [("file,label\n00.png,1.5\n", "numbers"), ("file,a,b\n00.png,1,1\n01.png,0,0\n", "tags")],
)
def test_the_command_refuses_other_tasks(table, words, cli, tmp_path):
    pytest.importorskip("waitress")
    (write_stripes(tmp_path, 2) / "labels.csv").write_text(table)
    assert f"are {words}, but the page is for classes" in cli.refuses("label", tmp_path)


def test_the_command_refuses_what_no_table_can_label(cli, digits_npz, tmp_path, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    pytest.importorskip("waitress")
    root = write_stripes(tmp_path / "images", 2)
    assert "no folder of image files" in cli.refuses("label", digits_npz)
    with monkeypatch.context() as patch:  # Permission bits do not bind root, which CI may be.
        patch.setattr(os, "mkdir", read_only)
        assert "make the folder writable" in cli.refuses("label", root)
    (root / "link.png").symlink_to(write_stripes(tmp_path / "elsewhere", 1) / "00.png")
    assert "through a link" in cli.refuses("label", root)
