"""An option of saving, converting or building a model is used or refused."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import same_weights

from timm_hybrids import HybridsError, load_checkpoint, save
from timm_hybrids.hub.backbones import listed
from timm_hybrids.hub.choice import ModelChoice
from timm_hybrids.hub.resolve import open_model


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkpoint():
    torch.save(timm.create_model("plain_cnn_24").state_dict(), "net.pth")
    return "net.pth"


@pytest.mark.parametrize(
    ("name", "context", "unused"),
    [
        ("ceit_nano_24", {"i2t": False}, {"stem_chs": 8}),
        ("ceit_nano_24", {"leff": False}, {"leff_kernel": 5}),
        ("hybrid_vit_lab_24", {}, {"backbone_stage": -2}),
        ("hybrid_vit_lab_24", {"backbone": "test_resnet"}, {"stem_widths": (8, 8)}),
        ("hybrid_vit_lab_patch8_24", {}, {"stem_norm": True}),
        ("hybrid_vit_micro_24", {}, {"out_indices": (0, 1)}),
        ("edgevit_nano_24", {}, {"out_indices": (0, 1)}),
        ("edgevit_nano_24", {"pretrained": True}, {"pretrained_strict": False}),
    ],
)
def test_a_constructor_refuses_an_argument_without_effect(name, context, unused):
    timm.create_model(name, **context)
    with pytest.raises(HybridsError, match=next(iter(unused))):
        timm.create_model(name, **context, **unused)


@pytest.mark.parametrize(
    ("name", "args"),
    [("ceit_nano_24", {"i2t": False}), ("hybrid_vit_lab_24", {"backbone": "test_resnet"})],
)
def test_the_arguments_that_a_folder_stores_still_build_the_model(name, args):
    model = timm.create_model(name, **args)
    config = json.loads((save(model, "out") / "config.json").read_bytes())
    timm.create_model(name, **config["model_args"])  # As transformers does.

    config["model_args"]["stem_norm"] = False  # Older releases stored such an argument.
    Path("out/config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="untrained"):
        assert same_weights(open_model("./out"), model)


def test_publishing_needs_a_repository(cli):
    with pytest.raises(HybridsError, match="private=False is for a push"):
        save("ceit_nano_24", "out", private=False)
    with pytest.raises(HybridsError, match="Cannot push"):
        save("ceit_nano_24", "out", push="")
    assert (
        "--public is for a push" in cli("convert", "ceit_nano_24", "--out", "out", "--public").err
    )
    assert not Path("out").exists()


def test_a_checkpoint_takes_no_other_weights(checkpoint):
    with pytest.raises(HybridsError, match="pretrained has no effect"):
        load_checkpoint(checkpoint, pretrained=True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "auto"], "shift reference"),
        (["--img-size", "24", "--model-kwargs", "img_size=32"], "not both"),
    ],
)
def test_convert_refuses_a_flag_without_effect(flags, words, checkpoint, cli):
    done = cli("convert", checkpoint, "--out", "out", *flags)
    assert done.status == 2 and words in done.err and not Path("out").exists()


@pytest.mark.parametrize("flag", ["--ema", "--prefix=a", "--model=ceit_nano_24", "--device=auto"])
def test_a_folder_that_is_only_pushed_takes_no_flag_for_reading(flag, cli, monkeypatch):
    monkeypatch.setattr("timm_hybrids.cli.options.check_push", lambda args: None)
    monkeypatch.setattr("timm_hybrids.cli.options.push", lambda args, folder: [])
    folder = save("ceit_nano_24", "./out")
    assert "add --out" in cli("convert", folder, "--push", "lab/net", flag).err


def test_no_order_comes_from_a_set():
    with pytest.raises(HybridsError, match="pass a list"):
        listed({"edgevit_nano_24", "ceit_nano_24"})
    with pytest.raises(HybridsError, match="num_classes, in_chans, img_size"):
        ModelChoice("ceit_nano_24", args={"img_size": 8, "in_chans": 1, "num_classes": 2})
