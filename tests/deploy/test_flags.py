"""What `fit` writes, in a file, with the flag for unfamiliar images."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from torch.testing import assert_close

from timm_hybrids import HybridsError, export, fit, predict, save
from timm_hybrids.deploy import tflite_file
from timm_hybrids.deploy.graph import aten, capture
from timm_hybrids.deploy.ranks import without_topk
from timm_hybrids.deploy.xnnpack import delegable
from timm_hybrids.inference.predictor import Predictor
from timm_hybrids.weights.provenance import origin_of

pytestmark = pytest.mark.filterwarnings("ignore:.*blank")
SMALL = {"backbones": ["hybrid_vit_micro_24"], "max_parameters": 80_000}


def wide(images):
    """As a sensor gives them that uses a narrow band of its 16 bits."""
    return (20_000 + 4 * images.astype(int)).astype(np.uint16)


@pytest.fixture(scope="module")
def classifier(digits):
    # The digits are in the order of their writers, so every fourth is a fair sample.
    return fit(wide(digits[0][::4]), digits[1][::4], **SMALL).model


@pytest.fixture(scope="module")
def detector(digits):
    return fit(wide(digits[0][digits[1] == 0][:30]), method="one-class", **SMALL).model


@pytest.fixture(scope="module")
def mix(digits):
    noise = np.random.RandomState(0).randint(0, 256, (10, 24, 24))
    blank = np.linspace(0, 255, 10).repeat(24 * 24).reshape(noise.shape)
    return wide(np.concatenate([digits[0][1:400:4], noise, blank]))


def as_stated(given, images):
    return ((images[:, None] / given["divisor"] - given["mean"][0]) / given["std"][0]).astype(
        np.float32
    )


def in_onnx(path, images):
    """As a user would, with onnxruntime and NumPy alone."""
    session = onnxruntime.InferenceSession(path)
    x = as_stated(json.loads(session.get_modelmeta().custom_metadata_map["input"]), images)
    return dict(
        zip(
            (one.name for one in session.get_outputs()),
            session.run(None, {"images": x}),
            strict=True,
        )
    )


def test_a_classifiers_flag_is_predicts(classifier, mix, tmp_path):
    done = export(classifier, tmp_path / "a.onnx", novelty=True, false_alarm_rate=0.1)
    found, expected = in_onnx(done.out, mix), predict(classifier, mix, false_alarm_rate=0.1)
    assert (
        tuple(found) == done.outputs == ("output", "novelty", "unfamiliar")
        and done.flag_agreement == 1
    )
    assert_close(found["novelty"], expected.novelty, atol=0.01, rtol=0, check_dtype=False)
    assert (
        np.array_equal(found["unfamiliar"], expected.unfamiliar) and found["unfamiliar"][100:].all()
    )
    assert 0 < found["unfamiliar"][:100].mean() < 0.5


@pytest.mark.slow
def test_a_threshold_takes_the_place_of_the_rate(classifier, mix, tmp_path):
    threshold = float(np.median(predict(classifier, mix).novelty)) + 1e-3
    done = export(classifier, tmp_path / "a.onnx", threshold=threshold)
    stored = onnxruntime.InferenceSession(done.out).get_modelmeta().custom_metadata_map["novelty"]
    assert done.threshold == json.loads(stored)["threshold"] == threshold
    expected = predict(classifier, mix, threshold=threshold).unfamiliar
    assert np.array_equal(in_onnx(done.out, mix)["unfamiliar"], expected)


def test_a_detector_refuses_what_it_cannot_use(detector, mix, tmp_path):
    int8 = {"precision": "int8", "data": mix}
    with pytest.raises(HybridsError, match="max_disagreement.*leave it out"):
        export(detector, tmp_path / "a.onnx", max_disagreement=0.1, **int8)
    with pytest.raises(HybridsError, match="leave out labels"):
        export(detector, tmp_path / "a.onnx", labels=["good"] * len(mix), **int8)


@pytest.mark.slow
def test_the_flag_holds_in_int8(classifier, mix, digits, tmp_path):
    done = export(
        classifier, tmp_path / "a.onnx", novelty=True, precision="int8", data=wide(digits[0][:128])
    )
    assert done.int8_layers and done.flag_agreement >= 0.97
    assert (
        np.mean(in_onnx(done.out, mix)["unfamiliar"] == predict(classifier, mix).unfamiliar) >= 0.97
    )


def test_a_detector_always_has_the_flag_and_a_map(detector, mix, tmp_path):
    found, expected = (
        in_onnx(export(detector, tmp_path / "a.onnx").out, mix),
        predict(detector, mix, maps=True),
    )
    assert (
        np.array_equal(found["unfamiliar"], expected.unfamiliar)
        and 0 < found["unfamiliar"].mean() < 1
    )
    assert_close(found["map"], np.stack(expected.maps), atol=1e-3, rtol=1e-3)


def test_without_the_flag_the_report_says_so_and_opencv_opens_the_file(
    classifier, mix, tmp_path, cli
):
    save(classifier, tmp_path / "model")
    assert (
        "will answer for any image"
        in cli("export", tmp_path / "model", "--out", tmp_path / "a.onnx").out
    )
    given = (
        onnxruntime.InferenceSession(tmp_path / "a.onnx")
        .get_modelmeta()
        .custom_metadata_map["input"]
    )
    net = cv2.dnn.readNetFromONNX(str(tmp_path / "a.onnx"))
    net.setInput(as_stated(json.loads(given), mix[:1]))
    chances = torch.tensor(net.forward("output")).softmax(1).numpy()
    assert_close(chances, predict(classifier, mix[:1]).probabilities, atol=1e-4, rtol=0)


def test_the_flag_needs_a_reference_and_a_rate(classifier, tmp_path):
    with pytest.raises(HybridsError, match="no reference"):
        export(timm.create_model("plain_cnn_24"), tmp_path / "a.onnx", novelty=True, untrained=True)
    with pytest.raises(HybridsError, match="false_alarm_rate"):
        export(classifier, tmp_path / "a.onnx", novelty=True, false_alarm_rate=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["classifier", "detector"])
def test_the_rewrites_for_litert_keep_the_score(kind, request):
    origin = origin_of(model := request.getfixturevalue(kind))
    flagged = Predictor(model, origin.contract.preprocessing, origin.reference, 0.01).eval()
    without_topk(graph := capture(flagged, x := torch.rand(2, 1, 24, 24)))
    delegable(graph, own_layout=False)
    assert not {aten.topk.default, aten.linalg_vector_norm.default} & {
        node.target for node in graph.graph.nodes
    }
    assert_close(graph(x[:1]), flagged(x[:1]), atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_the_flag_runs_in_micro(classifier, mix, digits, tmp_path, capfd):
    pytest.importorskip("tflite_micro")
    done = export(
        classifier,
        tmp_path / "a.tflite",
        novelty=True,
        precision="int8",
        data=wide(digits[0][:200]),
    )
    assert done.arena_bytes and done.micro_agreement >= 0.98 and done.flag_agreement >= 0.97
    assert capfd.readouterr() == ("", "")
    assert tuple(one.name for one in tflite_file.Runtime(done.out).outputs) == done.outputs


@pytest.mark.slow
def test_a_detector_in_executorch(detector, digits, tmp_path):
    pytest.importorskip("executorch")
    done = export(detector, tmp_path / "a.pte", data=wide(digits[0][400:440]))
    assert done.outputs[-1] == "map" and done.flag_agreement == 1 and done.max_error < 1e-4
