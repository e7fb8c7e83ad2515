"""`fit` without a model: a head on frozen branches."""

import numpy as np
import pytest
import timm
import torch
from helpers import some_digits
from torch.testing import assert_close

from timm_hybrids import HybridsError, contract, fit, predict
from timm_hybrids.api import methods
from timm_hybrids.hub.backbones import FOUNDATION
from timm_hybrids.tasks import head_task
from timm_hybrids.training import loop

pytestmark = pytest.mark.filterwarnings("ignore:Too few|The model is not clearly|Unfamiliar images")
SMALL = {"backbones": ["edgevit_nano_24"], "max_parameters": 200_000}


def test_few_labels_are_cross_validated_and_all_learnt(digits, tmp_path, cli):
    np.savez(tmp_path / "data.npz", images=(few := some_digits(digits, 8, 8, 8))[0], labels=few[1])
    report = cli.json("fit", tmp_path / "data.npz", "--out", tmp_path / "out")
    assert (report["method"], report["images_by_split"], report["test_accuracy"]) == (
        "head",
        {"train": 24},
        None,
    )
    assert report["val_accuracy"] == report["scores"]["cross-validation"]["accuracy"] > 0.8
    assert report["reason"] in (tmp_path / "out/README.md").read_text()
    known = contract(tmp_path / "out")
    assert (known.parent, known.parent_license, known.license) == (
        FOUNDATION,
        "apache-2.0",
        "unknown",
    )

    images, labels = some_digits(digits, 40, 40, 40)
    found = predict(tmp_path / "out", images)
    assert np.mean(found.labels == labels) > 0.85 and found.unfamiliar is not None
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert_close(
        model(torch.from_numpy(images[:4, None]) / 255).softmax(1).detach().numpy(),
        found.probabilities[:4],
    )


def test_a_51st_label_does_not_hurt(digits):
    images, labels = digits
    results = [fit(images[:count], labels[:count], **SMALL) for count in (50, 51)]
    assert [result.images_by_split for result in results] == [{"train": 50}, {"train": 51}]
    fifty, more = (predict(result.model, images[300:], labels[300:]).accuracy for result in results)
    assert more > fifty - 0.02 > 0.7


def test_only_labels_beyond_max_labels_make_a_test_split(digits):
    result = fit(*some_digits(digits, 40, 40), max_labels=20, **SMALL)
    assert result.images_by_split == {"train": 20, "test": 12} and list(result.scores) == [
        "cross-validation",
        "test",
    ]


def test_shuffled_labels_do_not_flatter(digits):
    with pytest.warns(UserWarning, match="not clearly better"):
        result = fit(digits[0][:60], np.random.RandomState(0).permutation(60) % 2)
    assert result.scores["cross-validation"].interval[0] < 0.5


def test_a_rare_class_is_caught(digits):
    with pytest.warns(UserWarning, match=r"Too few.*1 \(3\)"):
        result = fit(*some_digits(digits, 45, 3))
    images, labels = some_digits(digits, 0, 50)
    assert result.balanced and np.mean(predict(result.model, images).labels == labels) > 0.85


def test_groups_and_copies_stay_in_one_fold(digits):
    images, labels = (
        digits[0][:20].repeat(3, 0),
        (np.random.RandomState(1).permutation(20) % 2).repeat(3),
    )
    brighter = images + np.tile(np.arange(3, dtype=np.uint8), 20)[:, None, None] * (images < 250)
    for copies in (images, brighter):
        assert fit(copies, labels, **SMALL).val_accuracy < 0.8
    shifted = np.stack([np.roll(image, row % 3 - 1, 0) for row, image in enumerate(images)])
    grouped = fit(shifted, labels, groups=np.arange(60) // 3, **SMALL)
    assert grouped.val_accuracy < 0.8 < fit(shifted, labels, **SMALL).val_accuracy


def test_one_image_a_class(digits):
    with pytest.warns(UserWarning, match="no score"):
        result = fit(digits[0][:3], ["zero", "one", "two"])
    assert result.val_accuracy is None and list(predict(result.model, digits[0][:3]).labels) == [
        "zero",
        "one",
        "two",
    ]


def test_a_branch_that_adds_nothing_is_dropped(digits):
    images, labels = some_digits(digits, 15, 15, 15)
    tints = np.random.RandomState(0).uniform(0.7, 1, (45, 1, 1, 3))
    shapes = fit((images[..., None] * tints).astype(np.uint8), labels, backbones=[FOUNDATION])
    views = {branch.view for branch in shapes.branches}
    assert shapes.val_accuracy > 0.9 and "brightness" in views and "colour differences" not in views


def test_max_parameters_bounds_the_model_or_names_the_smallest(digits):
    few, sizes = some_digits(digits, 6, 6, 6), []
    with pytest.raises(
        HybridsError, match="max_parameters=50 is too small: the smallest model has 51 parameters"
    ):
        fit(*few, max_parameters=50)
    for limit in (51, 30_000, 300_000):
        result = fit(*few, max_parameters=limit)
        sizes.append(sum(weight.numel() for weight in result.model.parameters()))
        assert sizes[-1] <= limit and all(branch.size == (24, 24) for branch in result.branches)
    assert sizes[0] < sizes[1] and result.val_accuracy > 0.8
    with pytest.raises(HybridsError, match="max_parameters= does not go with model="):
        fit(*few, model="plain_cnn_24", max_parameters=10**6)


def test_interrupted_fine_tuning_gives_the_head(digits, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_loss", interrupt)
    few = some_digits(digits, 5, 5, 5)
    head = fit(*few, method="head", **SMALL)
    with pytest.warns(UserWarning, match="Interrupted"):
        stopped = fit(*few, method="fine-tune", **SMALL)
    assert (stopped.interrupted, stopped.method, stopped.scores) == (True, "head", head.scores)


def test_a_fine_tuned_head_is_scored_out_of_fold_and_saved(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(head_task, "FOLDS", 3)
    result = fit(*some_digits(digits, 24, 24), method="fine-tune", epochs=1)
    assert (result.method, result.best_epoch, result.scores["cross-validation"].images) == (
        "fine-tune",
        1,
        48,
    )
    assert (
        result.val_accuracy > 0.9
        and contract(result.save(tmp_path / "out")).architecture == "branched_classifier"
    )
    assert predict(tmp_path / "out", digits[0][:4]).unfamiliar is not None


def test_many_labels_train_the_whole_model_and_all_are_learnt(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "MANY_LABELS", 120)
    assert fit(*some_digits(digits, 60, 59), max_labels=10).method == "head"
    result = fit(*some_digits(digits, 60, 60), epochs=3, batch_size=16, precision="fp32")
    assert (result.method, list(result.scores)) == ("fine-tune", ["val"])
    assert result.val_accuracy == result.epochs[result.best_epoch - 1]["val_accuracy"] > 0.9
    known = contract(result.save(tmp_path / "out"))
    assert (known.architecture, dict(known.settings)["training images"]) == (
        "hybrid_vit_micro_24",
        "120",
    )
    assert predict(tmp_path / "out", digits[0][:4]).unfamiliar is not None


def test_other_sizes_and_many_classes():
    images = np.random.RandomState(0).randint(0, 256, (300, 8, 12), np.uint8)
    result = fit(images, np.arange(300) % 297, img_size=(16, 20), method="head")
    assert (
        result.scores["cross-validation"].images == 6
        and result.scores["cross-validation"].interval[1] > 0.98
    )
    assert np.mean(predict(result.model, images[:30]).labels == np.arange(30)) > 0.9
