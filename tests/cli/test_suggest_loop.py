import csv
import json
import warnings

import numpy as np
import pytest
from helpers import some_digits, write_folders
from PIL import Image

from timm_hybrids.data.reader import read_data


def write_flat(folder, digits, names):
    """Returns each file's true label."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = some_digits(digits, len(names) // 2, len(names) - len(names) // 2)
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(folder / name, format="PNG")
    return {name: ["nought", "one"][label] for name, label in zip(names, labels, strict=True)}


def fill_in(table, truth):
    """As a spreadsheet saves it in much of Europe, with a column of the user's own."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file, delimiter=";" if b"file;" in table.read_bytes() else ",")
    with table.open("w", encoding="utf-8-sig", newline="") as file:
        filled = ([row[0], truth[row[0].removeprefix("./")], "sure; 007"] for row in rows)
        csv.writer(file, delimiter=";").writerows([["file", "Label", "note"], *filled])


def labels_in(source):
    with warnings.catch_warnings(action="ignore"):
        data = read_data(str(source))
    return {
        path.name: label for path, label in zip(data.sources, data.labels, strict=False) if label
    }


@pytest.fixture
def flat(digits, tmp_path):
    return tmp_path / "flat", write_flat(
        tmp_path / "flat", digits, [f"{number}.png" for number in range(16)]
    )


def test_the_loop_from_a_flat_folder_to_a_model(cli, flat, tmp_path):
    (folder, truth), table = flat, flat[0] / "labels.csv"
    first = cli.json("suggest", folder, "--count", 4)
    fill_in(table, truth)
    typed = table.read_bytes().rstrip()
    table.write_bytes(typed)
    outcome = cli("suggest", table, "--count", 4)
    assert (outcome.status, outcome.err) == (0, "") and table.read_bytes().startswith(
        typed + b"\r\n"
    )
    assert (
        first["sheet"].endswith("labels.sheet-1.png") and (folder / "labels.sheet-2.png").is_file()
    )
    assert [line.split()[0] for line in outcome.out.splitlines() if "label it" in line] == [
        "6",
        "7",
        "8",
        "9",
    ]
    fill_in(table, truth)
    assert len(labels_in(folder)) == 8 and labels_in(folder).items() <= truth.items()
    assert cli.json("fit", folder, "--out", tmp_path / "model")["images_by_split"] == {"train": 8}


def test_rows_left_empty_are_passed_over_and_never_repeated(cli, flat):
    rounds = [cli.json("suggest", flat[0], "--count", 6)["to_label"] for _ in range(3)]
    assert not set(rounds[0]) & set(rounds[1]) and len(rounds[2]) == 6
    lines = (flat[0] / "labels.csv").read_text().splitlines()
    assert len(lines) == len(set(lines)) == 1 + len({row for rows in rounds for row in rows})


def test_names_stay_text(cli, digits, tmp_path):
    names = ["=1+1.png", "-2.png", "@a.png", "007", "1e5", 'a,"b".png', "a;b.png", " é.png"]
    truth = write_flat(tmp_path / "flat", digits, names)
    cli.json("suggest", tmp_path / "flat")
    with (tmp_path / "flat/labels.csv").open(encoding="utf-8-sig") as file:
        cells = {row["file"] for row in csv.DictReader(file)}
    assert cells == {name if name[0] == "a" else f"./{name}" for name in names}
    fill_in(tmp_path / "flat/labels.csv", truth)
    assert labels_in(tmp_path / "flat") == truth


@pytest.mark.parametrize(
    ("classes", "rest"), [("", ""), ("", "unlabelled"), ("train", "unlabelled")]
)
def test_images_beside_class_folders(cli, digits, tmp_path, classes, rest):
    root = tmp_path / "data"
    write_folders(
        root / classes, digits[0][-60:][digits[1][-60:] > 7], digits[1][-60:][digits[1][-60:] > 7]
    )
    before = labels_in(root)
    truth = write_flat(root / rest, digits, ["a.png", "b.png", "c.png", "d.png"])
    assert len(cli.json("suggest", root)["to_label"]) == 4
    fill_in(
        root / "labels.csv", {f"{rest}/{name}".lstrip("/"): label for name, label in truth.items()}
    )
    assert labels_in(root) == before | truth
    assert cli.json("fit", root, "--out", tmp_path / "m")["images_by_split"] == {
        "train": len(before) + 4
    }


def test_a_table_of_the_users_keeps_its_columns(cli, flat):
    table = flat[0] / "metadata.jsonl"
    rows = [
        {"file_name": f"{n}.png", "label": flat[1][f"{n}.png"], "split": "train", "scene": n}
        for n in (0, 15)
    ]
    table.write_text("\n".join(map(json.dumps, rows)))
    cli.json("suggest", flat[0], "--count", 1)
    *old, new = map(json.loads, table.read_text().splitlines())
    assert old == rows and new | {"file_name": ""} == {
        "file_name": "",
        "label": None,
        "split": "train",
        "scene": None,
    }
    assert len(labels_in(flat[0])) == 2
    table.write_text("\n".join(map(json.dumps, [*old, new | {"label": "one"}])))
    assert "no scene on line 3" in cli.refuses("suggest", flat[0])


def test_arrays_get_positions_and_no_table(cli, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("images.npy", digits[0][:20])
    found = cli.json("suggest", "images.npy", "--count", 3)
    assert (len(found["to_label"]), found["table"], found["sheet"]) == (
        3,
        None,
        "suggest.sheet-1.png",
    )
