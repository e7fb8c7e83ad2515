import json

import numpy as np
import pytest
import timm
import torch
from conftest import ROOT
from helpers import NANOS
from timm.layers import set_fused_attn

from timm_hybrids import save
from timm_hybrids.output.marks import is_our_picture
from timm_hybrids.studies import compare, intervals
from timm_hybrids.studies.costs import count_macs, model_costs
from timm_hybrids.studies.inside import record_attention
from timm_hybrids.studies.intervals import bootstrap_interval, paired_difference
from timm_hybrids.weights.registry import GREY_24

# Input, kernel, stride, width; tokens, values per patch, parameters, MACs, pairs.
WORKED = [
    ((1, 24, 24), 8, 8, 32, 9, 64, 2_080, 18_432, 100),
    ((1, 24, 24), 3, 3, 32, 64, 9, 320, 18_432, 4_225),
    ((1, 24, 24), 1, 1, 32, 576, 1, 64, 18_432, 332_929),
    ((3, 24, 24), 8, 8, 32, 9, 192, 6_176, 55_296, 100),
    ((1, 16, 16), 8, 8, 16, 4, 64, 1_040, 4_096, 25),
    ((1, 16, 16), 16, 16, 16, 1, 256, 4_112, 4_096, 4),
    ((1, 32, 32), 8, 8, 48, 16, 64, 3_120, 49_152, 289),
    ((1, 32, 32), 8, 4, 48, 49, 64, 3_120, 150_528, 2_500),
    ((3, 32, 32), 8, 8, 64, 16, 192, 12_352, 196_608, 289),
    ((3, 32, 32), 4, 4, 64, 64, 48, 3_136, 196_608, 4_225),
    ((3, 96, 96), 32, 32, 768, 9, 3_072, 2_360_064, 21_233_664, 100),
    ((3, 224, 224), 16, 16, 768, 196, 768, 590_592, 115_605_504, 38_809),
]
GMACS = {
    "edgevit_xxs": 0.55,
    "edgevit_xs": 1.13,
    "edgevit_s": 1.91,
    "ceit_tiny_patch16_224": 1.40,
    "ceit_small_patch16_224": 4.76,
    "ceit_base_patch16_224": 17.75,
    "ceit_tiny_patch16_384": 5.10,
    "ceit_small_patch16_384": 15.98,
}


@pytest.mark.parametrize("row", WORKED, ids=str)
def test_worked_figures(row, cli):
    (sheet,) = cli.json("sheet", "--input", *row[0], "--patch", *row[1:4])
    assert (
        tuple(
            sheet[key]
            for key in ("tokens", "values_per_patch", "parameters", "macs", "attention_pairs")
        )
        == row[4:]
    )


@pytest.mark.parametrize("name", GMACS)
def test_macs(name):
    with torch.device("meta"):  # Counting needs no values.
        model = timm.create_model(name)
    assert count_macs(model, model.pretrained_cfg["input_size"]) == pytest.approx(
        GMACS[name] * 1e9, rel=0.02
    )


def test_tokens_pairs_and_stages(cli):
    names = [
        "hybrid_vit_lab_24",
        "hybrid_vit_lab_patch8_24",
        "edgevit_xs",
        "hybrid_vit_r18_224",
        "deit_tiny_patch16_224",
        "resnet18",
    ]
    rows = cli.json("sheet", *names)
    assert [(row["tokens"], row["attention_pairs"]) for row in rows] == [
        (36, 1369),
        (9, 100),
        (196, 196**2),
        (49, 49**2),
        (196, 197**2),
        (0, 0),
    ]
    assert rows[2]["macs"] == pytest.approx(GMACS["edgevit_xs"] * 1e9, rel=0.02)
    assert [stage["shape"] for stage in rows[2]["stages"]] == [
        [48, 56, 56],
        [96, 28, 28],
        [240, 14, 14],
        [384, 7, 7],
    ]
    (row,) = cli.json("sheet", "ceit_tiny_patch16_224", "--input", 1, 32, 48, "--latency")
    assert (
        (row["tokens"], row["attention_pairs"]) == (6, 49)
        and row["latency_ms"] > 0
        and row["activation_bytes"] > 0
    )


def test_fused_and_written_out_attention_cost_the_same():
    fused = model_costs("", timm.create_model("ceit_nano_24"), (1, 24, 24))
    set_fused_attn(False)
    try:
        plain = model_costs("", timm.create_model("ceit_nano_24"), (1, 24, 24))
    finally:
        set_fused_attn(True)
    assert all(fused[key] == plain[key] for key in ("macs", "tokens", "attention_pairs"))


@pytest.mark.parametrize(
    ("form", "expected"), [("table", "15,914"), ("markdown", "| 15,914 |"), ("csv", ",15914,")]
)
def test_sheet_formats(form, expected, cli, tmp_path):
    outcome = cli(
        "sheet",
        "hybrid_vit_lab_24",
        "--format",
        form,
        "--input",
        1,
        24,
        24,
        "--plot",
        tmp_path / "a.png",
    )
    assert expected in outcome.out and (tmp_path / "a.png").is_file()


def test_only_the_group_bootstrap_covers_the_truth():
    random, groups, covered = np.random.RandomState(0), np.arange(800) // 8, []
    for _ in range(300):
        right = (random.rand(800) < random.beta(0.8, 0.2, 100)[groups]).astype(float)
        found = [bootstrap_interval(right, units, draws=300) for units in (groups, np.arange(800))]
        covered.append([low <= 0.8 <= high for low, high in found])
    by_group, by_image = np.mean(covered, axis=0)
    assert 0.91 <= by_group <= 0.98 and by_image < 0.75


def test_a_verdict_needs_the_interval_and_every_seed():
    control, groups = np.tile(np.arange(400) < 200, (3, 1)), np.arange(400)

    def verdict(*counts):
        return intervals.verdict(
            paired_difference(np.arange(400) < np.array(counts)[:, None], control, groups)
        )

    assert (verdict(300, 310, 290), verdict(100, 90, 110)) == ("better", "worse")
    assert verdict(350, 350, 199) == verdict(201, 201, 201) == "no difference shown"


FLAGS = ["--epochs", 3, "--seeds", 0, 1]


def test_a_model_against_itself(digits_npz, tmp_path, cli):
    report = cli.json(
        "compare", digits_npz, "--models", *["plain_cnn_24"] * 2, *FLAGS, "--out", tmp_path / "out"
    )
    assert [(row["split"], row["verdict"]) for row in report["differences"]] == [
        ("test", "no difference shown"),
        ("test_corrupted", "no difference shown"),
    ]
    majority, linear = (row["accuracy"]["test"]["mean"] for row in report["baselines"])
    assert majority < 0.15 and linear > 0.9
    assert "may not be concluded" in (tmp_path / "out/report.md").read_text()


def test_compare_starts_from_random_weights_unless_told_otherwise(digits, tmp_path, cli):
    np.savez(tmp_path / "data.npz", images=digits[0][:40], labels=digits[1][:40] % 2)
    (tmp_path / "study.yaml").write_text("pretrained: true\n")
    command = [
        "compare",
        tmp_path / "data.npz",
        "--models",
        *["hybrid_vit_nano_24"] * 2,
        "--epochs",
        1,
        "--seeds",
        0,
    ]
    config = ["--config", tmp_path / "study.yaml"]
    for flags, pretrained in ([], False), (config, True), ([*config, "--no-pretrained"], False):
        assert (
            cli.json(*command, *flags, "--out", tmp_path / "out", "--force")["protocol"][
                "pretrained"
            ]
            is pretrained
        )


def test_test_labels_choose_no_checkpoint(digits, tmp_path, cli):
    images, labels = digits

    def run(name, test_labels):
        np.savez(
            tmp_path / "data.npz",
            x_train=images[:500],
            y_train=labels[:500],
            x_test=images[500:],
            y_test=test_labels,
        )
        models = ["--models", "plain_cnn_24", "hybrid_vit_lab_patch8_24"]
        report = cli.json(
            "compare", tmp_path / "data.npz", *models, *FLAGS, "--out", tmp_path / name
        )
        assert "more than 10%" in report["warnings"][0]
        chosen = [
            (run["best_epoch"], run["weights"])
            for model in report["models"]
            for run in model["runs"]
        ]
        return chosen, report["models"][0]["accuracy"]

    true, wrong = run("true", labels[500:]), run("wrong", (labels[500:] + 1) % 10)
    assert true[0] == wrong[0] and true[1] != wrong[1]


def test_an_interrupted_comparison_resumes(digits_npz, tmp_path, cli, monkeypatch):
    calls, run = [], compare._run

    def interrupt_the_third(*args):
        calls.append(args[-1])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return run(*args)

    monkeypatch.setattr(compare, "_run", interrupt_the_third)
    (tmp_path / "study.yaml").write_text(
        "models:\n- plain_cnn_24\n- plain_cnn_24,widths=(8,8,8)\nepochs: 9\nflip: no\n"
    )
    command = [
        "compare",
        digits_npz,
        "--config",
        tmp_path / "study.yaml",
        *FLAGS,
        "--out",
        tmp_path / "out",
    ]
    assert cli(*command).status == 130
    assert "--force" in cli.refuses(*command, "--lr", 0.1)
    assert cli.json(*command)["protocol"]["recipe"]["epochs"] == 3 and calls == [0, 1, 0, 0, 1]
    assert "--force" in cli.refuses(*command)
    (tmp_path / "study.yaml").write_text("epoks: 9\n")
    assert "--epoks" in cli.refuses(*command)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs/studies").glob("*.yaml")), ids=lambda path: path.stem
)
def test_studies_run_and_match_their_reports(path, digits_npz, tmp_path, cli):
    quick = ["--epochs", 1, "--seeds", 0, "--max-labels", 40]
    report = cli.json("compare", digits_npz, "--config", path, *quick, "--out", tmp_path / "out")
    published = json.loads((ROOT / "docs/studies" / path.stem / "report.json").read_text())
    for key in ("model", "parameters", "macs"):
        assert [row[key] for row in report["models"]] == [row[key] for row in published["models"]]


@pytest.mark.parametrize(("name", "count"), list(zip(NANOS, (1, 3, 2), strict=True)))
def test_inspect(name, count, tmp_path, cli):
    assert len(cli.json("inspect", name, "digits", "--out", tmp_path / "out")["files"]) == count


def test_plotted_attention_is_the_models():
    set_fused_attn(False)
    try:
        model, seen = timm.create_model("hybrid_vit_nano_24", pretrained=True), []
    finally:
        set_fused_attn(True)
    model.blocks[1].attn.attn_drop.register_forward_hook(
        lambda module, inputs, weights: seen.append(weights)
    )
    weights, _ = record_attention(
        model, torch.randint(256, (1, 24, 24), dtype=torch.uint8), GREY_24
    )
    torch.testing.assert_close(weights["blocks.1.attn"], seen[0][0].mean(0))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("flip: maybe", "true or false"),
        ("epochs: [1, 2]", "one value"),
        ("epochs: 0", "at least 1"),
        ("lr: {peak: 1}", "lr must be"),
        ("seeds: [0, --force]", "seeds must be"),
        ("max_labels: 5\nmax-labels: 6", "more than once"),
        ("config: other.yaml", "no meaning"),
        ("out: elsewhere", "give --out on the command line"),
        ("json: true", "give --json on the command line"),
        ("models: [plain_cnn_24, -h]", "models must be"),
    ],
)
def test_config_values_are_checked_as_flags_are(config, cause, tmp_path, cli):
    (tmp_path / "study.yaml").write_text(config)
    assert cause in cli.refuses(
        "compare", "digits", "--config", tmp_path / "study.yaml", "--out", tmp_path / "out"
    )


def test_a_comparison_never_mixes_runs_or_loses_its_report(digits, tmp_path, cli, monkeypatch):
    np.savez(tmp_path / "data.npz", images=digits[0][:100], labels=digits[1][:100])
    start, out, calls, run = tmp_path / "start", tmp_path / "out", [], compare._run
    command = [
        "compare",
        tmp_path / "data.npz",
        "--models",
        start,
        start,
        "--pretrained",
        "--epochs",
        1,
        "--seeds",
        0,
    ]
    command += ["--out", out]

    def new_start():
        model = timm.create_model("plain_cnn_24")
        model.stages[0].conv.weight.data += 1 + len(calls)
        save(model, start, force=True)

    def interrupt_the_second(*args):
        calls.append(args)
        if len(calls) == 2:
            assert "Another comparison is running" in cli.refuses(*command, "--force")
            raise KeyboardInterrupt
        return run(*args)

    new_start()
    cli.json(*command)
    (out / "runs/notes.txt").write_text("mine")
    report = (out / "report.json").read_bytes()
    monkeypatch.setattr(compare, "_run", interrupt_the_second)
    (tmp_path / "study.yaml").write_text("force: off")
    assert "--force" in cli.refuses(*command, "--config", tmp_path / "study.yaml")
    assert cli(*command, "--force").status == 130 and (out / "report.json").read_bytes() == report
    new_start()
    cli.json(*command, "--force")
    assert len(calls) == 4 and (out / "runs/notes.txt").read_text() == "mine"
    assert not (out / "unfinished.json").exists()


def test_no_scored_image_shares_a_group_with_a_training_image(tmp_path, cli):
    images = np.random.RandomState(0).randint(256, size=(130, 24, 24), dtype=np.uint8)
    labels = np.arange(130)
    scored = np.r_[0:5, 100:130]  # The first five are in the training split too.
    np.savez(
        tmp_path / "data.npz",
        x_train=images[:100],
        y_train=labels[:100] % 2,
        x_test=images[scored],
        y_test=labels[scored] % 2,
    )
    flags = ["--models", "plain_cnn_24", "plain_cnn_24", "--epochs", 1, "--seeds", 0]
    report = cli.json("compare", tmp_path / "data.npz", *flags, "--out", tmp_path / "out")
    left_out = report["protocol"]["left_out"]["test"]
    assert left_out == 5
    assert report["protocol"]["images_by_split"]["test"] == 35 - left_out
    assert "sharing a group" in (tmp_path / "out/report.md").read_text()
    assert all(is_our_picture(path) for path in (tmp_path / "out").glob("*.png"))
