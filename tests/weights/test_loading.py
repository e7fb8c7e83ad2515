import argparse
import io
import zipfile
from dataclasses import replace
from pathlib import Path

import cases
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import NANOS, same_weights, scrambled
from servers import file_server
from torch.testing import assert_close

import timm_hybrids
from timm_hybrids import HybridsError
from timm_hybrids.weights.registry import RECORDS

NAME = "hybrid_vit_lab_24"
X = torch.zeros(1)


def from_file(name, stored, path, overlay=(), **kwargs):
    torch.save(stored, path / "weights.pth")
    overlay = {"file": str(path / "weights.pth"), **dict(overlay)}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **kwargs)


@pytest.mark.parametrize("overlay", [{}, {"num_classes": -1}])
def test_a_new_head_does_not_turn_strictness_off(tmp_path, overlay):
    state = timm.create_model(NAME).state_dict()
    partial = {key: value for key, value in state.items() if key != "norm.bias"}
    for stored, named in [
        ({}, "no state dict"),
        (partial, "missing: norm.bias"),
        (state | {"x": X}, "left over: x"),
    ]:
        with pytest.raises(HybridsError, match=named):
            from_file(NAME, stored, tmp_path, overlay, num_classes=3)
    headless = {key: value for key, value in state.items() if not key.startswith("head")}
    model = from_file(NAME, headless, tmp_path, overlay, num_classes=3)
    assert torch.equal(model.pos_embed, state["pos_embed"])
    assert timm_hybrids.contract(model).status == "new-head"


def test_an_unknown_key_in_a_published_layout(tmp_path):
    with pytest.raises(HybridsError, match="unknown keys: blocks1.0.gamma"):
        from_file("edgevit_xxs", cases.tensors("edgevit_xxs") | {"blocks1.0.gamma": X}, tmp_path)


@pytest.mark.parametrize("name", ["edgevit_xxs", "ceit_tiny_patch16_224"])
def test_checkpoint_path_takes_published_layouts(name, tmp_path):
    torch.save({"model": cases.tensors(name)}, tmp_path / "weights.pth")
    assert (
        cases.error(timm.create_model(name, checkpoint_path=tmp_path / "weights.pth"), name) < 1e-4
    )


@pytest.mark.parametrize("kwargs", [{}, {"num_classes": 10}])
def test_a_trained_head_survives_a_cfg_of_1000_classes(tmp_path, kwargs):
    source = timm.create_model("edgevit_xxs", num_classes=10)
    model = from_file("edgevit_xxs", source.state_dict(), tmp_path, **kwargs)
    assert same_weights(model, source)
    contract = timm_hybrids.contract(model)
    assert contract.tag is None
    assert contract.metrics == ()
    assert contract.license == "unknown"
    assert contract.labels is None


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("ceit_nano_24", {"img_size": 32}),
        ("edgevit_nano_24", {}),
        (NAME, {"img_size": 40}),
        ("plain_cnn_24", {}),
    ],
)
def test_architecture_classes_channels_and_size_come_from_the_file(name, args, tmp_path):
    source = scrambled(timm.create_model(name, num_classes=7, in_chans=3, **args))
    safetensors.torch.save_file(source.state_dict(), tmp_path / "weights.safetensors")
    model = timm_hybrids.load_checkpoint(tmp_path / "weights.safetensors")
    assert same_weights(model, source) and not model.training
    assert timm_hybrids.contract(model).preprocessing.input_size == (
        3,
        *[args.get("img_size", 24)] * 2,
    )


def test_a_grid_that_is_no_square_needs_its_size(tmp_path):
    source = timm.create_model(NAME, img_size=(24, 32))
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    with pytest.raises(HybridsError, match="--img-size"):
        timm_hybrids.load_checkpoint(tmp_path / "weights.pth")
    assert same_weights(
        timm_hybrids.load_checkpoint(tmp_path / "weights.pth", img_size=(24, 32)), source
    )


def test_plain_weights_unless_ema_is_asked_for(tmp_path):
    plain = timm.create_model(NAME)
    ema = timm.create_model(NAME)
    stored = {"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}
    assert same_weights(from_file(NAME, stored, tmp_path), plain)
    for wanted, source, note in [(False, plain, "plain"), (True, ema, "'s EMA")]:
        model = timm_hybrids.load_checkpoint(tmp_path / "weights.pth", ema=wanted)
        assert same_weights(model, source) and note in timm_hybrids.contract(model).notes[-1]
    torch.save({"state_dict": plain.state_dict()}, tmp_path / "weights.pth")
    with pytest.raises(HybridsError, match="no EMA"):
        timm_hybrids.load_checkpoint(tmp_path / "weights.pth", ema=True)


def _archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("ceit_tiny.pth", b"x")
    return buffer.getvalue()


def _cut_short():
    buffer = io.BytesIO()
    torch.save({"weight": torch.zeros(999)}, buffer)
    return buffer.getvalue()[:900]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>Quota exceeded", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (_archive(), "zip archive of ceit_tiny.pth"),
        (_cut_short(), "cut short"),
        (b"just some words", "no checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_says_what_the_file_is(content, named, tmp_path, cli):
    (tmp_path / "weights.pth").write_bytes(content)
    message = cli.refuses("convert", tmp_path / "weights.pth", "--out", tmp_path / "out")
    assert named in message and "weights_only" not in message
    assert [path.name for path in tmp_path.iterdir()] == ["weights.pth"]


class _Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_never_runs(tmp_path):
    with pytest.raises(HybridsError, match="could run code"):
        from_file(
            NAME,
            {"model": timm.create_model(NAME).state_dict(), "x": _Payload(tmp_path / "ran")},
            tmp_path,
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("wrapper", ["state_dict", "model", "model_state_dict", None])
@pytest.mark.parametrize("prefix", ["", "module._orig_mod.", "_orig_mod.module.", "model."])
def test_wrappers_prefixes_and_half_precision(wrapper, prefix, tmp_path):
    source = timm.create_model(NAME).half()
    state = {prefix + key: value for key, value in source.state_dict().items()}
    extras = {
        "args": argparse.Namespace(out=Path("runs")),
        "best": np.float32(0.9),
        "steps": np.arange(3),
    }
    model = from_file(NAME, {wrapper: state, **extras} if wrapper else state, tmp_path)
    assert model.pos_embed.dtype == torch.float32 and same_weights(model, source.float())


def test_nan_weights_are_refused_on_every_route(tmp_path):
    model = timm.create_model(NAME)
    model.norm.bias.data[0] = torch.nan
    with pytest.raises(HybridsError, match="norm.bias"):
        from_file(NAME, model.state_dict(), tmp_path)
    with pytest.raises(HybridsError, match="norm.bias"):
        timm.create_model(NAME, checkpoint_path=tmp_path / "weights.pth")
    with pytest.raises(HybridsError, match="norm.bias"):
        timm_hybrids.save(model, tmp_path / "out")


def test_pretrained_never_gives_random_weights():
    with pytest.raises(RuntimeError, match="No pretrained weights"):
        timm.create_model(NAME, pretrained=True)
    with pytest.raises(HybridsError, match=r"drive\.google\.com.*convert FILE --install"):
        timm.create_model("ceit_tiny_patch16_224", pretrained=True)


@pytest.mark.parametrize("name", ["ceit_tiny_patch16_224", "easycv_edgevit_xs"])
def test_install_serves_pretrained(name, tmp_path, cli):
    architecture = cases.case(name)["model"]
    cli.json("convert", cases.publish(name, tmp_path / "weights.pth"), "--install")
    assert {row["model"]: row["availability"] for row in cli.json("list")}[
        architecture
    ] == "installed"
    model = timm.create_model(architecture, pretrained=True)
    assert cases.error(model, name) < 1e-4
    contract = timm_hybrids.contract(model)
    assert (contract.labels[0], contract.metrics[0].origin) == ("tench, Tinca tinca", "reported")


def test_install_refuses_other_weights(tmp_path, cli):
    file = cases.publish("birder_edgevit_xxs", tmp_path / "weights.pth")
    assert "use --out" in cli.refuses("convert", file, "--install")


def test_downloads_have_their_own_cache_entries(tmp_path, monkeypatch):
    served = tmp_path / "served"
    states = {"xs": cases.tensors("easycv_edgevit_xs")}
    states["xxs"] = cases.as_easycv("edgevit_xxs")
    for size in ("xs", "xxs", "s"):
        (served / size).mkdir(parents=True)
        (served / size / "best.pth").write_text("<html>denied</html>")
    for size, state in states.items():
        torch.save(
            {"meta": {"top1": np.float64(1)}, "state_dict": state}, served / size / "best.pth"
        )

    with file_server(served) as address:

        def load(size):
            name = f"edgevit_{size}.easycv_in1k"
            url = f"{address}/{size}/best.pth"
            monkeypatch.setitem(RECORDS, name, replace(RECORDS[name], url=url))
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"url": url})

        assert timm_hybrids.contract(load("xs")).tag == "easycv_in1k"
        load("xxs")
        with pytest.raises(HybridsError, match="HTML.*convert FILE --install"):
            load("s")
    assert cases.error(load("xs"), "easycv_edgevit_xs") < 1e-4
    assert cases.error(load("xxs"), "edgevit_xxs") < 1e-4
    with pytest.raises(
        HybridsError, match=r"Could not download.* http://pai-vision\S+/edges/\S+\.pth .*--install"
    ):
        load("s")
    assert len(list((tmp_path / "store/downloads").iterdir())) == 2


@pytest.mark.parametrize("name", NANOS)
def test_overrides_adapt_the_weights_and_the_contract(name):
    source = timm.create_model(name, pretrained=True).eval()
    with pytest.warns(timm_hybrids.DomainShiftWarning, match="channels"):
        rgb = timm.create_model(name, pretrained=True, in_chans=3).eval()
    x = torch.randn(2, 1, 24, 24)
    assert_close(rgb(x.expand(-1, 3, -1, -1)), source(x), atol=1e-4, rtol=0)
    assert timm_hybrids.contract(rgb).metrics == ()
    resized = timm.create_model(name, pretrained=True, img_size=(32, 20), num_classes=4)
    assert (
        resized(torch.randn(2, 1, 32, 20)).shape == (2, 4)
        and "label_names" not in resized.pretrained_cfg
    )
    features = timm.create_model(name, pretrained=True, features_only=True).eval()
    assert_close(features(x)[-1], source.forward_intermediates(x)[1][-1])
