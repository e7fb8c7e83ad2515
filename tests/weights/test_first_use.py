"""The check of ImageNet weights on photographs, when they first arrive."""

import json
import warnings

import cases
import pytest
import timm
import torch

from timm_hybrids.models import first_use
from timm_hybrids.weights.checkpoint import sha256
from timm_hybrids.weights.fetch import required_hub_file, store
from timm_hybrids.weights.folders import Weights
from timm_hybrids.weights.registry import RECORDS


def outcomes(cli):
    return {
        row["model"]: row["verified"] for row in cli.json("list") if row["verified"] is not None
    }


@pytest.mark.parametrize("depth", [18, pytest.param(50, marks=pytest.mark.large)])
def test_grafts_pass_and_scrambled_ones_do_not(depth, need_hub, cli):
    need_hub(f"timm/resnet{depth}.a1_in1k")
    name = f"hybrid_vit_r{depth}_224"
    record = RECORDS[f"{name}.graft_a1_in1k"]
    assert outcomes(cli) == {}
    with warnings.catch_warnings(action="error", category=UserWarning):
        state = timm.create_model(name, pretrained=True).state_dict()
    assert outcomes(cli) == {name: True}
    outcome = json.loads((store() / f"checks/{record.summary.name}.json").read_bytes())
    assert outcome["checksum"] == sha256(required_hub_file(f"timm/{record.graft}"))

    order = torch.randperm(1000)
    head = {key: state[key][order] for key in ("head.weight", "head.bias")}
    blocks = {
        key: torch.randn_like(value) for key, value in state.items() if key.startswith("blocks.")
    }
    for checksum, damage in (("head", head), ("blocks", blocks)):
        weights = Weights(state | damage, record.contract)
        with pytest.warns(UserWarning, match="probably wrong"):
            first_use.check_first_use(record, checksum, lambda _, weights=weights: weights)
    assert outcomes(cli) == {}  # The outcome is now that of another file.


def test_an_installed_file_is_checked_once_and_warns_every_time(tmp_path, cli, monkeypatch):
    installed = cli(
        "convert", cases.publish("easycv_edgevit_xs", tmp_path / "random.pth"), "--install"
    )
    assert "probably wrong" in installed.err
    assert outcomes(cli) == {"edgevit_xs": False} and "FAILED" in cli("list").out
    monkeypatch.delattr(first_use, "_misses")
    with pytest.warns(UserWarning, match="probably wrong"):
        timm.create_model("edgevit_xs", pretrained=True, num_classes=3)
