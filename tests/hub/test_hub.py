import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import cases
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import NANOS, holds, large, python_with_own_hub, same_weights, scrambled
from huggingface_hub import ModelCard
from PIL import Image
from servers import hub_server
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModelForImageClassification

import timm_hybrids
from timm_hybrids import HybridsError, contract, save
from timm_hybrids.weights.registry import RECORDS

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = torch.linspace(-1, 1, 2 * 24 * 24).sin().view(2, 1, 24, 24)
SHIPPED = "hybrid_vit_nano_24"


def reload(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize("name", cases.BY_SIZE)
def test_published_files_convert(name, tmp_path, cli):
    report = cli.json(
        "convert", cases.publish(name, tmp_path / "weights.pth"), "--out", tmp_path / "out"
    )["contract"]
    assert cases.error(reload(tmp_path / "out"), name) < 1e-4
    assert report["architecture"] == cases.case(name)["model"]
    assert report["license"] == "unknown"
    assert report["metrics"] == []
    known = report["preprocessing"]
    assert known["size"] == cases.case(name)["input_shape"][2:]
    if name.startswith("birder"):
        assert report["labels"][7] == "bird 7"
        assert known["mean"] == [0.52, 0.51, 0.46]
        assert known["assumed"] is False
    else:
        assert (report["labels"], known["crop_pct"], known["assumed"]) == (None, 0.875, True)
    shutil.rmtree(tmp_path)


def test_birders_safetensors(tmp_path):
    metadata = {key: json.dumps(value) for key, value in cases.BIRDER.items()}
    safetensors.torch.save_file(
        cases.tensors("birder_edgevit_xxs"), tmp_path / "birds.safetensors", metadata
    )
    known = contract(timm_hybrids.load_checkpoint(tmp_path / "birds.safetensors"))
    assert (known.labels[370], known.preprocessing.size) == ("bird 370", (256, 256))


def test_convert_names_the_flag_that_it_needs(tmp_path, cli):
    torch.save(
        timm.create_model("edgevit_xxs", in_chans=1, num_classes=2).state_dict(),
        tmp_path / "grey.pth",
    )
    command = ["convert", tmp_path / "grey.pth", "--out", tmp_path / "out"]
    assert "--mean" in cli.refuses(*command)
    (tmp_path / "labels.txt").write_bytes("\ufeffcafé\r\nno\r\n".encode())
    known = cli.json(
        *command,
        "--mean",
        0.2,
        "--std",
        0.3,
        "--labels",
        tmp_path / "labels.txt",
        "--license",
        "mit",
    )
    known = known["contract"]
    assert known["labels"] == ["café", "no"]
    assert known["license"] == "mit"
    assert known["preprocessing"]["std"] == [0.3]
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "other.pth")
    assert "--model" in cli.refuses("convert", tmp_path / "other.pth", "--out", tmp_path / "other")
    cli.json("convert", tmp_path / "other.pth", "--out", tmp_path / "other", "--model", "resnet18")


@pytest.mark.parametrize("name", NANOS)
def test_a_folder_opens_in_timm_and_transformers(name, tmp_path):
    model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    folder = save(model, tmp_path / "out")
    assert {path.name for path in folder.iterdir()} == {
        *(
            "config.json",
            "model.safetensors",
            "README.md",
            "contract.json",
            "reference.safetensors",
        ),
        *("training_images.safetensors", ".gitignore"),
    }
    again = reload(folder)
    assert (
        contract(again) == contract(folder)
        and contract(again).metrics == contract(name).metrics != ()
    )
    for resolve in (timm.data.resolve_model_data_config, timm.data.resolve_input_data_config):
        assert resolve(again)["input_size"] == (1, 24, 24)
    assert "num_classes" not in json.loads((folder / "config.json").read_text())["model_args"]

    wrapped = AutoModelForImageClassification.from_pretrained(folder)
    image = Image.linear_gradient("L")
    pixels = AutoImageProcessor.from_pretrained(folder)(image)["pixel_values"]
    assert_close(
        pixels[0], timm.data.create_transform(**timm.data.resolve_data_config(model=again))(image)
    )
    assert_close(wrapped(pixels).logits, model(pixels), atol=1e-5, rtol=0)
    assert wrapped.config.id2label[9] == "Ankle boot"
    assert "AutoImageProcessor" in (folder / "README.md").read_text()


def test_a_changed_model_inherits_no_tag_score_or_licence(tmp_path):
    model = timm.create_model(SHIPPED, pretrained=True)
    model.pos_embed.data += 1
    known = contract(save(model, tmp_path / "changed"))
    assert known.status == "changed"
    assert known.tag is None
    assert known.metrics == ()
    assert known.license == "unknown"
    assert not (tmp_path / "changed/reference.safetensors").exists()
    model.reset_classifier(10)
    config = json.loads((save(model, tmp_path / "head") / "config.json").read_text())
    assert "label_names" not in config and not {"tag", "url", "label_names"} & set(
        config["pretrained_cfg"]
    )
    assert (
        ModelCard.load(tmp_path / "head/README.md").data.base_model is None
    )  # A registry name is no Hub id.
    assert contract(tmp_path / "head").parent == f"{SHIPPED}.fashion_mnist"
    with pytest.raises(HybridsError, match="2 labels.*10 classes"):
        save(model, tmp_path / "short", labels=["a", "b"])


def test_an_untrained_model_is_marked(tmp_path, cli):
    folder = save(timm.create_model("edgevit_xxs"), tmp_path / "out")
    known = contract(folder)
    assert known.status == "untrained"
    assert known.license == "unknown"
    assert known.metrics == ()
    assert known.labels is None
    assert ModelCard.load(folder / "README.md").data.license == "unknown"
    assert AutoModelForImageClassification.from_pretrained(folder).config.id2label[0] == "LABEL_0"
    with pytest.warns(UserWarning, match="random"):
        reload(folder)
    assert "untrained" in cli.refuses("predict", folder, "digits")


def test_the_folder_states_the_preprocessing_of_training(tmp_path):
    model = scrambled(timm.create_model("edgevit_xxs", in_chans=1, num_classes=3))
    stated = {"input_size": (1, 24, 24), "mean": (0.1,), "std": (0.4,), "crop_pct": 1.0}
    config = timm.data.resolve_model_data_config(
        reload(save(model, tmp_path / "out", data_config=stated))
    )
    assert {
        key: tuple(config[key]) if key != "crop_pct" else config[key] for key in stated
    } == stated
    resized = scrambled(timm.create_model("ceit_nano_24", leff_kernel=5))
    resized.set_input_size((32, 48), patch_size=8)
    assert same_weights(reload(save(resized, tmp_path / "resized")), resized)


def test_replacing_keeps_what_is_not_ours_and_drops_stale_weights(tmp_path):
    folder = save(timm.create_model(SHIPPED, pretrained=True), tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    (folder / "pytorch_model.bin").write_text("stale")
    other = scrambled(timm.create_model("plain_cnn_24"))
    with pytest.raises(HybridsError, match="--force"):
        save(other, folder)
    broken = scrambled(timm.create_model("plain_cnn_24"))
    broken.stages[0].act = torch.nn.Tanh()
    with pytest.raises(HybridsError, match="Nothing was saved"):
        save(broken, folder, force=True)
    assert contract(folder).architecture == SHIPPED
    assert same_weights(reload(save(other, folder, force=True)), other)
    assert {path.name for path in folder.iterdir()} == {
        *(
            "config.json",
            "model.safetensors",
            "README.md",
            "contract.json",
            "notes.txt",
            ".gitignore",
        )
    }
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    "text", ["Glyphs: v2", "no", "1.10", "[wip] x", "a | b\n---\n# c", "<b>`x`</b>"]
)
def test_text_stays_text_on_the_card(text, tmp_path):
    model = timm.create_model("plain_cnn_24", num_classes=2)
    folder = save(model, tmp_path / "out", labels=[text, "plain"], license=text, training_data=text)
    card = ModelCard.load(folder / "README.md")
    assert card.data.license == "other" and isinstance(card.data.license_name, str)
    (row,) = [line for line in card.text.splitlines() if line.startswith("| 0 |")]
    cells = re.split(r"(?<!\\)\|", row)
    assert (
        len(cells) == 4
        and cells[2].replace("\\", "").split() == text.split()
        and "<b>" not in card.text
    )
    assert contract(folder).labels[0] == contract(folder).license == text


def test_swapped_weights_do_not_pass_under_the_old_contract(tmp_path):
    folder = save(timm.create_model(SHIPPED, pretrained=True), tmp_path / "out")
    safetensors.torch.save_file(
        timm.create_model(SHIPPED).state_dict(), folder / "model.safetensors"
    )
    with pytest.raises(HybridsError, match="checksum"):
        reload(folder)


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format[12]")), ids=lambda path: path.name)
def test_folders_of_formats_1_and_2_open(folder, cli):
    expected = json.loads((folder / "expected.json").read_text())
    assert_close(reload(folder)(X), torch.tensor(expected["logits"]), atol=1e-4, rtol=0)
    assert list(contract(folder).labels) == expected["labels"]
    assert cli.json("check", folder, "digits")["shifted"] is False


def test_what_format_2_added_keeps_its_meaning(digits):
    folder = FIXTURES / "format2"
    expected, stored = (
        json.loads((folder / name).read_bytes()) for name in ("expected.json", "contract.json")
    )
    known = contract(folder)
    assert holds(json.loads(json.dumps(known.to_dict())) | {"format_version": 2}, stored)
    assert (known.label_type, known.metrics[-1].details[0].name) == ("integer", "balanced accuracy")
    found = timm_hybrids.predict(folder, np.concatenate([digits[0][:4], 255 - digits[0][:2]]))
    assert found.labels.tolist() == expected["predicted"]
    assert found.unfamiliar.tolist() == [False] * 4 + [True] * 2
    assert found.novelty == pytest.approx(expected["novelty"], rel=0.01)
    assert contract(AutoModelForImageClassification.from_pretrained(folder)) == replace(
        known, checksum="unknown"
    )


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_what_format_3_added_keeps_its_meaning(kind):
    folder = FIXTURES / "format3" / kind
    images = np.load(FIXTURES / "format3/images.npy")
    expected, stored = (
        json.loads((folder / name).read_bytes()) for name in ("expected.json", "contract.json")
    )
    known = contract(folder)
    as_format_3 = {"format_version": 3, "detector": known.detector}  # Format 4 stores the task.
    assert holds(json.loads(json.dumps(known.to_dict())) | as_format_3, stored)
    assert known.preprocessing.levels and known.branches and known.detector == (kind == "detector")
    found = timm_hybrids.predict(folder, images, expected["given"], maps=known.detector)
    assert found.labels.tolist() == expected["predicted"]
    assert sorted(found.scores) == expected["scores"]
    assert found.novelty == pytest.approx(expected["novelty"], rel=0.01, abs=0.01)
    values = found.maps[:, ::8, ::8] if known.detector else found.probabilities
    assert values == pytest.approx(np.array(expected["values"]), rel=0.01, abs=1e-3)


def test_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "format1", tmp_path / "later")
    (folder / "contract.json").write_text(json.dumps({"format_version": 99, "anything": []}))
    for read in (contract, reload):
        with pytest.raises(HybridsError, match="format_version 99.*upgrade"):
            read(folder)


def test_contracts_of_names():
    resnet = contract("resnet18.a1_in1k")
    assert resnet.license == "apache-2.0"
    assert resnet.preprocessing.crop_pct == 0.95
    assert len(resnet.labels) == 1000
    assert contract(timm.create_model("resnet18")).status == "unknown"
    assert contract("edgevit_xs").metrics[0].origin == "reported"
    assert (
        contract(timm.create_model("edgevit_xs")).status
        == contract("hybrid_vit_lab_24").status
        == "untrained"
    )
    with pytest.raises(HybridsError, match="Did you mean edgevit_xs"):
        contract("edgevitxs")
    for name, record in RECORDS.items():
        cfg = timm.get_pretrained_cfg(name)
        assert cfg.license == record.summary.license
        assert (cfg.notes or ()) == record.summary.notes
        assert cfg.mean == contract(name).preprocessing.mean


PUSH = """
import pytest, timm, timm_hybrids, torch
from timm_hybrids.cli.main import main
model = timm.create_model("hybrid_vit_nano_24", pretrained=True).eval()
timm_hybrids.save(model, "out", push="team/closed")
open("out/diary.txt", "w").close()
assert main(["convert", "out", "--push", "team/open", "--public"]) == 0
assert main(["convert", "out", "--push", "team/open"]) == 2
pulled = timm.create_model("hf-hub:team/closed", pretrained=True).eval()
x = torch.randn(2, 1, 24, 24)
assert torch.equal(pulled(x), model(x))
assert timm_hybrids.contract("hf-hub:team/closed").labels == timm_hybrids.contract(model).labels
assert timm_hybrids.check(pulled, torch.rand(32, 1, 24, 24)).method == "reference"
other = timm_hybrids.save(timm.create_model("plain_cnn_24"), "other")
with pytest.raises(timm_hybrids.HybridsError, match="is saved.*already holds.*force=True"):
    timm_hybrids.hub.push.upload(other, "team/closed")
assert main(["convert", "other", "--push", "team/open", "--public"]) == 2
assert main(["convert", "other", "--push", "team/open", "--public", "--force"]) == 0
assert main(["convert", "format2", "--push", "team/old"]) == 0
assert main(["predict", "hf-hub:team/absent", "digits"]) == 2
"""


def test_push_and_pull(tmp_path):
    repos = {}
    old = shutil.copytree(FIXTURES / "format2", tmp_path / "format2")
    with hub_server(repos) as address:
        done = python_with_own_hub(PUSH, tmp_path, HF_ENDPOINT=address)
    assert done.returncode == 0, done.stderr
    assert (repos["team/closed"]["private"], repos["team/open"]["private"]) == (True, False)
    assert b"'hf-hub:team/closed'" in repos["team/closed"]["files"]["README.md"]
    assert set(repos["team/open"]["files"]) == {
        "config.json",
        "model.safetensors",
        "README.md",
        "contract.json",
    }
    assert (
        repos["team/closed"]["files"]["model.safetensors"]
        == (tmp_path / "out/model.safetensors").read_bytes()
    )
    assert not any(
        b"learnt hashes" in content for repo in repos.values() for content in repo["files"].values()
    )
    stored = safetensors.torch.load_file(old / "reference.safetensors")
    del stored["learnt hashes"]
    assert_close(
        safetensors.torch.load(repos["team/old"]["files"]["reference.safetensors"]),
        stored,
        atol=0,
        rtol=0,
    )


@pytest.mark.parametrize("depth", [18, large(50)])
def test_grafts_are_their_resnets_and_learn(depth, tmp_path, need_hub):
    need_hub(f"timm/resnet{depth}.a1_in1k")
    resnet = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval()
    model = timm.create_model(f"hybrid_vit_r{depth}_224", pretrained=True).eval()
    x = torch.randn(2, 3, 224, 224)
    folder = save(model, tmp_path / "out")
    expected = resnet(x)
    for output in (
        model(x),
        reload(folder)(x),
        AutoModelForImageClassification.from_pretrained(folder)(x).logits,
    ):
        assert_close(output, expected, atol=1e-3, rtol=0)
    card = ModelCard.load(folder / "README.md")
    assert (
        card.data.base_model == f"timm/resnet{depth}.a1_in1k"
        and "blocks are untrained" in card.text
    )
    shutil.rmtree(folder)

    model.set_input_size(64)
    optimizer = torch.optim.Adam(model.blocks.parameters(), 1e-5)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(
            torch.nn.functional.cross_entropy(model(x[..., :64, :64]), torch.tensor([3, 4]))
        )
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and all(
        parameter.grad.any() for parameter in model.blocks.parameters()
    )


def test_graft_overrides(resnet18):
    grey = timm.create_model(
        "hybrid_vit_r18_224", pretrained=True, in_chans=1, img_size=(100, 70)
    ).eval()
    x = torch.randn(2, 1, 100, 70)
    assert_close(grey(x), resnet18(x.expand(-1, 3, -1, -1)), atol=1e-3, rtol=0)
    new = timm.create_model("hybrid_vit_r18_224", pretrained=True, num_classes=5)
    assert torch.equal(new.patch_embed.backbone.conv1.weight, resnet18.conv1.weight)
    assert (contract(new).status, contract(new).labels) == ("new-head", None)
