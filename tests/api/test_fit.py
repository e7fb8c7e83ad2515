"""`fit` and `probe` from Python, with a named or a live model."""

import copy
import json
import pickle
import signal
import warnings

import numpy as np
import pytest
import timm
import torch
from helpers import same_weights, some_digits, write_folders
from matplotlib.figure import Figure
from torch.testing import assert_close

from timm_hybrids import HybridsError, contract, fit, predict, probe
from timm_hybrids.cli.output import to_document
from timm_hybrids.data.dataset import Dataset
from timm_hybrids.data.splits import make_folds, sample
from timm_hybrids.output import plots
from timm_hybrids.tasks.classes.outcomes import MOST_RIVALS, ClassOutcomes, fold_temperature
from timm_hybrids.training.batches import Labelled
from timm_hybrids.training.loop import contiguous_norms, train
from timm_hybrids.training.recipe import Recipe
from timm_hybrids.weights.registry import GREY_24

pytestmark = pytest.mark.filterwarnings(
    "ignore:Too few|The model is not clearly|There is no score|Unfamiliar images"
)
QUICK = {"model": "plain_cnn_24", "epochs": 1}


def without_times(document):
    return document | {
        "out": None,
        "seconds_per_image": None,
        "epochs": [row | {"seconds": 0} for row in document.get("epochs", [])],
    }


def test_fit_leaves_no_trace_and_its_result_keeps(digits, tmp_path, capfd, monkeypatch):
    images, labels = some_digits(digits, 30, 30, 30)
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state(), list(warnings.filters), signal.getsignal(signal.SIGINT)
    with torch.no_grad():
        result = fit(images, labels + 9, **QUICK, seed=3)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (warnings.filters, signal.getsignal(signal.SIGINT))
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    assert not result.model.training and len(repr(result)) < 120

    copied = pickle.loads(pickle.dumps(result))
    found = predict(copied.save("saved"), images)
    assert found.labels.dtype.kind == "i" and list(found.classes) == [9, 10, 11]
    assert_close(found.probabilities, predict(result.model, images).probabilities)
    assert contract("saved").metrics == contract(result.model).metrics


def test_the_command_is_the_function(digits, tmp_path, cli):
    images, labels = some_digits(digits, 30, 30, 12)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    report = cli.json(
        "fit",
        tmp_path / "data.npz",
        "--model",
        "plain_cnn_24",
        "--epochs",
        1,
        "--out",
        tmp_path / "out",
    )
    assert without_times(report) == without_times(to_document(fit(images, labels, **QUICK)))
    assert report["balanced"] and "same weight" in (tmp_path / "out/README.md").read_text()
    assert not fit(images, labels, **QUICK, balance=False).balanced


def test_a_live_model_is_left_as_it_was(digits):
    model = timm.create_model("hybrid_vit_nano_24", pretrained=True).train()
    before, known = copy.deepcopy(model), contract(model)
    result = fit(*some_digits(digits, 10, 10), model=model, epochs=1)
    assert (result.method, contract(result.model).parent) == ("fine-tune", known.name)
    probe(*some_digits(digits, 5, 5), model=model)
    assert same_weights(model, before) and model.training and contract(model) == known


@pytest.mark.parametrize(
    "keywords",
    [
        {"epochs": 0},
        {"lr": float("nan")},
        {"precision": "fp16"},
        {"img_size": (1, 2, 3)},
        {"device": "abacus"},
    ],
    ids=str,
)
def test_a_bad_keyword_is_named_as_python_spells_it(keywords, digits):
    with pytest.raises(HybridsError, match=f"^{next(iter(keywords))}="):
        fit(*digits, **QUICK | keywords)


@pytest.mark.parametrize("keywords", [{"precision": "bf16"}, {"optimizer": "muon"}], ids=str)
def test_bfloat16_and_muon_learn(keywords, digits):
    settings = {"model": "hybrid_vit_nano_24", "epochs": 5, "batch_size": 8, "shift": 0}
    result, plain = (fit(*some_digits(digits, 12, 12), **settings, **own) for own in (keywords, {}))
    assert result.epochs[-1]["train_loss"] < 0.8 * result.epochs[0]["train_loss"]
    assert not same_weights(result.model, plain.model)
    assert {parameter.dtype for parameter in result.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("balanced", "rare"), [(False, 0.05), (True, 0.5)])
def test_the_loop_balances_classes(balanced, rare):
    images, targets = torch.ones(100, 1, 1, 1), (torch.arange(100) < 5).long()
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 2))
    recipe = Recipe(150, 100, lr=0.1, weight_decay=0, label_smoothing=0.1 * balanced)
    train(
        model, Labelled(images, targets), None, GREY_24, recipe, 0, balanced=balanced, device="cpu"
    )
    assert model(images[:1]).softmax(1)[0, 1].item() == pytest.approx(rare, abs=0.01)


def test_batch_norm_gets_contiguous_input_as_mps_needs():
    model, layouts = timm.create_model("hybrid_vit_nano_24"), []
    with contiguous_norms(model):
        for norm in (part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)):
            norm.register_forward_hook(
                lambda _, inputs, __: layouts.append(inputs[0].is_contiguous())
            )
        model.to(memory_format=torch.channels_last)(torch.zeros(2, 1, 24, 24))
    assert all(layouts)
    model(torch.zeros(2, 1, 24, 24))
    assert not all(layouts)


def test_a_short_run_from_scratch_has_settled_batch_norms(digits):
    images, labels = some_digits(digits, 50, 50)
    result = fit(images // 8 + 120, labels, model="plain_cnn_24", epochs=5, lr=0.01)
    assert result.epochs[-1]["val_accuracy"] > 0.9
    assert {
        layer.momentum
        for layer in result.model.modules()
        if isinstance(layer, torch.nn.BatchNorm2d)
    } == {0.1}


def test_the_temperature_is_found_and_stays_sane():
    scores = 2 * torch.randn(4000, 5)
    targets = torch.multinomial(scores.softmax(1), 1)[:, 0]
    assert ClassOutcomes.of(3 * scores, targets).temperature(False) == pytest.approx(3, rel=0.05)
    for count in (2, 20, 2000):
        right = torch.eye(2).repeat(count // 2, 1)
        temperature = ClassOutcomes.of(right, right.argmax(1)).temperature(False)
        assert (right / temperature).softmax(1).min().item() == pytest.approx(
            1 / (count + 2), rel=0.2
        )
    # One hopeless image among right ones, of which some are close, must not make the model certain.
    margins = torch.tensor([-3.0] + [0.3] * 3 + [3.0] * 15)
    assert (
        ClassOutcomes.of(
            torch.stack([margins, 0 * margins], 1), torch.zeros(19).long()
        ).temperature(False)
        > 0.3
    )
    assert 0 < ClassOutcomes.of(scores, scores.argmin(1)).temperature(True) < 1e3


@pytest.mark.parametrize("name", ["ceit_nano_24", "test_convnext", "levit_128s"])
def test_the_temperature_goes_into_any_head(name):
    model = timm.create_model(name, num_classes=3).eval()
    known = contract(model).preprocessing
    images = torch.rand(1, *known.input_size)
    wanted = model(images) / 4
    assert fold_temperature(model, 4, known)
    assert_close(model(images), wanted)


def test_a_head_that_cannot_take_a_temperature_is_left_alone():
    model = timm.create_model("plain_cnn_24").eval()
    model.register_forward_hook(lambda _, __, scores: scores + 1)
    before = copy.deepcopy(model)
    assert not fold_temperature(model, 4, GREY_24) and same_weights(model, before)


def test_nothing_grows_with_the_square_of_the_classes():
    assert ClassOutcomes.of(torch.randn(8, 5000), torch.arange(8)).margins.shape == (8, MOST_RIVALS)
    targets = np.arange(5000)
    canvas = plots.confusion_matrix(
        targets, np.where(targets == 77, 0, targets), list(map(str, targets)), "test"
    )
    assert canvas.axes[0].images[0].get_array().shape == (30, 30)
    assert "77" in [label.get_text() for label in canvas.axes[0].get_yticklabels()]


@pytest.mark.parametrize("seed", range(30))
def test_no_fold_or_sample_loses_a_class(seed):
    random = np.random.RandomState(seed)
    targets = np.repeat(np.arange(6), random.choice([1, 2, 3, 40], 6))
    groups = random.randint(random.choice([3, 12, 1000]), size=len(targets))
    folds = make_folds(targets, groups, 5, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    for fold in range(folds.max() + 1):
        assert (folds == fold).any() and len(set(targets[folds != fold])) == 6
    labels = list(map(str, targets))
    taken = sample(
        Dataset("few", labels, None, labels, [None] * len(labels)), np.arange(len(labels)), 8, seed
    )
    assert len(taken) <= 8 and len(set(targets[taken])) == 6


def test_one_image_a_class_trains_without_a_score(digits, tmp_path):
    for learn, settings in [(fit, QUICK), (probe, {"model": "hybrid_vit_nano_24"})]:
        with pytest.warns(UserWarning, match="no score"):
            result = learn(*some_digits(digits, 1, 1, 1), **settings)
        assert (result.scores, result.val_accuracy, result.test_accuracy) == ({}, None, None)
        assert contract(result.save(tmp_path / learn.__name__)).labels == ("0", "1", "2")


def test_a_test_split_without_the_rare_class_has_no_headline(digits):
    with (
        pytest.warns(UserWarning, match="not clearly better"),
        pytest.warns(UserWarning, match=r"Too few.*1 \(0\)"),
    ):
        result = fit(*some_digits(digits, 60, 1), **QUICK)
    assert "no balanced accuracy" in repr(result) and result.scores["test"].interval[0] < 0.5


def test_copies_stay_in_one_split_or_are_scored_apart(digits, tmp_path):
    images, labels = some_digits(digits, 10, 10)
    result = fit(images.repeat(4, 0), labels.repeat(4), **QUICK)
    assert list(result.scores) == ["val", "test"] and all(
        size % 4 == 0 for size in result.images_by_split.values()
    )
    splits = {"train": slice(2, 18), "val": [1, 18], "test": [0, 19, 5, 6, 15]}
    for name, rows in splits.items():
        write_folders(tmp_path / name, images[rows], labels[rows])
    scores = fit(tmp_path, **QUICK).scores
    assert {name: own.images for name, own in scores.items()} == {
        "val": 2,
        "test": 2,
        "test, seen in training": 3,
    }


def test_probe_keeps_a_rare_class_and_saves_its_report(digits, tmp_path):
    result = probe(*some_digits(digits, 12, 6, 2, 1), model="hybrid_vit_nano_24")
    assert result.balanced and result.val_accuracy == result.chosen.cv_accuracy
    report = json.loads((result.save(tmp_path / "out") / "probe.json").read_text())
    assert report | {"out": str(tmp_path / "out")} == to_document(
        pickle.loads(pickle.dumps(result))
    )
    assert set(predict(result.model, some_digits(digits, 12, 6, 2, 1)[0]).labels) == {0, 1, 2, 3}


def test_ctrl_c_after_training_still_saves(digits_npz, tmp_path, cli, monkeypatch):
    def interrupted(*args, **kwargs):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        Figure.savefig(*args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = cli(
            "fit", digits_npz, "--model", "plain_cnn_24", "--epochs", 1, "--out", tmp_path / "out"
        )
    finally:
        signal.signal(signal.SIGINT, before)
    assert outcome.status == 130 and contract(tmp_path / "out").status == "trained"


def test_saving_spares_the_images_that_were_read(digits, tmp_path):
    result = fit(write_folders(tmp_path / "data", *some_digits(digits, 5, 5)), **QUICK)
    folder = result.save(tmp_path / "out")
    (tmp_path / "data/0/0000.png").replace(folder / "confusion_matrix.png")
    (tmp_path / "data/0/0000.png").symlink_to(folder / "confusion_matrix.png")
    with pytest.raises(HybridsError, match="being read"):
        result.save(folder, force=True)
    with pytest.raises(HybridsError, match="being read"):
        probe(tmp_path / "data", model="hybrid_vit_nano_24", out=folder, force=True)
