"""A contract says only what is still true, whichever way the weights travel."""

import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import scrambled
from huggingface_hub import ModelCard
from PIL import Image
from transformers import AutoModel, AutoModelForImageClassification, pipeline

from timm_hybrids import HybridsError, adapt, contract, save
from timm_hybrids.contracts import Contract, Tap
from timm_hybrids.hub.cards import card
from timm_hybrids.hub.folder import write_folder
from timm_hybrids.hub.paths import last_names
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.inference.scores import score
from timm_hybrids.models import ARCHITECTURES
from timm_hybrids.weights.contract_file import parse_contract
from timm_hybrids.weights.lineage import with_labels
from timm_hybrids.weights.provenance import origin_of
from timm_hybrids.weights.registry import DEFAULT_TAGS, GREY_24, RECORDS, records_of

NAME = "hybrid_vit_lab_24"
LABELS = ("7", "8", "10")
KNOWN = Contract(
    NAME,
    replace(GREY_24, mean=(0.25,), background="black"),
    3,
    status="trained",
    labels=LABELS,
    license="mit",
    training_data="parts",
    metrics=(
        *score([0] * 8 + [1, 2], [0] * 8 + [0, 2], LABELS).metrics("parts, test (10 images)"),
    ),
    label_type="integer",
    embedding=(Tap(0, 2, 0.5),),
)


@pytest.fixture
def folder(tmp_path):
    model = scrambled(timm.create_model(NAME, num_classes=3))
    write_folder(model, tmp_path / "first", KNOWN, {"statistic": torch.ones(1)})
    return tmp_path / "first"


def edit(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


def _record(stored, part):
    record = stored[part] if part else stored
    return record[0] if isinstance(record, list) else record


def plain(known):
    return replace(known, checksum="unknown")


def test_everything_survives_save(folder, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert plain(contract(save(open_model(folder), tmp_path / "second"))) == KNOWN


def test_shipped_weights_open_without_a_warning():
    with warnings.catch_warnings(action="error", category=UserWarning):
        for name, record in RECORDS.items():
            if record.folder:
                assert contract(open_model(name)) == contract(name) == record.contract


def test_a_saved_adapter_takes_its_input_without_a_warning(tmp_path):
    model = open_model(save(adapt("ceit_nano_24"), tmp_path / "out"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model(torch.rand(2, 1, 24, 24))


def test_the_meta_device_claims_no_weights():
    with torch.device("meta"), pytest.warns(UserWarning, match="meta"):
        known = contract(timm.create_model("ceit_nano_24", pretrained=True))
    assert (known.status, known.tag, known.metrics) == ("unknown", None, ())


def test_a_damaged_contract_gives_a_result_or_a_message():
    whole = json.dumps(KNOWN.to_dict())
    refused = 0
    for part in (None, "preprocessing", "metrics", "embedding"):
        for wrong in (None, "x", -1, [], [None], {}, ...):
            for name in _record(json.loads(whole), part):
                stored = json.loads(whole)
                record = _record(stored, part)
                record[name] = wrong
                if wrong is ...:
                    del record[name]
                try:
                    card(parse_contract(stored, "contract.json"), "x")
                except HybridsError as error:
                    refused += "contract.json" in str(error)
    assert refused > 100


def test_unknown_keys_are_no_error(folder):
    def add(stored):
        for part in (stored, stored["preprocessing"], stored["metrics"][0], stored["embedding"][0]):
            part["later"] = 1

    edit(folder / "contract.json", add)
    assert plain(contract(folder)) == KNOWN


@pytest.mark.parametrize("route", ["data_config", "overlay", "by hand"])
@pytest.mark.parametrize("mean", [0.25, 0.3])
def test_every_way_to_state_preprocessing_agrees(folder, tmp_path, route, mean):
    stated = {"mean": (mean,)}
    model = open_model(folder, pretrained_cfg_overlay=stated if route == "overlay" else None)
    if route == "by hand":
        model.pretrained_cfg.update(stated)
    again = save(model, tmp_path / "second", data_config=stated if route == "data_config" else None)
    known = contract(again)
    same = mean == 0.25
    assert (known.preprocessing, known.labels) == (replace(KNOWN.preprocessing, **stated), LABELS)
    assert (bool(known.metrics), (again / "reference.safetensors").exists()) == (same, same)


def test_the_embedding_lasts_as_long_as_the_layers_that_it_reads(folder):
    for arguments in ({"num_classes": 5}, {"num_classes": 0}, {"img_size": 32}):
        assert contract(open_model(folder, **arguments)).embedding == KNOWN.embedding
    model = open_model(folder)
    model.reset_classifier(5)
    assert contract(model).embedding == KNOWN.embedding
    model.blocks[0].mlp.fc1.weight.data[0, 0] += 1e-3
    assert contract(model).embedding == ()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_all_but_the_scores(folder, tmp_path, dtype):
    known = contract(save(open_model(folder).to(dtype), tmp_path / "half"))
    assert plain(known) == replace(KNOWN, metrics=())
    assert contract(timm.create_model(NAME).to(dtype)).status == "untrained"


def test_a_change_to_any_one_value_shows():
    model = timm.create_model("edgevit_nano_24")
    random = np.random.default_rng(0)
    for parameter in list(model.parameters())[::5]:
        index = tuple(random.integers(parameter.shape))
        before = parameter.data[index].clone()
        parameter.data[index] = torch.nextafter(before, before + 1)
        assert contract(model).status == "changed"
        parameter.data[index] = before
    assert contract(model.to(memory_format=torch.channels_last)).status == "untrained"


def test_reordered_outputs_lose_their_labels(folder):
    model = open_model(folder).half()
    model.head.weight.data = model.head.weight.data.flip(0)
    assert contract(model).labels is None


@pytest.mark.parametrize(
    ("labels", "names", "kind"),
    [
        ({2: "c", 0: "a", 1: "b"}, "abc", "text"),
        ({"2": "c", "0": "a", "1": "b"}, "abc", "text"),
        ({"c": 2, "a": 0, "b": 1}, "abc", "text"),
        ({"1": 0, "2": 1, "0": 2}, "120", "text"),
        (np.array([5, 3, 4]), "534", "integer"),
        (torch.tensor([5, 3, 4]), "534", "integer"),
        (iter("abc"), "abc", "text"),
    ],
)
def test_forms_of_labels(labels, names, kind, tmp_path):
    known = contract(save(timm.create_model(NAME, num_classes=3), tmp_path / "out", labels=labels))
    assert (known.labels, known.label_type) == (tuple(names), kind)


@pytest.mark.parametrize(
    "labels", [set("abc"), "abc", 3, {1: "a", 2: "b", 3: "c"}, {0: 1, 1: 2, 2: 0}, [1, "1", 2]]
)
def test_labels_without_one_order_are_refused(labels, tmp_path):
    with pytest.raises(HybridsError, match="labels"):
        save(timm.create_model(NAME, num_classes=3), tmp_path / "out", labels=labels)


@pytest.mark.parametrize(
    ("field", "value"), [("std", [0.9]), ("input_size", [1, 32, 32]), ("label_names", [*"xyz"])]
)
def test_an_edited_config_is_named_and_the_contract_holds(folder, field, value):
    edit(
        folder / "config.json",
        lambda config: (config if field in config else config["pretrained_cfg"]).update(
            {field: value}
        ),
    )
    for source in (lambda: folder, lambda: open_model(folder)):
        with pytest.warns(
            UserWarning, match=f"config.json disagrees with contract.json on {field}"
        ):
            assert plain(contract(source())) == KNOWN


def test_a_round_trip_through_transformers_keeps_the_contract(folder, tmp_path):
    wrapped = AutoModelForImageClassification.from_pretrained(folder)
    before = dict(wrapped.timm_model.pretrained_cfg)
    wrapped.save_pretrained(tmp_path / "theirs")
    for source in (
        wrapped,
        save(wrapped, tmp_path / "ours"),
        tmp_path / "theirs",
        open_model(tmp_path / "theirs"),
    ):
        assert plain(contract(source)) == KNOWN
    assert wrapped.timm_model.pretrained_cfg == before
    headless = contract(AutoModel.from_pretrained(folder))
    assert headless.labels is None
    assert headless.metrics == ()
    assert headless.preprocessing == KNOWN.preprocessing


def test_nothing_stale_after_training_in_transformers(folder):
    wrapped = AutoModelForImageClassification.from_pretrained(
        folder, id2label=dict(enumerate("xyz"))
    )
    for parameter in wrapped.parameters():
        parameter.data = parameter.data + 0.01
    assert (contract(wrapped).labels, contract(wrapped).metrics) == (tuple("xyz"), ())
    wrapped.save_pretrained(folder)
    with pytest.warns(UserWarning, match="out of date|stale"):
        origin = origin_of(open_model(folder))
    known = origin.contract
    assert known.labels in (None, tuple("xyz")) and origin.reference is None
    assert known.status == "changed"
    assert known.metrics == ()
    assert known.parent_license == "mit"
    assert known.preprocessing == KNOWN.preprocessing


def test_nothing_stale_when_transformers_saves_over_format_1(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format1", tmp_path / "old")
    wrapped = AutoModelForImageClassification.from_pretrained(
        folder, id2label=dict(enumerate("abcdefghij"))
    )
    wrapped.timm_model.head.bias.data = torch.ones(10)
    wrapped.save_pretrained(folder)
    with pytest.warns(UserWarning, match="out of date|stale"):
        known = contract(folder)
    assert known.labels in (None, tuple("abcdefghij")) and (known.metrics, known.notes) == ((), ())


@pytest.mark.parametrize("name", ["edgevit_nano_24", "ceit_nano_24"])
def test_the_pipeline_takes_one_channel_folders(name, tmp_path):
    folder = save(name, tmp_path / "out")
    model = open_model(folder)
    classify = pipeline("image-classification", str(folder), device="cpu")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    grey = Image.radial_gradient("L").resize((40, 30))
    for image, tolerance in (
        (grey, 1e-4),
        (Image.merge("RGB", (grey, grey.point(lambda v: v // 2), grey)), 0.02),
    ):
        expected = model(transform(image.convert("L"))[None]).softmax(1).max().item()
        assert classify(image)[0]["score"] == pytest.approx(expected, abs=tolerance)
    with pytest.raises(ValueError, match="1 input channel"):
        model(torch.zeros(1, 3, 24, 24))


def test_the_card_gives_scores_that_cannot_flatter(folder):
    written = ModelCard.load(folder / "README.md")
    for row in (
        "| accuracy | 90.00%",
        "| balanced accuracy | 66.67% (95% interval",
        "class | 80.00%",
        "of 8 (1 images) | 0.00%",
    ):
        assert row in written.text
    listed = {result.metric_type: result.metric_value for result in written.data.eval_results}
    assert listed == {"accuracy": 0.9, "balanced_accuracy": pytest.approx(2 / 3)}
    assert "| recall of" not in card(with_labels(KNOWN, tuple("xyz")), "x").text
    splits = [
        result.dataset_split for result in card(contract("ceit_nano_24"), "x").data.eval_results
    ]
    assert splits == ["val", "test"] and card(contract("edgevit_xs"), "x").data.eval_results is None


@pytest.mark.parametrize(
    "licence", ["CC-BY-3.0", "cc-by-nc-sa-2.0", "openrail++", "lgpl-2.1", "bsd-3-clause-clear"]
)
def test_the_hubs_licence_ids_are_kept(licence):
    assert card(replace(KNOWN, license=licence), "x").data.license == licence.lower()


@pytest.mark.parametrize(
    ("given", "published"),
    [
        ("/home/someone/my data/pets", "pets"),
        ("C:\\Users\\Some One\\pets, test (3 images)", "pets, test (3 images)"),
        ("fit 'D:/someone/pets' --out=\\\\server\\someone\\out", "fit 'pets' --out=out"),
        (
            "fit ~/someone/pets --model local-dir:/someone/m --out runs/a",
            "fit pets --model local-dir:m --out runs/a",
        ),
        ("--models /someone/a ../../someone/b/", "--models a b/"),
        *(
            (same, same)
            for same in (
                "https://host/a/b",
                "hf-hub:lab/net",
                "T-shirt/top, a / b",
                "from timm/resnet18",
            )
        ),
    ],
)
def test_no_local_path_is_published(given, published):
    assert last_names(given) == published


def test_no_file_of_a_folder_holds_a_path(tmp_path):
    folder = save(
        timm.create_model(NAME), tmp_path / "out", training_data="C:\\Users\\someone\\pets"
    )
    assert not any(b"someone" in path.read_bytes() for path in folder.iterdir())


def test_default_tags_are_named():
    for name in ARCHITECTURES:
        if len(records_of(name)) > 1 or (records_of(name) and name in DEFAULT_TAGS):
            assert timm.get_pretrained_cfg(name).tag == DEFAULT_TAGS[name]
