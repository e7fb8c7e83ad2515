import json
import warnings

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import NANOS, quick_for
from shift import SHIFTS
from sklearn.datasets import load_sample_images

from timm_hybrids import HybridsError, check
from timm_hybrids.data.preprocess import decode
from timm_hybrids.weights.registry import GREY_24, RECORDS


@pytest.fixture(scope="module")
def images(fashion):
    return decode(fashion, range(60_000, 62_560), GREY_24)


def causes(report):
    return {finding.partition(":")[0] for finding in report.findings}


@pytest.mark.parametrize("name", quick_for("hybrid_vit_nano_24"))
def test_shifts_are_found_and_named(name, images):
    model = timm.create_model(name, pretrained=True)
    assert sum(check(model, batch / 255).shifted for batch in images.split(128)) <= 1
    named = {
        "inversion": "polarity",
        "noise": "noise",
        "blur": "blur",
        "rotation 90°": "orientation",
        "half contrast": "contrast",
    }
    for shift, cause in named.items():
        report = check(model, SHIFTS[shift](images[:64]) / 255)
        assert report.shifted is True and report.p_value < 0.01 and cause in causes(report), (
            shift,
            report,
        )
    assert model.training and model(torch.zeros(2, 1, 24, 24)).requires_grad


def test_the_false_alarm_rate_is_a_setting(images):
    model = timm.create_model("edgevit_nano_24", pretrained=True)
    assert any(
        check(model, batch, false_alarm_rate=0.9).shifted for batch in images[:640].split(64)
    )
    with pytest.raises(HybridsError, match="between 0 and 1"):
        check(model, images, false_alarm_rate=5)


@pytest.mark.parametrize(
    "scale",
    [lambda x: x * 255, lambda x: x * 2 - 1, lambda x: x / 255],
    ids=["255", "normalised", "twice"],
)
@pytest.mark.filterwarnings("ignore:.*nearly black")
def test_wrong_ranges(scale, images):
    report = check("ceit_nano_24", scale(images[:32] / 255))
    assert report.shifted is True and "range" in causes(report)


def test_what_cannot_be_measured_is_never_no_shift(images):
    changed = timm.create_model("edgevit_nano_24", pretrained=True)
    changed.norm.bias.data += 0.1
    vit = timm.create_model("test_vit")
    for model, batch in [
        ("ceit_nano_24", images[:5]),
        (vit, images[:32]),
        (timm.create_model("ceit_nano_24"), images[:32]),
    ]:
        report = check(model, batch)
        assert (
            report.shifted is None
            and "untested" in causes(report)
            and "No shift" not in str(report)
        )
    assert check(changed, images[:64]).method == "batch-norm"


def test_the_batch_norm_heuristic(resnet18, images):
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    crops = torch.cat(
        [
            photos[..., top : top + 300, left : left + 300]
            for top in (0, 120)
            for left in range(0, 340, 80)
        ]
    )
    near, far = check(resnet18, crops), check(resnet18, images[:20])
    assert (near.shifted, causes(near)) == (None, {"heuristic"})
    assert (far.shifted, causes(far)) == (True, {"heuristic", "channels", "scale", "domain"})


def test_grey_images_are_no_proven_mismatch_for_a_model_of_unknown_domain(images):
    report = check(timm.create_model("ceit_nano_24", in_chans=3), images[:32])
    assert any("if ceit_nano_24 learnt from colour" in finding for finding in report.findings)


def test_references_hold_statistics_and_no_image():
    for name in NANOS:
        stored = safetensors.torch.load_file(
            RECORDS[f"{name}.fashion_mnist"].folder / "reference.safetensors"
        )
        batch = [
            tensor for key, tensor in stored.items() if "/" not in key and key != "learnt hashes"
        ]
        assert len(batch) == 17 and {tensor.shape for tensor in batch} == {(1000,)}
        assert all(torch.equal(tensor, tensor.sort().values) for tensor in batch)
        assert all(tensor.ndim < 2 or max(tensor.shape) <= 384 for tensor in stored.values())
        assert sum(tensor.nbytes for tensor in stored.values()) < 300_000


def test_the_commands(images, tmp_path, cli):
    np.save(tmp_path / "clean.npy", images[:200])
    np.save(tmp_path / "inverted.npy", 255 - images[:200])
    model = "edgevit_nano_24"
    assert cli("check", model, tmp_path / "clean.npy", "--fail-on-shift").status == 0
    assert cli("check", model, tmp_path / "inverted.npy").status == 0
    outcome = cli(
        "check",
        model,
        tmp_path / "inverted.npy",
        "--fail-on-shift",
        "--json",
        "--plot",
        tmp_path / "a.png",
    )
    assert (
        outcome.status == 1
        and json.loads(outcome.out)["shifted"]
        and (tmp_path / "a.png").stat().st_size
    )
    with warnings.catch_warnings(action="always"):
        assert "polarity" in cli("predict", model, tmp_path / "inverted.npy").err
        assert cli("predict", model, tmp_path / "clean.npy").err == ""
