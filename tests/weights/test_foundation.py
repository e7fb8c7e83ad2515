"""`fit` without a model."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import some_digits
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from timm_hybrids import HybridsError, contract, fit, predict
from timm_hybrids.training import foundation, heads, loop, ridge
from timm_hybrids.training.outputs import Outputs

pytestmark = pytest.mark.filterwarnings("ignore:Too few|The model is not clearly|Unfamiliar images")


@pytest.fixture(autouse=True)
def small_search(monkeypatch):
    monkeypatch.setattr(heads, "MOST_VIEWS", 2)
    monkeypatch.setattr(heads, "VIEWED_ROWS", 100)
    monkeypatch.setattr(foundation, "FOLDS", 3)


@pytest.mark.parametrize("width", [5, 200])
def test_ridge_is_scikit_learns(width):
    features, targets = torch.randn(40, width), torch.tensor([0] * 30 + [1] * 6 + [2] * 4)
    weights = 40 / 3 / targets.bincount()[targets]
    variance = weights @ (features - weights @ features / 40).square().sum(1) / 40
    theirs = Ridge(0.3 * variance.item()).fit(features.numpy(), F.one_hot(targets).numpy(), weights.numpy())
    weight, bias = ridge.solve(features, targets, 0.3, balanced=True)
    assert_close(F.linear(features, weight, bias).numpy(), theirs.predict(features.numpy()), check_dtype=False)


def test_left_out_scores_are_those_of_a_refit():
    features, targets = torch.randn(60, 30), torch.arange(60) % 3
    features -= features.mean(0)
    scores = ridge.LeftOut(features @ features.T, targets, 0.3, False).scores(np.arange(12))
    assert_close(
        scores, F.linear(features[:12], *ridge.solve(features[12:], targets[12:], 0.3, False)), atol=0.02, rtol=0
    )


def test_few_labels_are_cross_validated_and_all_learnt(digits, tmp_path, cli):
    np.savez(tmp_path / "data.npz", images=(few := some_digits(digits, 8, 8, 8))[0], labels=few[1])
    report = cli.json("fit", tmp_path / "data.npz", "--out", tmp_path / "out")
    assert (report["method"], report["images_by_split"], report["test_accuracy"]) == ("head", {"train": 24}, None)
    assert report["val_accuracy"] == report["scores"]["cross-validation"]["accuracy"] > 0.8
    assert report["reason"] in (tmp_path / "out/README.md").read_text()
    assert (contract(tmp_path / "out").parent, contract(tmp_path / "out").license) == (foundation.NAME, "apache-2.0")

    images, labels = some_digits(digits, 40, 40, 40)
    found = predict(tmp_path / "out", images)
    assert np.mean(found.labels == labels) > 0.85 and found.unfamiliar is not None
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert_close(model(torch.from_numpy(images[:4, None]) / 255).softmax(1).detach().numpy(), found.probabilities[:4])


def test_shuffled_labels_do_not_flatter(digits):
    with pytest.warns(UserWarning, match="not clearly better"):
        result = fit(digits[0][:60], np.random.RandomState(0).permutation(60) % 2)
    assert result.scores["cross-validation"].interval[0] < 0.5


def test_a_rare_class_is_caught(digits):
    with pytest.warns(UserWarning, match=r"Too few.*1 \(3\)"):
        result = fit(*some_digits(digits, 45, 3))
    images, labels = some_digits(digits, 0, 50)
    assert result.balanced and np.mean(predict(result.model, images).labels == labels) > 0.65


def test_groups_and_copies_stay_in_one_fold(digits):
    images, labels = digits[0][:20].repeat(3, 0), (np.random.RandomState(1).permutation(20) % 2).repeat(3)
    with pytest.warns(UserWarning, match="40 training images are copies"):
        assert fit(images, labels).val_accuracy < 0.8
    near = images + np.tile(np.arange(3, dtype=np.uint8), 20)[:, None, None] * (images < 250)
    assert fit(near, labels, groups=np.arange(60) // 3).val_accuracy < 0.8 < fit(near, labels).val_accuracy


def test_one_image_a_class(digits):
    with pytest.warns(UserWarning, match="no score"):
        result = fit(digits[0][:3], ["zero", "one", "two"])
    assert result.val_accuracy is None and list(predict(result.model, digits[0][:3]).labels) == ["zero", "one", "two"]


def test_what_the_default_model_discards_is_named():
    photos = np.random.RandomState(0).randint(0, 256, (4, 96, 96, 3), np.uint8)
    with pytest.warns(UserWarning, match="discards their colour and the detail of their 96 pixels.*resnet18"):
        fit(photos, [0, 0, 1, 1])
    with pytest.raises(HybridsError, match="in_chans=3 needs model="):
        fit(photos, [0, 0, 1, 1], in_chans=3)


def test_only_a_clear_gain_wins():
    def outputs(wrong):
        return Outputs.of(
            F.one_hot((torch.arange(100) + (torch.arange(100) < wrong)) % 2).float(), torch.arange(100) % 2
        )

    assert [foundation._Contest(outputs(10), outputs(wrong), False).won for wrong in (12, 10, 9, 5)] == [0, 0, 0, 1]


def test_fine_tuning_is_dropped_when_it_loses_or_is_interrupted(digits, monkeypatch):
    monkeypatch.setattr(foundation, "_why_not_tune", lambda *_: None)
    few = some_digits(digits, 5, 5, 5)
    head, ruined = fit(*few, method="head"), fit(*few, epochs=2, lr=0.3)
    assert (ruined.method, ruined.scores) == ("head", head.scores) and "no clear gain" in ruined.reason

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_loss", interrupt)
    with pytest.warns(UserWarning, match="Interrupted"):
        stopped = fit(*few)
    assert (stopped.interrupted, stopped.method, stopped.scores) == (True, "head", head.scores)


@pytest.mark.parametrize("many", [False, True])
def test_a_fine_tuned_model_is_scored_out_of_fold_and_saved(many, digits, tmp_path, monkeypatch):
    if many:
        monkeypatch.setattr(foundation, "TOO_MANY_FOR_A_HEAD", 10)
    result = fit(*some_digits(digits, 24, 24), method="auto" if many else "fine-tune", epochs=1, precision="fp32")
    assert (result.method, result.best_epoch, result.scores["cross-validation"].images) == ("fine-tune", 1, 48)
    assert contract(result.save(tmp_path / "out")).architecture == ("hybrid_vit_micro_24" if many else "grey_adapter")
    assert predict(tmp_path / "out", digits[0][:4]).unfamiliar is not None


def test_other_sizes_and_many_classes():
    images = np.random.RandomState(0).randint(0, 256, (300, 8, 12), np.uint8)
    result = fit(images, np.arange(300) % 297, img_size=(16, 20), method="head")
    assert result.scores["cross-validation"].images == 6 and result.scores["cross-validation"].interval[1] > 0.98
    assert np.mean(predict(result.model, images[:30]).labels == np.arange(30)) > 0.9


def test_enough_labels_get_splits(digits):
    result = fit(*some_digits(digits, 51, 51), method="fine-tune", epochs=1)
    assert list(result.scores) == ["val", "test"] and result.test_accuracy > 0.9
    assert result.val_accuracy == result.epochs[0]["val_accuracy"]
