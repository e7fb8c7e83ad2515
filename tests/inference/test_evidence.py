"""Maps of a classifier's evidence, and answers that are withheld."""

import csv

import numpy as np
import pytest
import torch
from helpers import some_digits
from torch.testing import assert_close

import timm_hybrids as th
from timm_hybrids.hub.backbones import FOUNDATION
from timm_hybrids.models.branched import COLOURS, IMAGE, PIXELS, STATISTICS, BranchedClassifier
from timm_hybrids.models.evidence import outputs_to_explain

pytestmark = pytest.mark.filterwarnings("ignore:Too few|The model is not clearly|The predictions")


def on_a_canvas(images, seed):
    """Each image at a random place on a dark one of 48 pixels, and its top and left."""
    corners = np.random.RandomState(seed).randint(25, size=(len(images), 2))
    canvases = np.zeros((len(images), 48, 48), np.uint8)
    for canvas, image, (top, left) in zip(canvases, images, corners, strict=True):
        canvas[top : top + 24, left : left + 24] = image
    return canvases, corners


@pytest.fixture(scope="module")
def placed(digits):
    """A model of digits on canvases, and other digits with their labels."""
    images, labels = some_digits(digits, 40, 40)
    result = th.fit(on_a_canvas(images[::2], 0)[0], labels[::2], backbones=[FOUNDATION])
    return result, images[1::2], labels[1::2]


@torch.no_grad()
def test_a_map_adds_up_to_the_output_for_every_kind_of_view():
    torch.manual_seed(0)
    backbone = {"net": FOUNDATION, "args": {}, "mean": [0], "std": [1], "size": (24, 24)}
    blocks = [(None, PIXELS, 0, 12), (None, STATISTICS, 0, 1), (0, COLOURS, 0, 3)]
    blocks += [(0, IMAGE, 1, pool) for pool in (1, 5, "max", "rows", "columns")]
    model = BranchedClassifier(
        [backbone | {"depth": 1}],
        blocks,
        img_size=(20, 30),
        in_chans=3,
        num_classes=4,
        centred=True,
    ).eval()
    model.gains.uniform_(1, 5)
    model.centre.normal_(std=0.1)
    images = torch.rand(3, 3, 20, 30)
    explained = model.forward_explained(images)
    best, numbers = explained.output.max(1)
    assert_close(explained.output, model(images))
    assert_close(explained.map.mean((1, 2)), best - model.head(model.centre)[numbers])


def test_the_given_tags_are_explained_or_else_the_likeliest():
    logits = torch.tensor([[2.0, 1.0, -1.0], [-3.0, -2.0, -1.0]])
    assert outputs_to_explain(logits, (0.5, 0.5, 0.5)).tolist() == [[1, 1, 0], [0, 0, 1]]
    assert outputs_to_explain(logits, ()).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_the_peak_lies_on_the_object_after_reloading(placed, tmp_path):
    result, images, labels = placed
    canvases, corners = on_a_canvas(images, 1)
    found = th.predict(result.save(tmp_path / "model"), canvases, maps=True)
    assert found.maps.shape == canvases.shape
    peaks = np.stack(np.divmod(found.maps.reshape(len(images), -1).argmax(1), 48), 1)
    # The strokes reach the digit's top and bottom, and an edge has two sides.
    inside = ((peaks >= corners - 2) & (peaks < corners + 26)).all(1)
    assert inside[found.labels == labels].mean() >= 0.9


def test_the_command_writes_maps_a_plot_and_what_is_unsure(placed, tmp_path, cli):
    result, images, labels = placed
    np.savez(tmp_path / "new.npz", images=on_a_canvas(images, 1)[0], labels=labels)
    command = ["predict", result.save(tmp_path / "model"), tmp_path / "new.npz"]
    command += ["--min-probability", "0.9"]
    report = cli.json(*command, "--maps", tmp_path / "maps", "--plot", tmp_path / "plot.png")
    assert len(list((tmp_path / "maps").glob("*.map.png"))) == len(images)
    unsure = [row["probability"] < 0.9 for row in report["predictions"]]
    assert [row["unsure"] for row in report["predictions"]] == unsure
    table = csv.DictReader(cli(*command, "--format", "csv").out.splitlines())
    assert [row["unsure"].lower() == "true" for row in table] == unsure
    assert report["scores"]["all"]["answered"][2][:2] == [0.9, unsure.count(False)]


def test_the_card_says_what_each_probability_keeps(placed, tmp_path):
    result = placed[0]
    table = result.scores["cross-validation"].answered
    assert [row[0] for row in table] == [0.5, 0.8, 0.9, 0.99]
    assert table[0][1:] == (40, round(40 * result.val_accuracy))
    card = (result.save(tmp_path / "model") / "README.md").read_text(encoding="utf-8")
    assert f"at a probability of 0.9 or more ({table[2][1]} of 40 images)" in card


def test_a_model_without_a_linear_head_on_maps_is_refused(digits):
    with pytest.raises(th.HybridsError, match="maps= needs a linear head"):
        th.predict("hybrid_vit_nano_24", digits[0][:2], maps=True)
