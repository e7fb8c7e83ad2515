"""Checkpoints as trainers write them, and models that were altered by hand."""

import argparse
import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import cases
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import yaml
from helpers import large, same_weights, scrambled, write_folders
from torch import nn
from torch.nn.utils import prune

from timm_hybrids import HybridsError, check, contract, load_checkpoint, save
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.weights.registry import RECORDS

NAME = "hybrid_vit_lab_24"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    return scrambled(timm.create_model(NAME, num_classes=3))


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def stored(content, **options):
    torch.save(content, "run.pth", **options)
    return "run.pth"


def run_of(model, /, extras=(), **args):
    name = model.pretrained_cfg["architecture"]
    args = argparse.Namespace(
        **{"model": name, "class_map": {"a": 0, "b": 1, "c": 2}, "data_dir": "pets"} | args
    )
    return stored({"arch": name, "args": args, "state_dict": model.state_dict(), **dict(extras)})


@pytest.mark.parametrize("prefix", ["net.", "backbone.", "encoder.model.module.", "ema_model."])
def test_any_prefix(model, prefix):
    file = stored({"state_dict": under(prefix, model)})
    assert same_weights(load_checkpoint(file), model)
    assert same_weights(
        timm.create_model(NAME, pretrained=True, pretrained_cfg_overlay={"file": file}), model
    )


def test_any_wrapper_name_and_an_averaged_model(model):
    assert same_weights(load_checkpoint(stored({"epoch": 1, "network": model.state_dict()})), model)
    loaded = load_checkpoint(stored(torch.optim.swa_utils.AveragedModel(model).state_dict()))
    assert same_weights(loaded, model) and "averaged" in contract(loaded).notes[-1]


@pytest.mark.parametrize("prefix", ["backbone.", "net.backbone.", "student."])
def test_a_published_layout_under_a_prefix(prefix):
    file = stored({prefix + key: value for key, value in cases.tensors("edgevit_xxs").items()})
    assert cases.error(load_checkpoint(file, "edgevit_xxs"), "edgevit_xxs") < 1e-4


def test_a_timm_model_under_a_prefix():
    resnet = timm.create_model("test_resnet")
    assert same_weights(load_checkpoint(stored(under("net.", resnet)), "test_resnet"), resnet)


def test_what_lies_beside_the_model_is_named(model):
    with pytest.warns(UserWarning, match="left out beside it: best"):
        assert same_weights(
            load_checkpoint(stored(under("net.", model) | {"best": torch.tensor(torch.inf)})), model
        )
    model.reset_classifier(0)
    with pytest.warns(UserWarning, match="fc.weight.*classifier"):
        assert (
            load_checkpoint(
                stored(under("net.", model) | under("fc.", nn.Linear(32, 3)))
            ).num_classes
            == 0
        )


def test_several_models_need_a_choice(model):
    other = timm.create_model(NAME)
    file = stored(under("student.", model) | under("teacher.", other))
    with pytest.raises(HybridsError, match="student., teacher..*prefix="):
        load_checkpoint(file)
    assert same_weights(load_checkpoint(file, prefix="teacher"), other)
    with pytest.raises(HybridsError, match="start with student, teacher"):
        load_checkpoint(file, prefix="pupil")
    file = stored(under("model.", model) | under("model_ema.module.", other))
    assert same_weights(load_checkpoint(file), model) and same_weights(
        load_checkpoint(file, ema=True), other
    )


def test_pickle_protocols(model):
    assert same_weights(load_checkpoint(stored(model.state_dict(), pickle_protocol=3)), model)
    for zipped in (True, False):
        with pytest.raises(HybridsError, match="protocol 5"):
            load_checkpoint(
                stored(model.state_dict(), pickle_protocol=5, _use_new_zipfile_serialization=zipped)
            )


def test_shards_and_other_file_names(model):
    folder = save(model, "folder")
    for name in ("contract.json", "model.safetensors"):
        (folder / name).unlink()
    state = model.state_dict()
    homes = {key: f"model-0000{1 + ('blocks' in key)}-of-00002.safetensors" for key in state}
    for shard in set(homes.values()):
        safetensors.torch.save_file(
            {key: state[key].contiguous() for key in state if homes[key] == shard}, folder / shard
        )
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    for path in (folder, index, folder / shard):
        assert same_weights(load_checkpoint(path), model)
    (folder / shard).unlink()
    with pytest.raises(HybridsError, match=f"{shard} is missing"):
        load_checkpoint(folder)
    index.unlink()
    torch.save(state, folder / "model.pth")
    assert same_weights(load_checkpoint(folder), model)


def test_a_timm_vit_opens_at_another_size_as_timm_opens_it():
    save(scrambled(timm.create_model("test_vit", img_size=32, num_classes=2)), "vit")
    theirs = timm.create_model("local-dir:vit", pretrained=True, img_size=48)
    assert same_weights(open_model("./vit", img_size=48), theirs)


def test_a_grid_that_is_taken_as_square_warns():
    file = stored(timm.create_model(NAME, img_size=(16, 64)).state_dict())
    with pytest.warns(UserWarning, match="square of 8×8"):
        load_checkpoint(file)
    with pytest.warns(UserWarning, match="square of 8×8"):
        timm.create_model(NAME, pretrained=True, pretrained_cfg_overlay={"file": file})


def deeper_head(model):
    model.head = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))


def other_norm(model):
    model.patch_embed.backbone.bn = nn.GroupNorm(1, model.patch_embed.backbone.bn.num_features)


def lora(model):
    layer = model.blocks[0].attn.qkv
    model.blocks[0].attn.qkv = nn.ModuleDict({"base_layer": layer, "lora_A": nn.Linear(64, 2)})


def pruned(model):
    prune.l1_unstructured(model.blocks[0].attn.qkv, "weight", 0.5)


@pytest.mark.parametrize(
    ("alter", "cause"),
    [(deeper_head, "head"), (other_norm, "BatchNorm"), (lora, "LoRA"), (pruned, "pruning")],
)
def test_an_altered_model_gets_the_cause(alter, cause):
    model = timm.create_model("ceit_nano_24")
    alter(model)
    for name in (None, "ceit_nano_24"):
        with pytest.raises(HybridsError, match=cause):
            load_checkpoint(stored(model.state_dict()), name)
    with pytest.raises(HybridsError, match=cause):
        save(model, "out")
    assert not Path("out").exists()


def test_a_linear_head_that_was_assigned_by_hand_is_saved(model):
    model.head = nn.Linear(32, 2)
    assert same_weights(open_model(save(model, "out", labels=["no", "yes"])), model)


def test_arguments_of_a_run_that_change_the_function(cli):
    model = scrambled(
        timm.create_model("test_efficientnet", num_classes=3, bn_eps=0.5, global_pool="max")
    )
    split = timm.layers.convert_splitbn_model(timm.create_model("test_resnet", num_classes=3))
    assert load_checkpoint(run_of(split)).num_classes == 3
    x = torch.rand(1, 3, 32, 32)
    loaded = load_checkpoint(run_of(model, bn_eps=0.5, gp="max"))
    torch.testing.assert_close(open_model(save(loaded, "out"))(x), model(x))
    with pytest.warns(UserWarning, match="YCbCr"):
        load_checkpoint(run_of(model, input_img_mode="YCbCr"))
    refused = cli("convert", "run.pth", "--out", "ycbcr")
    assert refused.status == 2 and "gets RGB or grey" in refused.err


def test_a_run_keeps_the_score_of_the_weights_that_it_scored(model, cli):
    known = contract(load_checkpoint(run_of(model, {"metric": 87.5}, data_dir="D:\\me\\pets")))
    assert known.training_data == "pets"
    assert known.metrics[0].value == 0.875
    assert known.metrics[0].name == "top-1 accuracy"
    assert (
        cli.json("convert", "run.pth", "--out", "out", "--mean", 0.1)["contract"]["metrics"] == []
    )
    file = run_of(model, {"metric": 87.5, "state_dict_ema": model.state_dict()}, model_ema=True)
    assert [len(contract(load_checkpoint(file, ema=ema)).metrics) for ema in (False, True)] == [
        0,
        1,
    ]
    assert (
        contract(load_checkpoint(run_of(model, {"metric": 0.4}, eval_metric="loss"))).metrics == ()
    )


def test_any_weights_get_a_reference(model, digits, cli):
    images, labels = digits
    np.savez("data.npz", images=images[:200], labels=labels[:200] % 3)
    cli.json("convert", stored(model.state_dict()), "--out", "converted", "--reference", "data.npz")
    save(model, "saved", reference=images[:200])
    cli.json("prepare", "data.npz", "--model", NAME, "--out", "job")
    Path("job/runs/first").mkdir(parents=True)
    config = yaml.safe_load(Path("job/train.yaml").read_text())
    Path(run_of(model, **config)).rename("job/runs/first/best.pth")
    Path("job").rename("moved")
    cli.json("convert", "moved/runs/first/best.pth", "--out", "prepared")
    inverted = 1 - torch.from_numpy(images[200:264, None]) / 255
    for folder in ("converted", "saved", "prepared"):
        report = check(folder, inverted)
        assert (report.method, report.shifted) == ("reference", True)


def test_convert_spares_what_it_reads(model, cli):
    folder = save(model, "folder")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "README.md").write_text("a\nb\nc\n")
    again = ("--out", folder, "--force")
    assert "being read" in cli.refuses("convert", folder / "pytorch_model.bin", *again)
    assert "being read" in cli.refuses("convert", folder, "--labels", folder / "README.md", *again)
    assert cli.json("convert", folder, "--license", "mit", *again)["contract"]["license"] == "mit"


def test_loading_and_saving_draw_no_random_numbers(model):
    file = stored(model.state_dict())
    before = torch.get_rng_state()
    save(load_checkpoint(file), "out")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(
    not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files"
)
def test_a_loaded_model_keeps_no_file_mapped(tmp_path):
    """Windows cannot replace a file that is."""
    model = open_model(save("ceit_nano_24", "out"))
    assert model.num_classes == 10 and str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_install_refuses_the_other_base_checkpoint(cli, monkeypatch):
    assert RECORDS["ceit_base_patch16_224.in1k"].epochs == 150
    name = "ceit_tiny_patch16_224"  # Stands in for the base model, which is 15 times its size.
    monkeypatch.setitem(RECORDS, f"{name}.in1k", replace(RECORDS[f"{name}.in1k"], epochs=150))
    file = stored({"model": cases.tensors(name), "args": argparse.Namespace(epochs=100)})
    assert "150 epochs" in cli.refuses("convert", file, "--install")


def test_install_takes_the_epochs_from_the_name_where_the_file_has_none(cli, monkeypatch):
    name = "ceit_tiny_patch16_224"
    monkeypatch.setitem(RECORDS, f"{name}.in1k", replace(RECORDS[f"{name}.in1k"], epochs=150))
    Path("all").mkdir()
    Path(stored({"model": cases.tensors(name)})).rename("all/first.pth")
    shutil.copy("all/first.pth", "all/second.pth")
    assert "first.pth, second.pth could be" in cli.refuses("convert", "all", "--install")
    Path("all/first.pth").rename("all/base_100epochs.pth")
    assert "second.pth" in cli.json("convert", "all", "--install")["contract"]["notes"][-1]
    assert "base_100epochs.pth is left out" in cli.refuses("convert", "all", "--install")


@pytest.mark.parametrize("form", ["zip", large("tar")])
def test_install_takes_an_archive(form, cli):
    Path("all/models").mkdir(parents=True)
    for name in ("all/README.txt", "all/models/._easycv.pth", "all/notes.pth"):
        Path(name).write_text("no weights")
    cases.publish("ceit_tiny_patch16_224", "all/models/tiny.pth")
    torch.save({"state_dict": cases.as_easycv("edgevit_xxs")}, "all/models/easycv.pth")
    archive = Path(shutil.make_archive("packed", form, "all")).rename("download")
    assert "name that file" in cli.refuses("convert", archive, "--install", "--out", "out")
    done = cli("convert", archive, "--install", "--json")
    assert sorted(json.loads(done.out)["installed"]) == [
        "ceit_tiny_patch16_224.in1k",
        "edgevit_xxs.easycv_in1k",
    ]
    assert "notes.pth is left out" in done.err and "._" not in done.err
    for name in ("ceit_tiny_patch16_224", "edgevit_xxs"):
        assert cases.error(timm.create_model(name, pretrained=True), name) < 1e-4
    archive.write_bytes(archive.read_bytes()[:100_000])
    assert "get it again" in cli.refuses("convert", archive, "--install", "--force")


def test_an_archive_writes_nowhere_else_and_has_a_limit(cli, tmp_path):
    with zipfile.ZipFile("odd.zip", "w") as archive:
        archive.writestr(f"../../..{tmp_path}/escaped.pth", "text")
    assert "escaped.pth is left out" in cli.refuses("convert", "odd.zip", "--install")
    assert not Path("escaped.pth").exists()
    with zipfile.ZipFile("many.zip", "w") as archive:
        for number in range(65):
            archive.writestr(f"{number}.pth", "")
    assert "over 64 checkpoints" in cli.refuses("convert", "many.zip", "--install")


def test_convert_takes_a_registry_name(cli):
    assert cli.json("convert", "ceit_nano_24", "--out", "out")["contract"]["tag"] == "fashion_mnist"
    assert same_weights(open_model("out"), open_model("ceit_nano_24"))
    assert "ceit_nano_24.pth is missing" in cli.refuses(
        "convert", "ceit_nano_24.pth", "--out", "other"
    )


def test_convert_claims_only_a_reference_that_flags_images(model, digits, cli):
    np.savez("few.npz", images=digits[0][:5], labels=digits[1][:5] % 3)
    file = stored(model.state_dict())
    assert "too few" in cli.refuses("convert", file, "--out", "out", "--reference", "few.npz")
    assert not Path("out").exists()
    assert (
        "for `check` alone"
        in cli("convert", Path(__file__).parents[1] / "fixtures/format1", "--out", "old").out
    )
    assert "with a shift reference" in cli("convert", "ceit_nano_24", "--out", "shipped").out


@pytest.mark.parametrize(
    ("dataset", "title"),
    [
        ("hfds/beans", "beans"),
        ("hfids/lab/beans", "lab/beans"),
        ("torch/cifar10", "cifar10"),
        ("hfds/a/b/c", "c"),
    ]
    + [(reader, "cache") for reader in ("", "torch/image_folder", "hfds/imagefolder", "wds/")],
)
def test_a_runs_data_is_what_its_arguments_name(model, dataset, title):
    assert (
        contract(
            load_checkpoint(run_of(model, dataset=dataset, data_dir="acme/cache"))
        ).training_data
        == title
    )


def test_a_runs_card_has_its_settings_images_and_parent(model, digits):
    for split, count in (("training", 9), ("val", 8)):
        write_folders(Path("pets", split), digits[0][:count], ("abc" * 3)[:count])
    settings = {
        "epochs": 30,
        "lr": 0.002,
        "hflip": 0.0,
        "mixup": 0.0,
        "scale": [0.5, 1.0],
        "class_map": "",
    }
    file = run_of(model, {"metric": 87.5, "epoch": 11}, **settings)
    text = (save(load_checkpoint(file), "out") / "README.md").read_text(encoding="utf-8")
    for row in (
        "87.50% (95% interval 52.9% to 97.8%) | 8 |",
        "--epochs | 30",
        "--hflip | 0.0",
        "--scale | 0.5 1.0",
    ):
        assert row in text
    assert "after epoch 12" in text and "mixup" not in text and "as a, b or c" in text
    assert contract(load_checkpoint(run_of(model, {"metric": 90.0}))).metrics[0].images is None
    shutil.rmtree("pets/val")  # timm then validates on all of the folder.
    assert contract(load_checkpoint(run_of(model, {"metric": 100.0}))).metrics == ()
    tuned = contract(
        load_checkpoint(run_of(timm.create_model("ceit_nano_24", num_classes=3), pretrained=True))
    )
    assert (tuned.license, tuned.parent_license) == ("unknown", "apache-2.0")


def test_loading_leaves_the_callers_safe_classes(model):
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        load_checkpoint(run_of(model))
        assert set(torch.serialization.get_safe_globals()) == before
