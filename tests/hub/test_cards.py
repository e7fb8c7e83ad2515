"""What a visitor reads on a card, and what must never be on it."""

import re
from dataclasses import replace

import make_cards
import pytest
import timm
from helpers import large, python_with_own_hub
from huggingface_hub import ModelCard
from PIL import Image
from servers import hub_server

from timm_hybrids import contract, save
from timm_hybrids.contracts import Branch, Contract, Metric, share_of_images
from timm_hybrids.hub.cards import card
from timm_hybrids.hub.paths import public_command
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.weights.lineage import derive, parent_terms
from timm_hybrids.weights.registry import GREY_24, RECORDS

MINE = Contract(
    "branched_classifier", GREY_24, 2, status="trained", labels=("cat", "dog"), training_data="pets"
)


def snippets(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.fixture(autouse=True)
def beside_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.radial_gradient("L").resize((40, 30)).convert("RGB").save("image.png")


def test_cards_are_fresh():
    stored = {path.name: path.read_text(encoding="utf-8") for path in make_cards.FOLDER.iterdir()}
    assert stored == make_cards.cards(), "run scripts/make_cards.py"


CARDS = [
    large(path) if re.search("_r50_|_base_|_384", path.stem) else path
    for path in sorted(make_cards.FOLDER.glob("*.md"))
]


@pytest.mark.parametrize("path", CARDS, ids=lambda path: path.stem)
def test_card_snippets_run(path, need_hub, capsys):
    written, record, known = ModelCard.load(path), RECORDS.get(path.stem), contract(path.stem)
    assert written.data.library_name == "timm" and written.data.license == known.license
    programs, names = snippets(written.text), {}
    if record and record.graft:
        need_hub(f"timm/{record.graft}")
    elif record and not record.folder:
        # The publishers' files cannot be had, so timm's snippet runs up to its last line on random weights.
        programs = [
            programs[-1].replace("pretrained=True", "pretrained=False").strip().rpartition("\n")[0]
        ]
    for program in programs:
        exec(program, names)
    rows, columns = names["output"].shape
    assert (rows, columns) == (1, known.num_classes or columns)
    if len(programs) == 2 and known.labels:
        first, second = capsys.readouterr().out.splitlines()
        assert first.rpartition(" ")[0] == second


def test_a_visitor_runs_the_snippets_of_a_pushed_card(tmp_path):
    program = """
import re, shutil, timm_hybrids
from huggingface_hub import ModelCard
shutil.rmtree(timm_hybrids.save("ceit_nano_24", "out", labels=list("abcdefghij"), push="team/letters"))
text = ModelCard.load("team/letters").text
assert "pip install ." in text and "local-dir" not in text
for snippet in re.findall(r"```python\\n(.*?)```", text, re.DOTALL):
    exec(snippet)
"""
    with hub_server({}) as address:
        done = python_with_own_hub(program, tmp_path, HF_ENDPOINT=address)
    assert done.returncode == 0, done.stderr
    label, probability, again = done.stdout.split()
    assert label == again and label in "abcdefghij" and 0.1 < float(probability) <= 1


def test_a_fitted_models_card_tells_what_it_is_and_what_it_stands_on():
    branches = (
        Branch(
            "resnet18.a1_in1k",
            "image",
            (64, 64),
            (1, 2),
            2500,
            9,
            "apache-2.0",
            "ImageNet-1k",
            "research only",
        ),
        Branch("clients/acme/net", "brightness", (24, 24), license="cc-by-nc-4.0"),
    )
    metrics = (Metric("accuracy", 0.9, "pets, test", "measured", (0.8, 0.95), images=1200),)
    text = card(
        replace(MINE, branches=branches, metrics=metrics, settings=(("head", "ridge"),)), "x"
    ).text
    for part in (
        "# Classifier of 24×24 grey images as cat or dog, trained on pets\n",
        "| resnet18.a1_in1k | image | 64×64 | 1, 2 | 2,500 | apache-2.0 | ImageNet-1k | research only |",
        "| net | brightness | 24×24 |  | 0 | cc-by-nc-4.0 |",
        "| accuracy | 90.00% (95% interval 80.0% to 95.0%) | 1,200 | pets, test |",
        "| head | ridge |",
    ):
        assert part in text
    assert "Citation" not in text and "acme" not in text


def test_a_detectors_card():
    text = card(
        replace(MINE, architecture="patch_detector", num_classes=1, labels=None, task="one-class"),
        "x",
    ).text
    assert "# One-class detector" in text and "features of patches of the training images" in text
    (snippet,) = snippets(text)
    assert snippet.endswith(
        """predict('x', ["image.png"])\nprint(found.novelty[0], found.unfamiliar[0])\n"""
    )
    assert "## Labels" not in text


def test_a_model_with_levels_of_its_own_is_not_shown_with_timms_transform():
    text = card(
        replace(MINE, preprocessing=replace(GREY_24, levels=(7400, 8150), pixel_type="integer")),
        "x",
    ).text
    (snippet,) = snippets(text)
    assert "timm_hybrids.predict" in snippet and "| Black and white level | 7400 and 8150 |" in text
    assert "create_transform" not in text and "AutoImageProcessor" not in text


def test_published_scores_are_marked_and_have_their_interval():
    text = card(contract("ceit_tiny_patch16_224"), "x").text
    assert "| top-5 accuracy | 93.40% (95% interval 93.2% to 93.6%) | 50,000 |" in text
    assert "reported by the authors" in text
    assert share_of_images("", 0.8, "", "measured", 10).interval == pytest.approx(
        (0.4902, 0.9433), abs=1e-4
    )


def test_control_characters_do_not_reach_the_card():
    name = "a\x1b[2J\x00\x9b\u202eb"
    metrics = (Metric(f"of {name}", 0.5, f"{name}, {name}", "measured"),)
    texts = dict.fromkeys(("training_data", "domain", "license", "command", "parent"), name)
    written = card(replace(MINE, labels=(name, "b"), metrics=metrics, notes=(name,), **texts), "x")
    (result,) = written.data.eval_results
    parsed = f"{written}{written.data.model_name}{result.dataset_name}{result.dataset_split}{result.metric_name}"
    assert all(sign.isprintable() or sign == "\n" for sign in parsed)


@pytest.mark.parametrize(
    ("typed", "published"),
    [
        ("fit clients/acme/scans/ --out ./acme/model", "fit scans/ --out model"),
        ("fit 'clients/acme inc/my scans' '--out=acme inc/m'", "fit 'my scans' '--out=m'"),
        ("""fit 'acme'"'"'s/scans' --model local-dir:acme/m""", "fit 'scans' --model local-dir:m"),
        ("""fit 'acme/bob'"'"'s scans'""", """fit 'bob'"'"'s scans'"""),
        (
            "fit acme\\scans --backbones acme/m hf-hub:lab/net",
            "fit scans --backbones m hf-hub:lab/net",
        ),
        (
            "fit /home/acme/x.npz --push lab/net --license=MIT/X",
            "fit x.npz --push lab/net --license=MIT/X",
        ),
    ],
)
def test_no_folder_reaches_the_command(typed, published):
    assert public_command(typed) == published


def test_changed_weights_have_their_parents_terms_as_the_parents():
    model = open_model("ceit_nano_24")
    assert contract(save(model.half(), "half")).license == "apache-2.0"
    for folder in ("once", "twice"):
        model.pos_embed.data += 1
        written = ModelCard.load(save(model, folder) / "README.md")
        assert written.data.license == "unknown"
        for part in (
            "| Licence of the parent | apache-2.0 |",
            "| Terms of the data | unknown |",
            "Fashion-MNIST: MIT",
        ):
            assert part in written.text
        model = open_model(folder)
    assert ModelCard.load(save(model, "chosen", license="mit") / "README.md").data.license == "mit"


def test_one_of_timms_own_models_is_given_no_licence():
    known = contract(save(timm.create_model("test_resnet", num_classes=2), "out"))
    assert (known.license, known.parent_license) == ("unknown", "apache-2.0")


def test_no_licence_of_an_ancestor_is_lost():
    first = contract("ceit_nano_24")
    second = derive(
        first,
        license="cc-by-nc-4.0",
        training_data="pets",
        data_terms="ours",
        notes=parent_terms(first),
    )
    assert derive(derive(second)).parent_license == "cc-by-nc-4.0; before that, apache-2.0"
    assert [note.split()[5] for note in parent_terms(second)] == ["pets:", "Fashion-MNIST:"]
    on_hub = replace(second, license="unknown", source="hf-hub:lab/net")
    assert derive(on_hub).parent_license == "unknown; before that, apache-2.0"
