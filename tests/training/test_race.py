"""The race among backbones, with small ones whose features are of known worth."""

from collections import Counter

import numpy as np
import pytest
import timm
import torch
from helpers import large, some_digits

import timm_hybrids as th
from timm_hybrids.features.extraction import Extractor
from timm_hybrids.hub import backbones
from timm_hybrids.hub.backbones import FOUNDATION

pytestmark = pytest.mark.filterwarnings("ignore:Too few|The model is not clearly")
CHEAP = "edgevit_nano_24"


@pytest.fixture
def costly_rival(monkeypatch):
    """Gives the foundation model made-up features, and counts the images that it is run on."""

    def arrange(made_up):
        seen = Counter()
        extract = Extractor.__call__

        def call(self, pixels):
            features = extract(self, pixels)
            backbone = next(iter(features)).backbone
            if backbone is None or backbone.pretrained.contract.name != FOUNDATION:
                return features
            seen[backbone.size] += len(pixels)
            return {view: made_up(values) for view, values in features.items()}

        monkeypatch.setattr(Extractor, "__call__", call)
        return seen

    return arrange


def kept(result):
    return {branch.backbone.partition(".")[0] for branch in result.branches}


def test_a_rival_that_is_clearly_behind_sees_only_a_sample(digits, costly_rival):
    torch.manual_seed(0)
    seen = costly_rival(torch.randn_like)
    images, labels = some_digits(digits, *[20] * 5)
    labels[::20] = np.roll(labels[::20], 1)  # So that no head is flawless.
    result = th.fit(images, labels, backbones=[FOUNDATION, CHEAP])
    assert set(seen.values()) == {20}
    assert "hybrid_vit_micro_24" not in kept(result)


def test_no_rival_runs_once_the_answers_are_flawless(digits, costly_rival):
    seen = costly_rival(torch.clone)
    result = th.fit(*some_digits(digits, 15, 15), backbones=[CHEAP, FOUNDATION])
    assert not seen
    assert result.val_accuracy == 1


def test_a_rival_that_stays_in_sees_each_image_once(digits, costly_rival):
    seen = costly_rival(torch.clone)
    labels = np.random.RandomState(0).permutation(60) % 2
    result = th.fit(digits[0][:60], labels, backbones=[CHEAP, FOUNDATION])
    assert set(seen.values()) == {60}
    assert result.scores["cross-validation"].interval[0] < 0.5


def test_a_budget_and_small_grey_images_fetch_nothing_new(digits, monkeypatch):
    asked = []

    def refuse(name):
        asked.append(name)
        raise th.HybridsError("There is no network.")

    monkeypatch.setattr(backbones, "open_hub_backbone", refuse)
    images, labels = some_digits(digits, 4, 4)
    th.fit(images, labels)
    assert not asked
    with pytest.warns(UserWarning, match="could not be had"):
        th.fit(images, labels, in_chans=3, max_parameters=100_000)
    assert asked == ["resnet18.a1_in1k"]


@pytest.mark.large
def test_a_head_on_dinov2_reloads_in_timm(digits, need_hub, tmp_path):
    name = "vit_small_patch14_dinov2.lvd142m"
    need_hub(f"timm/{name}")
    images, labels = some_digits(digits, 3, 3)
    result = th.fit(images, labels, backbones=[name])
    assert name.partition(".")[0] in kept(result)
    folder = result.save(tmp_path / "model")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    with torch.no_grad():
        stock = model(torch.from_numpy(images[:1, None]) / 255).softmax(1).numpy()
    assert stock == pytest.approx(th.predict(folder, images[:1]).probabilities, abs=1e-3)


@pytest.mark.parametrize(("labels_a_class", "groups"), [(3, 180), (4, 2), large(4, 3), large(4, 5)])
def test_probabilities_are_honest_with_few_labels_or_groups(labels_a_class, groups):
    def blobs(each, seed):
        centres = torch.randn(60, 1, 6, 6, generator=torch.Generator().manual_seed(0))
        noise = torch.randn(60 * each, 1, 6, 6, generator=torch.Generator().manual_seed(seed))
        grids = centres.repeat_interleave(each, 0) + 1.2 * noise
        images = torch.nn.functional.interpolate(grids, size=24, mode="bicubic")
        return (3 * images).sigmoid()[:, 0].numpy(), np.arange(60).repeat(each)

    images, labels = blobs(labels_a_class, seed=1)
    model = th.fit(images, labels, groups=np.arange(len(labels)) % groups).model
    found = th.predict(model, *blobs(6, seed=2))
    assert found.probabilities.max(1).mean() == pytest.approx(found.accuracy, abs=0.1)
