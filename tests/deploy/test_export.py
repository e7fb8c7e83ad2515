"""`export` as a public function, preprocessing inside the file, and ExecuTorch."""

import copy
import json
import logging
import os
import warnings
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from helpers import same_weights, scrambled
from PIL import Image
from torch.testing import assert_close

from timm_hybrids import HybridsError, adapt, contract, export, optimize, save
from timm_hybrids.contracts import Preprocessing, Tap
from timm_hybrids.data.images import flatten
from timm_hybrids.data.preprocess import normalize, to_pixels
from timm_hybrids.deploy import onnx_file, pte_file
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.deploy.graph import capture
from timm_hybrids.deploy.resize import Resize
from timm_hybrids.deploy.xnnpack import delegable
from timm_hybrids.inference.features import forward_embedding
from timm_hybrids.weights.provenance import stamp

X = torch.rand(3, 1, 24, 24, generator=torch.Generator().manual_seed(0))


def small(**changes):
    """A model that counts as trained."""
    model = scrambled(timm.create_model("plain_cnn_24", num_classes=changes.pop("num_classes", 3)))
    stamp(model, replace(contract(model), status="trained", **changes))
    return model


def process_state():
    root = logging.getLogger()
    logs = root.level, list(root.handlers), root.manager.disable
    return logs, list(warnings.filters), torch.get_rng_state().tolist(), os.environ.get("ORT_DISABLE_TELEMETRY")


def test_export_prints_nothing_and_leaves_no_trace(tmp_path, capfd, digits):
    model = small(labels=("0", "1", "2")).double().train()
    stamp(model, replace(contract(model), status="trained", labels=("0", "1", "2")))
    original, images = copy.deepcopy(model), [Image.fromarray(image) for image in digits[0][:20]]
    logging.disable(logging.INFO)
    try:
        before = process_state()
        done = export(model, str(tmp_path / "a.onnx"), data=images, labels=np.arange(20) % 3)
        assert process_state() == before
    finally:
        logging.disable(logging.NOTSET)
    assert capfd.readouterr() == ("", "")
    assert model.training and same_weights(model, original) and all(one.requires_grad for one in model.parameters())
    assert (done.out, done.images, done.agreement, done.accuracy_change) == (tmp_path / "a.onnx", 20, 1, 0)
    assert len(repr(replace(done, out="a.onnx"))) < 80


def test_mistakes_name_the_keyword_or_the_flag(tmp_path, cli, digits_npz, monkeypatch):
    out = tmp_path / "out" / "a.onnx"
    for model, arguments, cause in [
        (small(), {"precision": "int8"}, "give data="),
        (small(), {"precision": "fp16"}, "precision='fp16'"),
        (small(), {"max_disagreement": float("nan")}, "max_disagreement=nan"),
        (small(), {"labels": [1]}, "give data="),
        (small(), {"precision": "int8", "data": X}, "at least 16 images"),
        (timm.create_model("plain_cnn_24"), {}, "untrained=True"),
        (optimize(small(), precision="bf16"), {}, "bfloat16"),
    ]:
        with pytest.raises(HybridsError, match=cause):
            export(model, out, **arguments)
    assert "--normalize" in cli.refuses("export", "ceit_nano_24", "--out", tmp_path / "a.pte", "--preprocess")
    save(small(), folder := tmp_path / "model")
    for taken in (digits_npz, folder / "model.safetensors"):
        content = taken.read_bytes()
        cli.refuses("export", folder, "--data", digits_npz, "--out", taken, "--force")
        assert taken.read_bytes() == content
    monkeypatch.setattr(onnx_file, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(HybridsError, match="an ONNX file holds under 2 GiB"):
        export(small(), out)
    assert not out.exists()


def test_a_model_without_a_classifier_gives_its_embedding(tmp_path):
    taps = (Tap(0, 5), Tap(2, 1, 0.5))
    model = small(num_classes=0, embedding=taps)
    export(model, tmp_path / "a.onnx")
    assert_close(onnx_file.Runtime(tmp_path / "a.onnx")(X), forward_embedding(model, X, taps), atol=1e-5, rtol=0)


def random_image(draw):
    shape = (*draw.randint(9, 100, 2), draw.randint(1, 5))
    return draw.randint(0, 256, shape, np.uint8)


def as_predict_sees(pixels, how):
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return torch.tensor(to_pixels(flatten(image, how.background), how))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "lanczos"])
@pytest.mark.parametrize("crop_mode", ["center", "border", "squash"])
def test_resizing_gives_pillows_bytes(interpolation, crop_mode):
    draw = np.random.RandomState(0)
    for _ in range(40):
        channels, size = int(draw.choice([1, 3])), (24, int(draw.choice([24, 17, 31])))
        crop_pct, background = float(draw.choice([1, 0.875, 1.15])), str(draw.choice(["white", "#204060"]))
        moments = (0.3,) * channels, (0.5,) * channels
        how = Preprocessing(channels, size, *moments, interpolation, crop_pct, crop_mode, background=background)
        pixels = random_image(draw)
        resized = 255 * Resize(how)(torch.tensor(pixels)[None])[0]
        assert torch.equal(resized.round().byte(), as_predict_sees(pixels, how)), (how, pixels.shape)


def test_a_file_with_preprocessing_takes_any_image(tmp_path, cli):
    save(model := small(), tmp_path / "model", data_config={"mean": (0.3,), "crop_mode": "border"})
    cli.json("export", tmp_path / "model", "--out", tmp_path / "a.onnx", "--preprocess")
    runtime, how = onnx_file.Runtime(tmp_path / "a.onnx"), contract(tmp_path / "model").preprocessing
    assert json.loads(runtime.session.get_modelmeta().custom_metadata_map["input"]) is None
    draw = np.random.RandomState(0)
    for pixels in [np.full((1, 1, 1), 90, np.uint8), *(random_image(draw) for _ in range(50))]:
        expected = model(normalize(as_predict_sees(pixels, how), how).expand(2, -1, -1, -1))
        assert_close(runtime(torch.tensor(np.stack([pixels, pixels]))), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("edgevit_nano_24", depths=(1, 1, 1), img_size=(21, 26)),
        lambda: timm.create_model("ceit_nano_24", depth=2, img_size=(21, 26)),
        lambda: adapt(timm.create_model("test_resnet"), 3, size=40, depth=2, pool=3, invert=True),
    ],
    ids=["edgevit", "ceit", "adapter"],
)
def test_the_rewrites_for_xnnpack_are_exact(build):
    model = scrambled(build())
    x = torch.rand(2, *contract(model).preprocessing.input_size)
    delegable(graph := capture(fused_copy(model), x))
    assert_close(graph(x[:1]), model(x[:1]), atol=1e-4, rtol=0)


def test_a_pte_file_is_delegated_whole_and_carries_its_labels(tmp_path, capfd):
    pytest.importorskip("executorch")
    one_stage = dict(embed_dims=(8,), depths=(1,), num_heads=(2,), sample_rates=(2,), strides=(5,))
    model = scrambled(timm.create_model("edgevit_nano_24", num_classes=2, **one_stage))
    stamp(model, replace(contract(model), status="trained", labels=("é", "no")))
    before = process_state()
    done = export(optimize(model), tmp_path / "a.pte", normalize=True)
    assert (done.runtime, done.undelegated) == ("ExecuTorch", ())
    assert capfd.readouterr() == ("", "") and process_state() == before
    runtime = pte_file.Runtime(tmp_path / "a.pte")
    assert_close(runtime(X), model(2 * X - 1), atol=1e-4, rtol=0)
    assert json.loads(runtime.program.load_method("labels").execute([])[0]) == ["é", "no"]
    assert json.loads(runtime.program.load_method("input").execute([])[0])["std"] == [1]


def test_a_pte_file_in_int8(tmp_path, digits):
    pytest.importorskip("executorch")
    model = small(num_classes=0, embedding=(Tap(0, 5), Tap(1, 2), Tap(2, 1)))
    done = export(model, tmp_path / "a.pte", precision="int8", data=digits[0][:64])
    assert (done.int8_layers, done.layers, done.undelegated) == (1, 1, ())
    assert 0 < done.max_error < 0.02
