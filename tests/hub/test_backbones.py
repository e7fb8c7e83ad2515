"""When `fit` asks the Hub for a backbone, and what it does without an answer."""

from helpers import python_with_own_hub

SCRIPT = """
import os, sys, time
from servers import hub_server

repos, faults, connections = {}, {}, []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and connections.append(event))
with hub_server(repos, faults) as address:
    os.environ["HF_ENDPOINT"] = address
    import pytest, safetensors.torch, timm, timm_hybrids as th
    from sklearn.datasets import load_digits
    from timm_hybrids.data.spec import ImageSpec
    from timm_hybrids.hub import backbones

    digits = load_digits(n_class=2)
    grey, labels = digits.images[:4] / 16, digits.target[:4]
    colour = grey[..., None] * [1, 0.5, 0.2]
    connections.clear()
    th.fit(grey, labels)
    th.fit(colour, labels, backbones=["edgevit_nano_24"])
    assert not connections

    with pytest.warns(UserWarning, match="resnet18.a1_in1k could not be had"):
        result = th.fit(colour, labels)
    card = (result.save("out") / "README.md").read_text(encoding="utf-8")
    assert connections and "could not be had" in result.reason and "could not be had" in card
    assert not any("resnet" in branch.backbone for branch in result.branches)

    def opened(channels=3, side=24):
        found = backbones.open_backbones(None, ImageSpec(channels, (side, side), None, "8-bit", "white"), {})
        return [backbone.contract.architecture for backbone in found.opened]

    weights = safetensors.torch.save(timm.create_model("resnet18").state_dict())
    repos["timm/resnet18.a1_in1k"] = {"private": False, "files": {"model.safetensors": weights}}
    backbones.SECONDS_TO_ANSWER = 0.5
    for fault in (503, "drop", "stall"):
        faults["model.safetensors"], start = fault, time.monotonic()
        with pytest.warns(UserWarning, match="could not be had"):
            assert opened() == ["hybrid_vit_micro_24"] and time.monotonic() - start < 10
    faults.clear()
    backbones.SECONDS_TO_ANSWER = 30
    assert opened(1, 33) == ["hybrid_vit_micro_24", "resnet18"] and opened(1, 32) == ["hybrid_vit_micro_24"]
    connections.clear()
    assert opened() == ["hybrid_vit_micro_24", "resnet18"] and not connections
"""


def test_only_colour_or_larger_images_ask_the_hub_and_need_no_answer(tmp_path):
    done = python_with_own_hub(SCRIPT, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
