"""`probe`: one level of one backbone."""

import json

import numpy as np
from helpers import python_with_own_hub, some_digits
from huggingface_hub import ModelCard

from timm_hybrids import contract
from timm_hybrids.training.trials import Trial, cheapest_near_best


def test_the_cheapest_setting_within_one_standard_error():
    trials = [
        Trial(depth=n, cv_accuracy=score, standard_error=0.01, macs=macs, features=1)
        for n, (score, macs) in enumerate([(0.9, 9), (0.895, 3), (0.88, 1)])
    ]
    assert cheapest_near_best(trials) is trials[1]


def test_probe_writes_a_folder_that_reloads_offline(digits, resnet18, tmp_path, cli):
    images, labels = some_digits(digits, 35, 35)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    outcome = cli(
        "probe", tmp_path / "data.npz", "--model", "resnet18.a1_in1k", "--out", tmp_path / "out"
    )
    assert all(
        words in outcome.out for words in ("raw pixels", "usual recipe", "does not beat raw pixels")
    )
    report = json.loads((tmp_path / "out/probe.json").read_text())
    assert report["test_accuracy"] >= 0.9 and report["usual_recipe"]["size"] == 224
    assert {row["invert"] for row in report["candidates"]} == {False, True}
    assert cli.json("predict", tmp_path / "out", tmp_path / "data.npz")["accuracy"] > 0.95
    card = ModelCard.load(tmp_path / "out/README.md").data
    assert (card.base_model, card.license) == ("timm/resnet18.a1_in1k", "unknown")
    assert contract(tmp_path / "out").parent_license == "apache-2.0"
    code = """if True:
        import timm, torch, transformers
        x, model = torch.rand(2, 1, 24, 24), timm.create_model("local-dir:out", pretrained=True).eval()
        wrapped = transformers.AutoModelForImageClassification.from_pretrained("out")
        torch.testing.assert_close(wrapped(x).logits, model(x))
    """
    done = python_with_own_hub(code, tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
