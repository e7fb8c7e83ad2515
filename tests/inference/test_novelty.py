"""Flags for single images, and the reference behind them."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import NANOS, scrambled

from timm_hybrids import HybridsError, adapt, check, contract, optimize, predict
from timm_hybrids.contracts import Tap
from timm_hybrids.data.corruptions import noise
from timm_hybrids.data.preprocess import decode
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.features.images import DecodedImages
from timm_hybrids.inference.hooked import Hooked
from timm_hybrids.inference.shift.density import fit_density
from timm_hybrids.inference.shift.novelty import Novelty
from timm_hybrids.inference.shift.reference import (
    FoldModel,
    looking_with,
    make_reference,
    reference_for_model,
)
from timm_hybrids.models.outputs import HEAD_INPUT
from timm_hybrids.weights.provenance import origin_of, stamp
from timm_hybrids.weights.registry import GREY_24

pytestmark = pytest.mark.filterwarnings("ignore:.*(blank|nearly black)")
FRAMES = torch.arange(0, 256, 15).byte().view(-1, 1, 1, 1).expand(-1, 1, 24, 24)


@pytest.fixture(scope="module")
def clothes(fashion):
    return decode(fashion, range(60_000, 60_800), GREY_24)


def referenced(images, groups=None, model=None, **rows):
    """A small model that has learnt nothing, so that every image is new to it, with a reference."""
    model = model or timm.create_model("plain_cnn_24").eval()
    data = as_dataset(images, groups=groups)
    if "learnt" in rows:
        decoded = DecodedImages(data, np.arange(120), GREY_24)
        reference = make_reference(decoded, looking_with(model, decoded), has_classes=True, **rows)
    else:
        reference = reference_for_model(model, data, GREY_24, **rows)
    stamp(model, replace(contract(model), status="trained"), reference)
    return model


@pytest.mark.parametrize("name", NANOS)
def test_the_shipped_classifiers_flag_what_is_not_clothes(name, clothes, digits):
    model, some = timm.create_model(name, pretrained=True), clothes[:60]

    def flagged(images):
        return predict(model, images, false_alarm_rate=0.05).unfamiliar.mean()

    assert 0.025 < flagged(clothes[:600]) < 0.08
    assert flagged(FRAMES) == 1 and flagged(255 - some) >= 0.95 and flagged(digits[0][:60]) >= 0.85
    assert flagged(noise(some, 0.1, torch.Generator().manual_seed(0))) >= 0.7


def test_check_finds_and_names_a_few_odd_images(clothes):
    batch = clothes[:64].clone()
    batch[[5, 20, 41]] = 255 - batch[[5, 20, 41]]
    report = check("edgevit_nano_24", batch)
    assert report.shifted and [line.partition(":")[0] for line in report.findings] == ["unfamiliar"]
    assert set(report.unfamiliar[:3]) == {"5", "20", "41"} and len(repr(report)) < 120
    one = check("edgevit_nano_24", batch[5:6])
    assert one.shifted is True and one.unfamiliar == ("0",)
    assert check("edgevit_nano_24", batch[:1]).shifted is None


@pytest.mark.parametrize("name", [*NANOS, "adapter", "test_efficientnet", "test_vit"])
def test_an_optimized_model_gives_the_same_levels(name):
    model = (
        adapt(timm.create_model("test_resnet"), 3) if name == "adapter" else timm.create_model(name)
    )
    model, known = scrambled(model), contract(model).preprocessing
    names = Hooked(model, known.input_size).novelty_layers()
    images = torch.rand(3, *known.input_size)
    assert len(names) >= 4 and names[-1] == HEAD_INPUT
    plain, fast = (
        Hooked(one, known.input_size).forward_outputs(images, names).layers
        for one in (model, optimize(model))
    )
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=1e-3)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_bfloat16_and_compiled_models_flag_alike(clothes):
    model = timm.create_model("ceit_nano_24", pretrained=True).eval()
    expected = predict(model, clothes[:32]).novelty
    assert predict(optimize(model, precision="bf16"), clothes[:32]).novelty == pytest.approx(
        expected, abs=0.25
    )
    model.compile(backend=lambda *_: pytest.fail("A compiled graph would ignore the hooks."))
    assert predict(model, clothes[:32]).novelty == pytest.approx(expected)


@pytest.mark.parametrize("way", ["frozen", "held out", "folds", "all new"])
def test_the_rate_means_what_it_says(way, clothes):
    shares = []
    for seed in range(4):
        images, rows = clothes[np.random.RandomState(seed).permutation(800)], np.arange(120)
        model = timm.create_model("plain_cnn_24").eval()
        arguments = {
            "frozen": {"learnt": rows, "frozen": True},
            "held out": {"learnt": rows[:60], "held_out": rows[60:]},
            "folds": {
                "learnt": rows,
                "folds": [FoldModel(copy.deepcopy(model), rows[fold::5]) for fold in range(3)],
            },
            "all new": {"held_out": rows},
        }[way]
        found = predict(
            referenced(images, model=model, **arguments), images[120:], false_alarm_rate=0.1
        )
        assert found.false_alarm_rate == 0.1 and predict(model, FRAMES).unfamiliar.all()
        shares.append(found.unfamiliar.mean())
    assert 0.05 < np.mean(shares) < 0.15


def test_few_images_or_groups_say_which_rate_holds(clothes):
    found = predict(referenced(clothes, held_out=np.arange(24)), clothes[100:110])
    assert found.false_alarm_rate == 1 / 25 and "4%" in found.note and "4%" in repr(found)
    grouped = referenced(clothes, np.arange(800) // 5, held_out=np.arange(95))
    assert predict(grouped, clothes[100:110]).false_alarm_rate == 1 / 20


@pytest.mark.parametrize(
    "rows", [[0], [0, 1], list(range(15)), [0, 1] * 20], ids=["1", "2", "15", "copies"]
)
def test_a_handful_of_images_leaves_no_features(rows, clothes):
    with pytest.warns(UserWarning, match="needs 16 independent images"):
        model = referenced(clothes[rows], held_out=np.arange(len(rows)))
    assert all(tensor.shape == (len(set(rows)),) for tensor in origin_of(model).reference.values())
    with warnings.catch_warnings(action="ignore"):
        assert predict(model, clothes[:3]).unfamiliar is None


@pytest.mark.parametrize("count", [16, 40, 200])
def test_no_stored_direction_is_one_images(count):
    features = torch.randn(count, 300) * 0.8 ** torch.arange(300.0).clamp(max=10)
    features[0] = 30 * torch.randn(300)
    density = fit_density(features, torch.full((count,), -1))
    assert density.directions.shape[1] <= count // 4 and not density.centres.any()
    outlier = (features[0] - density.mean) / density.scale
    assert (outlier @ density.directions.float()).square().sum() < 0.3 * outlier.square().sum()
    for stored, trace in ((density.mean, features[0]), (density.scale, features[0].abs())):
        assert np.corrcoef(stored, trace)[0, 1] < 0.3


def test_a_class_of_few_images_has_no_centre(clothes):
    model = timm.create_model("edgevit_nano_24", pretrained=True)
    labels = predict(model, clothes[:300]).labels
    rows = np.concatenate(
        [np.flatnonzero(labels == "Trouser")[:20], np.flatnonzero(labels == "Sneaker")[:4]]
    )
    novelty = Novelty.stored_in(
        reference_for_model(model, as_dataset(clothes), GREY_24, held_out=rows)
    )
    assert all(density.centres.any(1).sum() == 1 for density in novelty.densities.values())


def test_format_1_keeps_its_batch_test_and_gets_a_hint(digits):
    folder = Path(__file__).parents[1] / "fixtures/format1"
    with pytest.warns(UserWarning, match="reference=images"):
        found = predict(folder, digits[0][:40])
    assert (
        found.unfamiliar
        is found.novelty
        is found.false_alarm_rate
        is found.predictions[0].novelty
        is None
    )
    report = check(folder, 255 - digits[0][:40])
    assert (report.shifted, report.method, report.unfamiliar) == (True, "reference", None)


def test_a_damaged_reference_is_named(clothes):
    model = timm.create_model("edgevit_nano_24", pretrained=True)
    origin = origin_of(model)
    renamed = {
        key.replace("stages.0", "stages.9"): value for key, value in origin.reference.items()
    }
    for reference in (
        renamed,
        {key: value for key, value in origin.reference.items() if key != "novelty/unit"},
    ):
        stamp(model, origin.contract, reference)
        with pytest.raises(HybridsError, match="reference"):
            predict(model, clothes[:2])


def test_no_subject_is_a_shift_for_general_features(clothes):
    model = timm.create_model("edgevit_nano_24", pretrained=True, num_classes=0)
    stamp(model, replace(contract(model), embedding=(Tap(1, 2),)))
    report = check(model, 255 - clothes[:32, :, ::3, ::3])
    assert (
        report.shifted is None and len(report.findings) == 1 and "any subject" in report.findings[0]
    )
    colour = torch.cat([clothes[:32], clothes[32:64], clothes[64:96]], 1)
    assert check(model, colour).findings[0].startswith("channels")
