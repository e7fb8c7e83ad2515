"""When `fit` asks the Hub for a backbone, and what it does without an answer."""

import pytest
from helpers import python_with_own_hub

SCRIPT = """
import os, shutil, sys, time
from servers import hub_server

repos, faults, requests, connections = {}, {}, [], []
network_events = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, _: event in network_events and connections.append(event))
sleep = time.sleep
time.sleep = lambda seconds: None if seconds >= 1 else sleep(seconds)  # Retries need not wait.

with hub_server(repos, faults, requests) as address:
    os.environ["HF_ENDPOINT"] = address
    import pytest, safetensors.torch, timm, timm_hybrids as th
    from huggingface_hub import constants
    from sklearn.datasets import load_digits
    from timm_hybrids.data.spec import ImageSpec
    from timm_hybrids.hub.backbones import HUB_BACKBONES, open_backbone, open_backbones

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

    def opened(channels=3, side=24, **options):
        spec = ImageSpec(channels, (side, side), None, "8-bit", "white")
        backbones = open_backbones(None, spec, {}, **options).opened
        return [backbone.contract.architecture for backbone in backbones]

    ALONE, BOTH = ["hybrid_vit_micro_24"], ["hybrid_vit_micro_24", "resnet18"]
    RESNET = "resnet18.a1_in1k"
    weights = safetensors.torch.save(timm.create_model("resnet18").state_dict())
    repos[f"timm/{RESNET}"] = {"private": False, "files": {"model.safetensors": weights}}

    constants.HF_HUB_OFFLINE = True
    with pytest.warns(UserWarning, match="could not be had .HF_HUB_OFFLINE is set"):
        assert opened() == ALONE
    constants.HF_HUB_OFFLINE = False

    # A Hub that stays unavailable is given up soon, and is not asked for the other backbones.
    constants.HF_HUB_ETAG_TIMEOUT = 0.5
    requests.clear()
    for fault in (503, "drop", "stall", 0.9):
        faults["model.safetensors"] = fault
        start = time.monotonic()
        with pytest.warns(UserWarning, match="dinov2.* could not be had"):
            assert opened(from_hub=list(HUB_BACKBONES)) == ALONE
        assert time.monotonic() - start < 10
    assert not any("dinov2" in path for path in requests)

    # A busy Hub is asked again, and a slow one is waited for as long as the client's setting says.
    constants.HF_HUB_ETAG_TIMEOUT = 30
    for passing_faults in ([503], [429, 429], [0.9]):
        shutil.rmtree("hf", ignore_errors=True)
        faults["model.safetensors"] = passing_faults
        assert opened() == BOTH and not passing_faults
    assert all(HUB_BACKBONES[RESNET] in path for path in requests if RESNET in path)

    # A backbone that the Hub lacks does not cost the others.
    with pytest.warns(UserWarning, match="efficientnet.* only the other backbones"):
        assert opened(from_hub=["efficientnet_b0.ra_in1k", RESNET]) == BOTH

    connections.clear()
    assert opened() == BOTH and opened(1, 33) == BOTH
    assert opened(1, 32) == ALONE and opened(from_hub=[]) == ALONE
    assert open_backbone(RESNET).contract.revision == HUB_BACKBONES[RESNET]
    assert not connections
"""


@pytest.mark.slow
def test_only_colour_or_larger_images_ask_the_hub_and_need_no_answer(tmp_path):
    done = python_with_own_hub(SCRIPT, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
