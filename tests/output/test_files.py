import errno
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from timm_hybrids import HybridsError
from timm_hybrids.data.glyphs import write_glyphs
from timm_hybrids.output.files import (
    OutputFolder,
    check_output,
    json_with,
    pictures_only,
    staged_file,
    staged_folder,
)

LAYOUT = OutputFolder(
    ("mark.json", "model", "stale", "runs/seed*"), json_with("mark.json", "ours"), renews=("model",)
)
OLD = {"mark.json": '{"ours": 1}', "model": "old", "stale": "old", "runs/seed0": "old"}
NEW = {"mark.json": '{"ours": 2}', "model": "new", "runs/seed1": "new"}
MINE = {"notes": "mine", "runs/notes": "mine", "runs/seed5/notes": "mine"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def held(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text()
        for path in folder.rglob("*")
        if path.is_file()
    }


def write(out, inputs=(), files=NEW):
    with staged_folder(out, True, LAYOUT, inputs=inputs) as draft:
        fill(draft, files)


def test_only_our_files_are_replaced(tmp_path):
    out = fill(tmp_path / "out", OLD | MINE)
    with pytest.raises(HybridsError, match="--force"):
        check_output(out, False, LAYOUT)
    write(out)
    assert held(out) == NEW | MINE and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    "name", ["model", "MODEL", "stale", "mark.json", "runs/notes", "model/notes"]
)
def test_a_folder_that_is_not_ours_is_only_added_to(name, tmp_path):
    write(fill(tmp_path / "free", {"notes": "mine"}))
    assert held(tmp_path / "free") == NEW | {"notes": "mine"}
    with pytest.raises(HybridsError, match="did not write"):
        check_output(fill(tmp_path / "out", {name: "mine"}), True, LAYOUT)


def test_nothing_is_written_or_deleted_through_a_link(tmp_path):
    elsewhere = fill(tmp_path / "elsewhere", {"seed0": "mine"})
    out = fill(tmp_path / "out", {"mark.json": OLD["mark.json"]})
    (out / "model").symlink_to(elsewhere / "seed0")
    (out / "runs").symlink_to(elsewhere)
    with pytest.raises(HybridsError, match="holds runs"):
        write(out)
    (out / "runs").unlink()
    write(out)
    assert held(elsewhere) == {"seed0": "mine"} and held(out) == NEW


def test_no_input_is_replaced_by_any_path_or_link(tmp_path):
    out = fill(tmp_path / "out", OLD)
    (tmp_path / "soft").symlink_to(out / "stale")
    (tmp_path / "hard").hardlink_to(out / "stale")
    for source in (out / "runs/../stale", tmp_path / "soft", tmp_path / "hard", tmp_path):
        with pytest.raises(HybridsError, match="being read"):
            write(out, [source])
        with (
            pytest.raises(HybridsError, match="being read"),
            staged_file(tmp_path / "soft", True, inputs=[source]),
        ):
            pass
    assert held(out) == OLD
    write(out, [out, out / "model"])
    assert held(out) == NEW


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with (
        pytest.raises(HybridsError, match="--force"),
        staged_file(tmp_path / "out", False) as draft,
    ):
        draft.write_text("new")
        fill(tmp_path, {"out": "mine"})
    assert held(tmp_path) == {"out": "mine"}


@pytest.mark.parametrize("stop", [KeyboardInterrupt, PermissionError])
@pytest.mark.parametrize("name", ["stale", "seed0", "model", "seed1"])
def test_a_swap_that_fails_at_any_file_is_undone(name, stop, tmp_path, monkeypatch):
    """Windows refuses to move a file that is open or memory-mapped."""
    out, rename = fill(tmp_path / "out", OLD | MINE), Path.rename

    def locked(source, destination):
        if source.name == name:
            error = stop(errno.EACCES, "in use")
            error.winerror = 32
            raise error
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", locked)
    with pytest.raises((HybridsError, KeyboardInterrupt), match="in use") as caught:
        write(out)
    assert stop is KeyboardInterrupt or "close any program" in str(caught.value)
    assert held(out) == OLD | MINE and list(tmp_path.iterdir()) == [out]


def test_force_repairs_what_a_kill_leaves_at_any_point_of_the_swap(tmp_path, monkeypatch):
    out, rename, left = fill(tmp_path / "out", OLD | MINE), Path.rename, []

    def noting(source, destination):
        left.append(
            shutil.copytree(
                out, tmp_path / f"killed{len(left)}", ignore=shutil.ignore_patterns("*.partial-*")
            )
        )
        return rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", noting)
        write(out)
    assert any("mark.json" not in held(folder) and "model" in held(folder) for folder in left)
    for folder in left:
        write(folder)
        assert held(folder) == NEW | MINE


@pytest.mark.parametrize("locked", ["", "out", "out/runs"])
def test_a_folder_that_cannot_be_written_is_refused_at_the_first_try(locked, tmp_path, monkeypatch):
    out, mkdir, tries = fill(tmp_path / "out", OLD), os.mkdir, []

    def denying(path, *args):  # Permission bits do not bind root, which CI may be.
        if Path(path).parent == tmp_path / locked:
            tries.append(path)
            raise PermissionError(errno.EACCES, "Access is denied")
        mkdir(path, *args)

    monkeypatch.setattr(os, "mkdir", denying)
    with pytest.raises(HybridsError, match="Cannot write.*Access is denied"):
        check_output(out, True, LAYOUT)
    assert len(tries) == 1 and held(out) == OLD


def test_whatever_a_folder_holds_the_users_files_survive(tmp_path):
    draw = random.Random(0)
    for trial in range(60):
        before = dict(draw.sample(sorted((OLD | MINE).items()), draw.randint(1, 7)))
        out = fill(tmp_path / str(trial), before)
        with suppress(HybridsError):
            write(out, files=NEW | draw.choice([{}, {"notes": "not declared"}]))
        kept = {
            name: text for name, text in before.items() if name in MINE or "mark.json" not in before
        }
        assert kept.items() <= held(out).items()
        assert held(out) == before or NEW.items() <= held(out).items()


@pytest.mark.parametrize(
    ("maker", "others", "ours"),
    [("timm_hybrids", MINE, True), ("Matplotlib version3.9", {}, False), ("", {}, False)],
)
def test_a_folder_of_plots_is_known_by_their_maker(maker, others, ours, tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", maker)
    Image.new("L", (1, 1)).save(fill(tmp_path, others) / "plot.png", pnginfo=text)
    assert pictures_only("plot.png")(tmp_path) == ours


def test_glyphs_replace_only_glyphs(tmp_path, monkeypatch):
    monkeypatch.setattr("timm_hybrids.data.glyphs.SCENES", {"train": 1, "test": 1})
    assert write_glyphs(tmp_path / "out", 0, False) == write_glyphs(tmp_path / "out", 1, True)
    fill(tmp_path / "out", {"metadata.csv": "label,split,scene_id\ncat,train,1\n"})
    with pytest.raises(HybridsError, match="images.npy, metadata.csv"):
        write_glyphs(tmp_path / "out", 0, True)
