"""A failing Hub never changes what is loaded."""

from helpers import python_with_own_hub

SCRIPT = """
import contextlib, io, os, pathlib, shutil, time
from servers import hub_server

time.sleep = lambda seconds: None  # Retries need not wait.
repos, faults = {}, {}
with hub_server(repos, faults) as address:
    os.environ["HF_ENDPOINT"] = address
    import huggingface_hub, pytest, safetensors.torch, timm, timm_hybrids as th
    from helpers import is_older, same_weights, scrambled
    from timm_hybrids.cli.main import main
    from timm_hybrids.hub.resolve import open_model
    from timm_hybrids.weights.provenance import origin_of

    th.save("ceit_nano_24", "out", push="lab/net")
    for name in ("contract.json", "reference.safetensors", "model.safetensors"):
        for fault in (429, 503, "cut", "drop"):
            shutil.rmtree("hf", ignore_errors=True)
            faults[name] = fault
            words = str(fault) if isinstance(fault, int) else "lab/net"
            with pytest.raises(th.HybridsError, match=words):
                timm.create_model("hf-hub:lab/net", pretrained=True)
            faults.clear()
    whole = origin_of(open_model("hf-hub:lab/net"))
    assert whole.contract.metrics and whole.reference

    th.save(scrambled(timm.create_model("plain_cnn_24")), "bare", push="lab/bare")
    open_model("hf-hub:lab/bare")
    # An older client does not turn to its cache when a connection drops; that gives an error.
    for fault in [503] if is_older("huggingface_hub", "2.8") else [503, "drop"]:
        faults.update(dict.fromkeys(repos["lab/net"]["files"], fault))
        assert th.contract(open_model("hf-hub:lab/net")) == whole.contract
        assert origin_of(open_model("hf-hub:lab/bare")).reference is None
    faults.clear()

    other = timm.create_model("ceit_nano_24")
    tensors = {key: value.contiguous() for key, value in other.state_dict().items()}
    repos["lab/net"]["files"]["other.safetensors"] = safetensors.torch.save(tensors)
    overlay = {"hf_hub_filename": "other.safetensors"}
    chosen = open_model("hf-hub:lab/net", pretrained_cfg_overlay=overlay)
    assert same_weights(chosen, other) and not th.contract(chosen).metrics

    faults["create"] = 400
    with pytest.raises(th.HybridsError, match="is saved.*400 .Out of quota"):
        th.save(other, "refused", push="lab/more")

    def refused_early(repo, words):
        with pytest.raises(th.HybridsError, match=f"Cannot push to {repo}: .*{words}"):
            th.save(other, "early", push=repo)
        for command in ("fit", "probe --model absent", "convert"):
            with contextlib.redirect_stderr(io.StringIO()) as said:
                assert main([*command.split(), "absent", "--out", "early", "--push", repo]) == 2
            assert words in said.getvalue() and not os.path.exists("early")

    repos["lab/open"] = {"private": False, "files": {}}
    refused_early("net", "already holds")
    refused_early("lab/open", "is public")
    refused_early("lab/a/b", "namespace")
    faults["whoami-v2"] = 401
    refused_early("lab/new", "hf auth login")
    faults.clear()
    os.environ["HF_TOKEN"] = "hf_read"
    refused_early("lab/new", "only read")
    del os.environ["HF_TOKEN"]
    refused_early("lab/new", "not logged in")
    assert "lab/new" not in repos
"""


def test_failures_of_the_hub(tmp_path):
    done = python_with_own_hub(SCRIPT, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
