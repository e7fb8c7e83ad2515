"""Tags: each with its own probability, threshold and scores. An image may have none."""

import pickle

import numpy as np
import pytest
import timm
import torch
from helpers import write_folders
from scipy.ndimage import uniform_filter
from sklearn.metrics import f1_score

import timm_hybrids as th
from timm_hybrids.tasks.tag_scores import score_tags

NAMES = ("scratch", "dent")


def plates(count, seed, shares=(0.4, 0.12)):
    """Mottled plates, some with a light line and a few with a dark spot; and those two tags."""
    random = np.random.RandomState(seed)
    tags = random.rand(count, 2) < shares
    images = random.normal(128, 12, (count, 24, 24))
    for image, (scratch, dent) in zip(images, tags, strict=True):
        row, top, left = random.randint(3, 18, 3)
        image[row, 3:21] += 70 * scratch
        image[top : top + 4, left : left + 4] -= 80 * dent
    return images.clip(0, 255).astype(np.uint8), tags


def write_table(root, images, heading, cells):
    write_folders(root, images, ["."] * len(images))
    rows = "".join(f"{row:04d}.png,{cell}\n" for row, cell in enumerate(cells))
    (root / "labels.csv").write_text(f"file,{heading}\n{rows}")
    return root


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tags")
    images, tags = plates(80, 0)
    cells = [f"{scratch:d},{dent:d}" for scratch, dent in tags.tolist()]
    result = th.fit(
        write_table(root / "plates", images, ",".join(NAMES), cells), out=root / "model"
    )
    assert result.scores["cross-validation"].images == 80 and result.labels == NAMES
    return root / "model"


def test_each_tag_is_found_and_clean_parts_get_none(folder):
    images, tags = plates(300, 1)
    found = th.predict(folder, images, tags)
    assert tuple(found.classes) == NAMES and f1_score(tags, found.tags, average=None).min() > 0.85
    assert np.mean(found.labels[~tags.any(1)] == "none") > 0.93
    assert found.probabilities.mean(0) == pytest.approx(tags.mean(0), abs=0.05)
    assert found.scores["all"].f1 == pytest.approx(f1_score(tags, found.tags, average="macro"))
    assert (found.tags == (found.probabilities >= th.contract(folder).tag_thresholds)).all()


def test_stock_timm_gives_the_calibrated_probabilities(folder):
    images = plates(4, 2)[0]
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    output = model(torch.from_numpy(images[:, None]) / 255).sigmoid().detach().numpy()
    assert output == pytest.approx(th.predict(folder, images).probabilities, abs=1e-4)
    assert "recall of dent" in (folder / "README.md").read_text(encoding="utf-8")


def test_new_labels_are_matched_by_name(folder, cli, tmp_path):
    images, tags = plates(30, 3, shares=(0.5, 0.5))
    cells = [f"{dent:d},{scratch:d}" for scratch, dent in tags.tolist()]
    root = write_table(tmp_path / "swapped", images, "dent,scratch", cells)
    document = cli.json("predict", folder, root, "--plot", tmp_path / "wrong.png")
    assert document["scores"]["all"]["f1"] > 0.85
    assert document["predictions"][int(tags.all(1).argmax())]["true_label"] == "scratch;dent"
    heading = cli("predict", folder, root, "--format", "csv").out.splitlines()[0]
    assert heading.endswith("probability_scratch,probability_dent")
    other = write_table(tmp_path / "other", images, "dent,rust", cells)
    assert "no tag rust" in cli.refuses("predict", folder, other)


def test_three_found_images_of_a_tag_prove_little():
    truth = (np.arange(200) < 3)[:, None]
    scores = score_tags(truth, truth, ["rare"], np.arange(200))
    assert scores.f1 == 1 and scores.interval[0] < 0.6 and "rare (3)" in scores.cautions("test")[0]


def test_suggest_finds_a_mistyped_tag_and_never_recommends_it(tmp_path):
    images, tags = plates(60, 0, shares=(0.4, 0.4))
    cells = [";".join(np.array(NAMES)[row]) or "none" for row in tags]
    slip = cells.index("scratch")
    cells[slip] = "scrach"
    advice = th.suggest(write_table(tmp_path, images, "label", cells), task="tags", count=0)
    likelier = dict(zip(advice.to_check.tolist(), advice.likelier, strict=True))
    assert likelier[slip] == ["scratch"] and len(likelier) <= 3


def test_the_classifier_takes_tags_and_is_pickled():
    images, tags = plates(70, 0, shares=(0.4, 0.4))
    classifier = th.ImageClassifier().fit(images[:50], tags[:50].astype(int))
    restored = pickle.loads(pickle.dumps(classifier))
    assert restored.score(images[50:], tags[50:].astype(int)) >= 0.8
    assert restored.predict_proba(images[50:]).shape == (20, 2)
    assert restored.result_.scores == classifier.result_.scores


def test_the_map_of_a_tag_lies_on_its_mark(folder):
    images = plates(12, 5, shares=(0, 1))[0]
    maps = th.predict(folder, images, maps=True).maps
    dents = uniform_filter(images.astype(float), (0, 3, 3)).reshape(12, -1).argmin(1)
    peaks = maps.reshape(12, -1).argmax(1)
    distances = np.abs(np.subtract(*(np.unravel_index(one, (24, 24)) for one in (peaks, dents))))
    assert np.mean(distances.max(0) <= 4) >= 0.75
