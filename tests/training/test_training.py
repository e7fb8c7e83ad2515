import contextlib
import csv
import functools
import io
import json
import re

import numpy as np
import pytest
import timm
import torch
import yaml
from conftest import ROOT
from helpers import quick_for, write_folders
from PIL import Image

from timm_hybrids import contract
from timm_hybrids.training import loop

QUICK = ["--model", "plain_cnn_24", "--epochs", 3]


def test_the_first_command(tmp_path, cli):
    assert (
        cli.json("fit", "digits", "--max-labels", 50, "--out", tmp_path / "out")["method"] == "head"
    )
    assert cli.json("predict", tmp_path / "out", "digits")["accuracy"] >= 0.85


@pytest.mark.large
def test_a_nano_model_learns_digits_from_scratch(tmp_path, cli):
    model = ["--model", "hybrid_vit_nano_24", "--no-pretrained"]
    report = cli.json("fit", "digits", *model, "--epochs", 7, "--out", tmp_path / "out")
    assert report["test_accuracy"] >= 0.97
    known = contract(timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True))
    assert (known.status, known.labels, known.license) == (
        "trained",
        tuple("0123456789"),
        "unknown",
    )
    assert [metric.value for metric in known.metrics] == [
        report["val_accuracy"],
        report["test_accuracy"],
    ]
    assert str(tmp_path) not in (tmp_path / "out/README.md").read_text()
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {
        "learning_curve.png",
        "confusion_matrix.png",
    }


@pytest.fixture(scope="module")
def transformed(fashion):
    """The test rows and their images, once for each of timm's data configs."""
    rows = [row for row, split in enumerate(fashion.splits) if split == "test"]

    @functools.cache
    def images(**config):
        transform = timm.data.create_transform(**config)
        return rows, torch.stack([transform(fashion.image(row, "white")) for row in rows])

    return images


@pytest.mark.parametrize("name", quick_for("hybrid_vit_nano_24"))
def test_shipped_weights_through_timms_stock_transform(name, fashion, transformed):
    model = timm.create_model(name, pretrained=True).eval()
    rows, images = transformed(**timm.data.resolve_model_data_config(model))
    with torch.inference_mode():
        guesses = torch.cat([model(batch).argmax(1) for batch in images.split(100)])
    labels = model.pretrained_cfg["label_names"]
    accuracy = np.mean(
        [labels[guess] == fashion.labels[row] for guess, row in zip(guesses, rows, strict=True)]
    )
    assert len(rows) == 10_000 and accuracy >= (0.935 if name == "hybrid_vit_nano_24" else 0.92)
    assert accuracy == pytest.approx(contract(name).metrics[-1].value, abs=5e-4)


def test_the_same_seed_gives_the_same_weights(digits, tmp_path, cli):
    np.savez(tmp_path / "few.npz", images=digits[0][:100], labels=digits[1][:100] % 2)

    def checksum(name, seed):
        flags = ["--model", "ceit_nano_24", "--no-pretrained", "--epochs", 1, "--seed", seed]
        cli.json("fit", tmp_path / "few.npz", *flags, "--out", tmp_path / name)
        return contract(tmp_path / name).checksum

    assert checksum("a", 1) == checksum("b", 1) != checksum("c", 2)


def test_fine_tuning_gets_new_labels_and_names_the_parents_licence(digits_npz, tmp_path, cli):
    out = tmp_path / "out"
    report = cli.json("fit", digits_npz, "--model", "edgevit_nano_24", "--epochs", 5, "--out", out)
    known = contract(out)
    assert (known.parent, known.labels[0]) == ("edgevit_nano_24.fashion_mnist", "0")
    assert (known.license, known.parent_license) == ("unknown", "apache-2.0")
    assert report["test_accuracy"] > 0.8


@pytest.mark.parametrize("name", ["edgevit_xxs", "resnet18"])
@pytest.mark.large
def test_large_models_on_small_grey_input(name, digits_npz, tmp_path, cli):
    size = ["--img-size", 24, "--in-chans", 1, "--max-labels", 65]
    cli.json(
        "fit",
        digits_npz,
        "--model",
        name,
        "--no-pretrained",
        *size,
        "--epochs",
        1,
        "--out",
        tmp_path / "out",
    )
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (1, 24, 24)
    assert len(cli.json("predict", tmp_path / "out", digits_npz)["predictions"]) == 600


@pytest.mark.parametrize("batch", [4096, 419])
def test_a_huge_batch_or_a_last_batch_of_one_still_trains(batch, digits_npz, tmp_path, cli):
    report = cli.json("fit", digits_npz, *QUICK, "--batch-size", batch, "--out", tmp_path / "out")
    assert report["images_by_split"]["train"] == 420
    assert 0 < report["epochs"][-1]["train_loss"] < report["epochs"][0]["train_loss"]


def test_ctrl_c_keeps_the_best_so_far_and_replaces_nothing(digits_npz, tmp_path, cli, monkeypatch):
    def interrupt(epoch, count):
        if epoch["epoch"] == 2:
            raise KeyboardInterrupt
        return "an epoch"

    monkeypatch.setattr(loop, "_describe", interrupt)
    command = ["fit", digits_npz, *QUICK, "--out", tmp_path / "out"]
    assert cli(*command).status == 130
    first = contract(tmp_path / "out")
    assert "interrupted after 2" in " ".join(first.notes)
    assert "--force" in cli.refuses(*command)
    assert cli(*command, "--force", "--seed", 5).status == 130
    assert contract(tmp_path / "out") == first != contract(tmp_path / "out-interrupted-1")


def test_predict_matches_classes_by_name(digits, tmp_path, cli):
    images, labels = digits
    names = np.array(["=1+1", "b10", "b9", *"defghij"])[labels]
    write_folders(tmp_path / "all", images, names)
    cli.json("fit", tmp_path / "all", "--model", "plain_cnn_24", "--out", tmp_path / "model")
    write_folders(tmp_path / "some", images[labels > 6], names[labels > 6])
    report = cli.json("predict", tmp_path / "model", tmp_path / "some")
    assert report["accuracy"] > 0.9
    assert [row["image"] for row in report["predictions"]] == sorted(
        map(str, (tmp_path / "some").glob("*/*"))
    )

    rows = list(
        csv.reader(
            io.StringIO(cli("predict", tmp_path / "model", tmp_path / "all", "--format", "csv").out)
        )
    )
    assert (
        len(rows) == 601
        and "'=1+1" in {row[1] for row in rows}
        and not any(row[1][0] == "=" for row in rows)
    )
    outcome = cli("predict", tmp_path / "model", "digits", "--json")
    assert json.loads(outcome.out)["accuracy"] is None and "nothing is scored" in outcome.err
    assert "No pretrained weights" in cli.refuses("predict", "plain_cnn_24", "digits")


def test_prepare_train_convert_predict_agree_with_validate(digits, tmp_path, cli, timm_script):
    images, labels = digits
    names = np.array(["1", "2", "10", "11", "a/b", "A", "a", "x9", "x10", "é"])[labels]
    np.savez(tmp_path / "data.npz", images=images[:, 2:-2], labels=names)
    cli.json(
        "prepare",
        tmp_path / "data.npz",
        "--model",
        "hybrid_vit_nano_24",
        "--epochs",
        1,
        "--out",
        tmp_path / "job",
    )
    timm_script(
        "train.py", "-c", "job/train.yaml", "--experiment", "first", "--workers", 1, cwd=tmp_path
    )
    best = tmp_path / "job/runs/first/model_best.pth.tar"
    known = cli.json("convert", best, "--out", tmp_path / "model")["contract"]
    assert known["labels"] == ["1", "2", "10", "11", "A", "a", "a/b", "x9", "x10", "é"]
    assert (known["preprocessing"]["crop_mode"], known["preprocessing"]["assumed"]) == (
        "border",
        False,
    )
    rows = cli.json("predict", tmp_path / "model", tmp_path / "job/images", "--split", "test")[
        "predictions"
    ]
    ours = np.mean([row["label"] == row["true_label"] for row in rows])
    flags = "--data-dir job/images --split test --class-map job/class_map.txt --device cpu -j 1 --results-format json"
    model = [
        "--model",
        "hybrid_vit_nano_24",
        "--checkpoint",
        best,
        "--input-size",
        1,
        24,
        24,
        "--results-file",
        "out.json",
    ]
    timm_script("validate.py", *flags.split(), *model, cwd=tmp_path)
    assert ours > 0.2 and 100 * ours == pytest.approx(
        json.loads((tmp_path / "out.json").read_text())["top1"], abs=1e-3
    )


def test_train_py_trains_edgevit_on_a_plain_folder(digits, tmp_path, cli, timm_script):
    large = [np.asarray(Image.fromarray(image).resize((32, 32))) for image in digits[0]]
    write_folders(tmp_path / "data/train", large[:560], digits[1][:560] + 5)
    write_folders(tmp_path / "data/validation", large[560:], digits[1][560:] + 5)
    flags = (
        "--data-dir data --model edgevit_xxs --num-classes 10 --img-size 32 --device cpu --epochs 1 --warmup-epochs 0 "
        "-b 16 --opt adamw --lr 5e-4 --no-aug --workers 1 --log-interval 1 --output . --experiment run"
    )
    losses = [
        float(loss)
        for loss in re.findall(
            r"Train: .*?Loss: +([\d.]+)", timm_script("train.py", *flags.split(), cwd=tmp_path)
        )
    ]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.2
    (tmp_path / "run/args.yaml").write_text("model: resnet18\nclass_map: ''\n")
    with contextlib.chdir(tmp_path):
        known = cli.json("convert", "run/model_best.pth.tar", "--out", "model")["contract"]
    assert (known["labels"], known["preprocessing"]["size"]) == (
        [str(n) for n in range(5, 15)],
        [32, 32],
    )


def test_config_keys_are_train_pys(digits_npz, tmp_path, cli, timm_script):
    cli.json(
        "prepare",
        digits_npz,
        "--model",
        "ceit_nano_24",
        "--img-size",
        32,
        "--out",
        tmp_path / "job",
    )
    printed = timm_script(
        "-c", "import train; print(*vars(train.parser.parse_args([])))", cwd=tmp_path
    )
    paths = [tmp_path / "job/train.yaml", *(ROOT / "configs/train").glob("*.yaml")]
    assert len(paths) == 7
    for path in paths:
        assert set(yaml.safe_load(path.read_text())) <= set(printed.split()), path


@pytest.mark.parametrize(
    ("model", "flags", "pretrained"),
    [
        ("ceit_nano_24", [], True),
        ("ceit_nano_24", ["--no-pretrained"], False),
        ("plain_cnn_24", [], False),
    ],
)
def test_prepare_starts_from_a_models_weights(model, flags, pretrained, digits_npz, tmp_path, cli):
    cli.json("prepare", digits_npz, "--model", model, *flags, "--out", tmp_path / "job")
    assert yaml.safe_load((tmp_path / "job/train.yaml").read_text())["pretrained"] is pretrained


def test_weights_that_no_program_can_fetch_are_no_random_start(digits_npz, tmp_path, cli):
    line = cli.refuses(
        "prepare", digits_npz, "--model", "ceit_tiny_patch16_224", "--out", tmp_path / "job"
    )
    assert "cannot be downloaded" in line and "--no-pretrained" in line


def test_prepared_config_builds_the_right_model(digits_npz, tmp_path, cli):
    cli.json(
        "prepare",
        digits_npz,
        "--model",
        "ceit_nano_24",
        "--img-size",
        32,
        "--out",
        tmp_path / "job",
    )
    config = yaml.safe_load((tmp_path / "job/train.yaml").read_text())
    model = timm.create_model(
        config["model"], in_chans=config["in_chans"], **config["model_kwargs"]
    )
    assert model(torch.zeros(2, *config["input_size"])).shape == (2, config["num_classes"])
    assert (config["hflip"], config["crop_pct"], config["mean"], config["scale"]) == (
        0,
        1,
        [0.5],
        [1, 1],
    )
    assert Image.open(next((tmp_path / "job/images/val/3").iterdir())).size == (32, 32)
    for path in (ROOT / "configs/train").glob("*.yaml"):
        config = yaml.safe_load(path.read_text())
        known = contract(config["model"]).preprocessing
        assert (tuple(config["input_size"]), config["crop_pct"]) == (
            known.input_size,
            known.crop_pct,
        )
