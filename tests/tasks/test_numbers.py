"""Numbers: learnt in the user's units, with honest intervals, by every door."""

import pickle

import numpy as np
import pytest
import timm
import torch
from helpers import write_folders
from PIL import Image, ImageDraw
from sklearn.metrics import mean_absolute_error, r2_score

import timm_hybrids as th
from timm_hybrids.tasks.mirroring import MirroringTask
from timm_hybrids.tasks.number_scores import score_numbers


def dials(count, seed):
    """Needles that look much alike, and their angles in degrees."""
    random = np.random.RandomState(seed)
    angles = random.uniform(20, 160, count)
    images = []
    for angle in np.radians(angles + random.normal(0, 2, count)):
        picture = Image.new("L", (96, 96), 40)
        tip = (48 + 44 * np.cos(angle), 70 - 44 * np.sin(angle))
        ImageDraw.Draw(picture).line([(48, 70), tip], fill=230, width=7)
        images.append(np.asarray(picture.resize((24, 24))) + random.randint(0, 6, (24, 24)))
    return np.array(images, np.uint8), angles


@pytest.fixture(scope="module")
def fitted():
    images, angles = dials(60, 0)
    return th.fit(images, 1000 + angles / 100)


def test_values_are_in_the_users_units_and_the_intervals_hold(fitted):
    images, angles = dials(300, 1)
    truth = 1000 + angles / 100
    found = th.predict(fitted.model, images, truth)
    held = (found.intervals[:, 0] <= truth) & (truth <= found.intervals[:, 1])
    assert r2_score(truth, found.values) > 0.98 and 0.8 < held.mean() < 0.99
    # Dials that look alike are no copies, so nearly all are scored, in `fit` and here.
    reported, scored = fitted.scores["cross-validation"], found.scores["all"]
    assert reported.images == 60 and scored.images > 250
    assert (
        reported.error_interval[0]
        < 1.2 * scored.mean_absolute_error
        < 2 * reported.error_interval[1]
    )
    assert th.predict(fitted.model, images[:2], maps=True).maps.shape == (2, 24, 24)
    assert th.predict(fitted.model, 255 - images[:5]).unfamiliar.all()


def test_the_folder_gives_the_same_number_in_stock_timm(fitted, tmp_path):
    folder = fitted.save(tmp_path / "model")
    images = dials(3, 2)[0]
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    output = model(torch.stack([transform(Image.fromarray(image)) for image in images]))
    found = th.predict(folder, images, plot=tmp_path / "sheet.png")
    assert output[:, 0].tolist() == pytest.approx(found.values, abs=1e-3)
    assert found.intervals == pytest.approx(th.predict(fitted.model, images).intervals)
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert "mean absolute error" in card and "predicted_against_true.png" in card
    assert (
        th.contract(timm.create_model(f"local-dir:{folder}", True, num_classes=3)).task == "classes"
    )


def test_scores_are_scikit_learns_and_their_intervals_hold():
    random = np.random.RandomState(0)
    covered = []
    for _ in range(150):
        truth = random.normal(50, 2, 30)
        answers = truth + random.normal(0, 1, 30)
        scores = score_numbers(truth, answers, np.arange(30))
        error_low, error_high = scores.error_interval
        r2_low, r2_high = scores.r2_interval
        covered.append([error_low < (2 / np.pi) ** 0.5 < error_high, r2_low < 0.75 < r2_high])
    assert np.mean(covered, 0).min() >= 0.89
    assert scores.r2 == pytest.approx(r2_score(truth, answers))
    assert scores.mean_absolute_error == pytest.approx(mean_absolute_error(truth, answers))
    repeated = score_numbers(truth.repeat(20), answers.repeat(20), np.arange(30).repeat(20))
    assert repeated.error_interval == pytest.approx(scores.error_interval)


def test_shuffled_numbers_do_not_flatter(digits):
    # Those of seed 0 happen to follow the digit: its mean alone gives a left-out R² of 0.35.
    labels = np.random.RandomState(1).rand(40)
    with pytest.warns(UserWarning, match="not clearly better than always guessing the median"):
        result = th.fit(digits[0][:40], labels)
    assert result.scores["cross-validation"].r2 < 0.2


@pytest.mark.parametrize(
    "options",
    [{"flip": True}, {"model": "plain_cnn_24"}, {"method": "fine-tune"}, {"epochs": 2}],
    ids=str,
)
def test_what_cannot_work_is_refused(options):
    with pytest.raises(th.HybridsError, match="no use with a model of numbers"):
        th.fit(*dials(6, 0), **options)


def test_a_table_of_whole_numbers_on_the_command_line(cli, tmp_path):
    images, angles = dials(30, 0)
    root = write_folders(tmp_path / "dials", images, ["."] * 30)
    rows = "".join(f"{row:04d}.png,{round(angle)}\n" for row, angle in enumerate(angles))
    (root / "labels.csv").write_text(f"file,angle\n{rows}")
    assert "--task numbers" in cli.refuses("fit", root, "--out", tmp_path / "model")
    report = cli("fit", root, "--task", "numbers", "--out", tmp_path / "model")
    assert "R²" in report.out and "guessing the median" in report.out
    row = cli.json("predict", tmp_path / "model", root)["predictions"][0]
    assert row["interval"][0] < row["value"] < row["interval"][1]
    assert row["value"] == pytest.approx(angles[0], abs=8)
    heading = cli("predict", tmp_path / "model", root, "--format", "csv").out.splitlines()[0]
    assert heading.endswith("novelty,low,high")


def test_suggest_finds_a_misplaced_decimal_point():
    images, angles = dials(50, 0)
    labels = [*(angles[:40] + 0.5), *[None] * 10]
    labels[7] /= 10
    advice = th.suggest(images, labels, count=3)
    assert advice.to_check[0] == 7 and advice.likelier[0] == pytest.approx(angles[7], abs=15)
    assert len(advice.to_check) <= 3 and min(advice.to_label) >= 40


def test_the_regressor_takes_whole_numbers_and_is_pickled():
    images, angles = dials(40, 0)
    regressor = th.ImageRegressor().fit(images[:30].reshape(30, -1), angles[:30].round() - 91)
    restored = pickle.loads(pickle.dumps(regressor))
    assert restored.score(images[30:].reshape(10, -1), angles[30:] - 91) > 0.9
    assert restored.result_.scores == regressor.result_.scores


@pytest.mark.parametrize("target", ["angle", "height", "height, but for the left half"])
def test_mirror_images_are_learnt_only_with_their_true_labels(target, monkeypatch):
    images, angles = dials(30, 0)
    heights = np.sin(np.radians(angles))
    labels, mirrored = {
        "angle": (angles, 180 - angles),
        "height": (heights, heights),
        "height, but for the left half": (heights * np.where(angles > 90, 0.2, 1) ** 2, None),
    }[target]
    chosen = []
    best_reading = MirroringTask._best_reading

    def spy(task, trial):
        reading = best_reading(task, trial)
        chosen.append(None if reading is None else task.mirrored_values(trial)[reading])
        return reading

    monkeypatch.setattr(MirroringTask, "_best_reading", spy)
    th.fit(images, labels, task="numbers")
    if mirrored is None:
        assert chosen == [None]
    else:
        assert [len(values) for values in chosen] == [30] + 5 * [24]  # Each fold chooses again.
        assert chosen[0][:, 0].numpy() == pytest.approx(mirrored, abs=0.05 * np.ptp(labels))
