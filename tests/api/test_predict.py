"""predict, embed and check, from Python and as commands."""

import csv
import io
import json
import random
import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from helpers import forked_python, scrambled, write_folders
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

from timm_hybrids import HybridsError, check, contract, embed, predict, save
from timm_hybrids.api import running
from timm_hybrids.contracts import Tap
from timm_hybrids.data.preprocess import normalize
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.inference.run import on_device
from timm_hybrids.inference.shift.reference import reference_for_model
from timm_hybrids.output import sheet
from timm_hybrids.weights.provenance import stamp
from timm_hybrids.weights.registry import GREY_24

pytestmark = pytest.mark.filterwarnings("ignore:(Too few|The model is not clearly)")
NAME = "edgevit_nano_24"


@pytest.fixture
def model(digits):
    """Ten integer classes, a nearest-mean head on random features, and a reference of the first 200 digits."""
    net = scrambled(timm.create_model("plain_cnn_24", global_pool="avg"))
    with torch.no_grad():
        inputs = normalize(torch.from_numpy(digits[0][:200, None]), GREY_24)
        features = net.forward_head(net.forward_features(inputs), pre_logits=True)
        targets = 10 * torch.eye(10)[digits[1][:200]]
        solution = (
            torch.linalg.pinv(torch.cat([features, torch.ones(200, 1)], 1), rtol=1e-4) @ targets
        )
        net.head.fc.weight.copy_(solution[:-1].T)
        net.head.fc.bias.copy_(solution[-1])
    known = replace(
        contract(net), status="trained", labels=tuple("0123456789"), label_type="integer"
    )
    rows = np.arange(200)
    stamp(
        net,
        known,
        reference_for_model(
            net, as_dataset(*digits), GREY_24, learnt=rows[:150], held_out=rows[150:]
        ),
    )
    return net


def test_every_form_of_images_gives_the_same(digits, tmp_path):
    images, model = digits[0][:20], timm.create_model(NAME, pretrained=True)
    folder = write_folders(tmp_path / "images", images, ["Bag"] * 20)
    expected, vectors, report = predict(model, images), embed(model, images), check(model, images)
    for form in (
        folder,
        torch.from_numpy(images)[:, None] / 255,
        images[..., None].astype(np.int64),
        [Image.fromarray(image) for image in images],
        sorted(folder.glob("*/*")),
    ):
        found = predict(model, form)
        assert np.array_equal(found.probabilities, expected.probabilities)
        assert np.array_equal(found.novelty, expected.novelty) and np.array_equal(
            embed(model, form), vectors
        )
        assert check(model, form).p_value == report.p_value
    assert predict(model, Image.fromarray(images[3])).labels.tolist() == [expected.labels[3]]


def test_every_form_of_model_gives_the_models_own_outputs(digits, tmp_path):
    images, live = digits[0][:4], timm.create_model(NAME, pretrained=True).eval()
    with torch.no_grad():
        features = live.forward_features(torch.from_numpy(images)[:, None] / 127.5 - 1)
        chances, vectors = (
            live.forward_head(features).softmax(1),
            live.forward_head(features, pre_logits=True),
        )
    for form in (NAME, live, save(live, tmp_path / "saved")):
        found, embedded = predict(form, images), embed(form, images)
        assert (
            found.probabilities == pytest.approx(chances.numpy(), abs=1e-5)
            and embedded.dtype == np.float32
        )
        assert embedded == pytest.approx(vectors.numpy(), abs=1e-4)
        assert found.labels.tolist() == [
            contract(NAME).labels[output] for output in chances.argmax(1)
        ]


def test_many_images_take_the_optimized_path_to_the_same_result(model, digits, monkeypatch):
    expected, vectors = predict(model, digits[0]), embed(model, digits[0])
    monkeypatch.setattr(running, "FEWEST_TO_OPTIMIZE", 1)
    assert running.fast_for(model, 1) is not model
    found = predict(model, digits[0])
    assert found.probabilities == pytest.approx(expected.probabilities, abs=1e-3)
    assert found.novelty == pytest.approx(expected.novelty, abs=1e-2)
    assert embed(model, digits[0]) == pytest.approx(vectors, abs=1e-4)


def test_an_embedding_follows_its_taps(model, digits):
    stamp(model, replace(contract(model), embedding=(Tap(2, 1, 2.0), Tap(0, 2), Tap(-1, 2))))
    vectors = torch.from_numpy(embed(model, digits[0][:3]))
    with torch.no_grad():
        first = model.stages[0](normalize(torch.from_numpy(digits[0][:3, None]), GREY_24))
    parts, cells = (
        vectors.split([36, 64, 144], 1),
        torch.nn.functional.avg_pool2d(first, 6).flatten(1),
    )
    torch.testing.assert_close(parts[1], cells / cells.norm(dim=1, keepdim=True))
    assert [float(part[0].norm()) for part in parts] == pytest.approx([2, 1, 1])


@pytest.mark.parametrize("function", [predict, embed, check])
def test_the_process_and_the_model_are_left_as_found(function, digits, capfd, monkeypatch):
    def state():
        modes = [(part.training, len(part._forward_hooks)) for part in live.modules()]
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return (
            modes,
            generators,
            torch.get_num_threads(),
            list(warnings.filters),
            threading.active_count(),
        )

    live = timm.create_model(NAME, pretrained=True).train()
    live.stages[0].eval()
    before = state()
    monkeypatch.setenv("FORCE_COLOR", "1")  # As on a terminal.
    for form in (NAME, live):
        function(form, digits[0][:20], progress=False, device="cpu")
    assert (
        state() == before and contract(live).status == "trained" and capfd.readouterr() == ("", "")
    )
    function(live, digits[0][:20])
    assert capfd.readouterr().err


def test_a_notebook_gets_a_bar(model, digits, capsys, monkeypatch):
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    embed(model, digits[0][:4], progress=False)
    assert capsys.readouterr() == ("", "")
    embed(model, digits[0][:4])
    assert "embedding" in capsys.readouterr().err


def test_a_function_may_be_used_before_timm_is_imported():
    done = forked_python(
        "import warnings; warnings.simplefilter('error', RuntimeWarning); from timm_hybrids import predict"
    )
    assert done.returncode == 0, done.stderr


def test_a_model_that_must_move_is_copied(model, monkeypatch):
    monkeypatch.setattr("timm_hybrids.inference.run.pick_device", torch.device)
    assert all(
        next(on_device(model, place).parameters()) is next(model.parameters())
        for place in (None, "cpu")
    )
    assert next(on_device(model, "meta").parameters()).is_meta and next(model.parameters()).is_cpu


def test_mistakes_name_the_keyword_or_the_flag(model, digits, cli):
    for keyword, value in {
        "top_k": 0,
        "false_alarm_rate": 1,
        "device": "gpu",
        "background": "blak",
    }.items():
        with pytest.raises(HybridsError, match=f"{keyword}="):
            predict(model, digits[0][:2], **{keyword: value})
        flag = "--" + keyword.replace("_", "-")
        assert flag in cli.refuses("predict", NAME, "digits", flag, value)
    with pytest.raises(HybridsError, match=r"no classifier.*fit"):
        predict(timm.create_model(NAME, pretrained=True, num_classes=0), digits[0][:2])
    with pytest.raises(HybridsError, match="untrained"):
        embed(timm.create_model(NAME), digits[0][:2])


def test_scores_labels_and_their_type(model, digits, tmp_path):
    images, labels = digits[0][200:], digits[1][200:]
    found = predict(save(model, tmp_path / "saved"), images, labels, top_k=99)
    assert found.labels.dtype.kind == "i" and np.array_equal(
        found.classes[found.probabilities.argmax(1)], found.labels
    )
    assert found.accuracy == (found.labels == labels).mean() > 0.4 and found.accuracy_by_split == {}
    assert found.scores["all"].balanced_accuracy == pytest.approx(
        balanced_accuracy_score(labels, found.labels)
    )
    row = found.predictions[7]
    assert (row.label, row.true_label) == (str(found.labels[7]), str(labels[7])) and len(
        repr(found)
    ) < 120
    assert [guess.probability for guess in row.top] == sorted(
        found.probabilities[7].tolist(), reverse=True
    )


def test_scores_that_flatter_are_warned_of(model, digits):
    images, labels = digits
    with pytest.warns(UserWarning, match="50 images are copies of training images"):
        scores = predict(model, images[100:300], labels[100:300]).scores
    assert (scores["all"].images, scores["seen in training"].images) == (150, 50)
    with pytest.warns(UserWarning, match="not clearly better"):
        predict(model, images[200:], np.random.RandomState(0).permutation(labels[200:]))
    with pytest.warns(UserWarning, match="no class 11"):
        found = predict(model, images[200:204], [11, 11, None, int(labels[203])])
    assert found.scores["all"].images == 3 and found.scores["all"].per_class["11"].recall == 0
    assert [row.true_label for row in found.predictions][1:3] == ["11", None]


def test_the_command_in_each_format(model, digits, digits_npz, tmp_path, cli):
    command = "predict", save(model, tmp_path / "saved"), digits_npz, "--top-k", 2
    document, found = cli.json(*command), predict(model, digits[0])
    rows = document["predictions"]
    assert (
        all(hasattr(found, field) for field in document) and document["false_alarm_rate"] == 1 / 51
    )
    assert [row["unfamiliar"] for row in rows] == found.unfamiliar.tolist()
    assert [row["label"] for row in rows] == found.labels.astype(str).tolist()
    header, first, *_ = csv.reader(io.StringIO(cli(*command, "--format", "csv").out))
    assert (
        " ".join(header)
        == "image label probability true_label unfamiliar novelty label_2 probability_2"
    )
    assert (first[3], first[6], float(first[5])) == (
        "0",
        rows[0]["top"][1]["label"],
        rows[0]["novelty"],
    )
    printed = cli(*command).out
    assert (
        printed.count("true: ") == (found.labels != digits[1]).sum()
        and "always guessing" in printed
    )


def test_the_sheet_shows_confident_errors_or_the_least_sure(model, digits, tmp_path, monkeypatch):
    drawn, draw = [], sheet.draw_images
    monkeypatch.setattr(sheet, "COLUMNS", 1)
    monkeypatch.setattr(
        sheet, "draw_images", lambda canvas, *what: (drawn.append(what[0]), draw(canvas, *what))
    )
    images, labels = digits[0][200:], digits[1][200:]
    found = predict(model, images, labels, plot=tmp_path / "sheet.png")
    sureness = found.probabilities.max(1)
    assert np.array_equal(drawn[0][0, 0], images[(sureness * (found.labels != labels)).argmax()])
    with pytest.raises(HybridsError, match="force"):
        predict(model, images, plot=tmp_path / "sheet.png")
    predict(model, images, plot=tmp_path / "sheet.png", force=True)
    assert (
        np.array_equal(drawn[1][0, 0], images[sureness.argmin()])
        and Image.open(tmp_path / "sheet.png").width
    )


def test_damaged_images_are_an_error_or_skipped_by_name(model, digits, tmp_path, cli):
    folder = write_folders(tmp_path / "images", digits[0][200:350], digits[1][200:350])
    files, whole = sorted(folder.glob("*/*")), predict(model, folder)
    for file in (files[0], files[-1]):
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(HybridsError, match=files[-1].name):  # From the decoding thread.
        predict(model, files[1:])
    outcome = cli("predict", save(model, tmp_path / "saved"), folder, "--skip-damaged", "--json")
    document = json.loads(outcome.out)
    assert document["skipped"] == [str(files[0]), str(files[-1])] and files[-1].name in outcome.err
    kept = [(row.image, row.label, row.true_label) for row in whole.predictions[1:-1]]
    assert [
        (row["image"], row["label"], row["true_label"]) for row in document["predictions"]
    ] == kept
    with pytest.raises(HybridsError, match="Every image"):
        predict(model, files[:1], skip_damaged=True)


def test_the_embed_command(model, digits, digits_npz, tmp_path, cli):
    folder = save(model, tmp_path / "saved")
    assert cli.json("embed", folder, digits_npz, "--out", tmp_path / "a.npz")["dimensions"] == 36
    stored = np.load(tmp_path / "a.npz")
    assert (
        np.array_equal(stored["embeddings"], embed(model, digits[0]))
        and len(stored["names"]) == 600
    )
    assert np.array_equal(stored["labels"], digits[1])
    np.save(tmp_path / "unlabelled.npy", digits[0][:3])
    cli.json("embed", folder, tmp_path / "unlabelled.npy", "--out", tmp_path / "b.npz")
    assert np.load(tmp_path / "b.npz").files == ["embeddings", "names"]
    for command, flag in (("embed", "--out"), ("predict", "--plot"), ("check", "--plot")):
        for source in (digits_npz, folder / "model.safetensors"):
            assert "being read" in cli.refuses(command, folder, digits_npz, flag, source, "--force")
