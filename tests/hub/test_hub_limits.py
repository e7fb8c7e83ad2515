"""A push with the least rights that suffice, and no request that waits without limit."""

import socket

import pytest
import timm
import torch
from helpers import python_with_own_hub, same_weights
from servers import file_server

from timm_hybrids import HybridsError
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.weights import fetch

SCRIPT = """
import os, pathlib, time
from servers import hub_server

time.sleep = lambda seconds: None  # Retries need not wait.
repos, faults = {"lab/net": {"private": True, "files": {}}}, {}
with hub_server(repos, faults) as address:
    os.environ["HF_ENDPOINT"] = address
    import huggingface_hub, pytest, timm_hybrids as th
    from timm_hybrids.hub.push import check_push, upload

    os.environ["HF_TOKEN"] = "hf_one_repo"
    folder = th.save("ceit_nano_24", "out", push="lab/net")
    assert "model.safetensors" in repos["lab/net"]["files"]
    with pytest.raises(th.HybridsError, match="already holds"):
        upload(folder, "lab/net")
    with pytest.raises(th.HybridsError, match="403.*hf auth login"):
        upload(folder, "lab/other")
    repos["lab/open"] = {"private": False, "files": {}}
    with pytest.raises(th.HybridsError, match="is public"):
        upload(folder, "lab/open")
    assert not repos["lab/open"]["files"]

    os.environ["HF_TOKEN"] = "hf_write"
    huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT = 0.2
    hooks = list(huggingface_hub.get_session().event_hooks["request"])
    for endpoint in ("whoami-v2", "net"):
        faults[endpoint] = ["stall"]
        with pytest.raises(th.HybridsError, match="Cannot push.*timed out"):
            check_push("lab/net", private=True, force=True)
    # "main" ends the addresses of both the announcement of the files and their commit.
    repos["lab/net"]["files"].clear()
    for stalled in ({"create": ["stall"]}, {"validate-yaml": ["stall"]}, {"main": [None, "stall"]}):
        faults.update(stalled)
        with pytest.raises(th.HybridsError, match="is saved.*timed out"):
            upload(folder, "lab/net", force=True)
    assert huggingface_hub.get_session().event_hooks["request"] == hooks
"""


def test_a_token_for_one_repository_pushes_and_a_silent_hub_is_given_up(tmp_path):
    done = python_with_own_hub(SCRIPT, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


def test_weights_that_timm_has_at_a_url_are_not_waited_for_without_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    model = timm.create_model("test_resnet")
    torch.save(model.state_dict(), tmp_path / "net.pth")

    def open_from(address):
        source = {"url": f"{address}/net.pth", "hf_hub_id": None}
        return open_model("test_resnet", pretrained_cfg_overlay=source)

    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setattr(fetch, "SECONDS_OF_SILENCE", 0.2)
        with pytest.raises(HybridsError, match="timed out"):
            open_from(f"http://127.0.0.1:{silent.getsockname()[1]}")
    with file_server(tmp_path) as address:
        assert same_weights(open_from(address), model)
