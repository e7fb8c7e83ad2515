"""`export` as a public function, preprocessing inside the file, and ExecuTorch."""

import copy
import json
import logging
import os
import warnings
from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
from helpers import is_older, python, same_weights, scrambled
from PIL import Image
from torch.testing import assert_close

from timm_hybrids import HybridsError, adapt, contract, export, optimize, predict, save
from timm_hybrids.contracts import Preprocessing, Tap
from timm_hybrids.data.pixels import to_picture
from timm_hybrids.data.preprocess import decode, normalize, to_pixels
from timm_hybrids.data.reader import as_dataset
from timm_hybrids.deploy import onnx_file, pte_file, tflite_file
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.deploy.graph import capture
from timm_hybrids.deploy.resize import Resize, pixel_dtype
from timm_hybrids.deploy.served import Served, left_to_the_caller
from timm_hybrids.deploy.xnnpack import delegable
from timm_hybrids.inference.features import forward_embedding
from timm_hybrids.inference.learnt import HASHES, image_hashes
from timm_hybrids.weights.provenance import stamp

X = torch.rand(3, 1, 24, 24, generator=torch.Generator().manual_seed(0))
READ_PTE = """
from executorch.runtime import Runtime
program = Runtime.get().load_program("a.pte")
for name in ("labels", "input"):
    print(*program.load_method(name).execute([]))
"""


def small(**changes):
    """A model that counts as trained."""
    model = scrambled(timm.create_model("plain_cnn_24", num_classes=changes.pop("num_classes", 3)))
    stamp(model, replace(contract(model), status="trained", **changes))
    return model


def process_state():
    root = logging.getLogger()
    logs = root.level, list(root.handlers), root.manager.disable
    return (
        logs,
        list(warnings.filters),
        torch.get_rng_state().tolist(),
        os.environ.get("ORT_DISABLE_TELEMETRY"),
    )


@pytest.mark.xfail(is_older("torch", "2.12"), reason="torch's exporter logs warnings of its own")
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
    assert (
        model.training
        and same_weights(model, original)
        and all(one.requires_grad for one in model.parameters())
    )
    assert (done.out, done.images, done.agreement, done.accuracy_change) == (
        tmp_path / "a.onnx",
        20,
        1,
        0,
    )
    assert len(repr(replace(done, out="a.onnx"))) < 80


def test_mistakes_name_the_keyword_or_the_flag(tmp_path, cli, digits_npz, monkeypatch):
    out = tmp_path / "out" / "a.onnx"
    embedder = small(num_classes=0, embedding=(Tap(0, 5),))
    for model, arguments, cause in [
        (small(), {"precision": "int8"}, "give data="),
        (small(), {"precision": "fp16"}, "precision='fp16'"),
        (small(), {"max_disagreement": float("nan")}, "max_disagreement=nan"),
        (small(), {"labels": [1]}, "give data="),
        (small(), {"device": "cpu"}, "device=.*give data="),
        (small(), {"max_disagreement": 0.1}, "max_disagreement= is for precision='int8'"),
        (small(), {"false_alarm_rate": 0.01}, "false_alarm_rate=.*add novelty=True"),
        (small(), {"false_alarm_rate": 0.1, "threshold": 2}, "not both"),
        (small(), {"threshold": float("nan")}, "threshold"),
        (embedder, {"precision": "int8", "data": X, "max_disagreement": 0.1}, "gives neither"),
        (embedder, {"data": X, "labels": [1, 2, 3]}, "leave out labels="),
        (embedder, {"data": X, "device": "cpu"}, "leave out device="),
        (small(), {"precision": "int8", "data": X}, "at least 16 images"),
        (timm.create_model("plain_cnn_24"), {}, "untrained=True"),
        (
            timm.create_model("edgevit_nano_24", pretrained=True, num_classes=3),
            {},
            "untrained head.*untrained=True",
        ),
        (optimize(small(), precision="bf16"), {}, "bfloat16"),
    ]:
        with pytest.raises(HybridsError, match=cause):
            export(model, out, **arguments)
    for name, flags, fix in [
        ("a.pte", ["--preprocess"], "--normalize"),
        ("a.tflite", ["--preprocess"], "--normalize"),
        ("a.tflite", ["--max-disagreement", 0.1], "leave out --max-disagreement"),
        ("a.onnx", ["--precision", "int8"], "--data"),
        ("a.onnx", ["--false-alarm-rate", 0.01], "add --novelty"),
        ("a.onnx", ["--device", "cpu"], "--data"),
        ("a.h", [], "--precision int8"),
        ("a.mlmodel", [], ".onnx, .tflite"),
        ("onnx", [], ".onnx, .tflite"),
    ]:
        assert fix in cli.refuses("export", "ceit_nano_24", "--out", tmp_path / name, *flags)
    save(small(), folder := tmp_path / "model")
    for taken in (digits_npz, folder / "model.safetensors"):
        content = taken.read_bytes()
        cli.refuses("export", folder, "--data", digits_npz, "--out", taken, "--force")
        assert taken.read_bytes() == content
    monkeypatch.setattr(onnx_file, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(HybridsError, match="an ONNX file holds under 2 GiB"):
        export(small(), out)
    assert not out.exists()


def test_a_missing_package_is_named_with_the_way_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr("timm_hybrids.deploy.backend.find_spec", lambda _: None)
    with pytest.raises(HybridsError, match=r'In a clone.*pip install "\.\[export\]".*a wheel'):
        export(small(), tmp_path / "a.onnx")
    monkeypatch.setattr("timm_hybrids.deploy.backend.find_spec", lambda _: True)
    monkeypatch.setattr(tflite_file, "find_spec", lambda _: None)
    with pytest.raises(HybridsError, match="converter is not installed.*x86-64 Linux"):
        export(small(), tmp_path / "a.tflite")


def test_export_imports_nothing_private_from_torch_ao():
    code = "import sys, timm_hybrids.api.export; print(*sys.modules)"
    modules = python(code).stdout.split()
    assert "timm_hybrids.deploy.pte_file" in modules
    assert "torch.ao.quantization.fx._decomposed" not in modules


def test_a_file_that_changes_many_predictions_is_not_written(tmp_path, monkeypatch, digits):
    """The outputs are so close together that the largest error alone would let it pass."""
    model = small()
    torch.nn.init.zeros_(model.head.fc.weight)
    model.head.fc.bias.data = torch.tensor([1e-5, 0, 0])
    other = copy.deepcopy(model)
    other.head.fc.bias.data = torch.tensor([0, 1e-5, 0])
    monkeypatch.setattr("timm_hybrids.deploy.export.fused_copy", lambda _: other)
    with pytest.raises(HybridsError, match="Nothing was written.*100% of the predictions"):
        export(model, tmp_path / "a.onnx", data=digits[0][:20])


def test_a_damaged_image_is_found_before_the_model_is_exported(tmp_path, monkeypatch):
    (tmp_path / "bad.png").write_bytes(b"words")
    monkeypatch.setattr(onnx_file, "write", lambda *_: pytest.fail("the export began"))
    with pytest.raises(HybridsError, match="bad.png"):
        export(small(), tmp_path / "a.onnx", data=tmp_path / "bad.png")


def test_a_model_without_a_classifier_gives_its_embedding(tmp_path):
    taps = (Tap(0, 5), Tap(2, 1, 0.5))
    model = small(num_classes=0, embedding=taps)
    export(model, tmp_path / "a.onnx")
    assert_close(
        onnx_file.Runtime(tmp_path / "a.onnx")(X)[0],
        forward_embedding(model, X, taps),
        atol=1e-5,
        rtol=0,
    )


def test_accuracy_leaves_out_training_images_and_the_file_tells_nothing_of_them(tmp_path, digits):
    model, images = small(), digits[0][:30]
    hashes = image_hashes(torch.tensor(images[:20, None]))
    private = {
        "training_data": "/home/someone/secret/parts",
        "command": "timm-hybrids fit ../secret/parts",
    }
    stamp(model, replace(contract(model), labels=("0", "1", "2"), **private), {HASHES: hashes})
    labels = model(torch.tensor(images[:, None]) / 127.5 - 1).argmax(1).numpy()
    labels[25:] = (labels[25:] + 1) % 3
    done = export(model, tmp_path / "a.onnx", data=images, labels=labels)
    assert (done.images, done.accuracy_images, done.accuracy) == (30, 10, 0.5)
    content = done.out.read_bytes()
    assert done.bytes == len(content) and b"parts" in content and b"secret" not in content
    assert not any(
        one.tobytes() in content or str(one).encode() in content for one in hashes.numpy()
    )
    assert export(model, tmp_path / "b.onnx", data=images[:20], labels=labels[:20]).accuracy is None


@pytest.mark.parametrize("built_in", ["nothing", "normalization", "everything"])
@pytest.mark.parametrize(
    ("kind", "levels", "order"),
    [
        (np.uint8, (40, 90), {}),
        (np.uint8, (40, 90), {"levels_last": True, "crop_mode": "border"}),
        (np.uint8, (40, 90), {"levels_last": True, "clips": True}),
        (np.uint16, (30_000, 31_000), {}),
    ],
)
def test_levels_are_applied_whatever_is_built_in(built_in, kind, levels, order):
    model, draw = small(), np.random.RandomState(0)
    how = replace(
        contract(model).preprocessing,
        levels=levels,
        pixel_type="8-bit" if kind is np.uint8 else "integer",
        **order,
    )
    known, given = replace(contract(model), preprocessing=how), left_to_the_caller(how, built_in)
    shape = (3, 24, 24, 1) if given else (3, 41, 30, 3)
    raw = draw.uniform(levels[0] - 15, levels[1] + 15, shape).astype(kind)
    if given:
        x = (
            torch.tensor((raw / given["divisor"] - given["mean"]) / given["std"])
            .float()
            .permute(0, 3, 1, 2)
        )
    else:
        x = Resize(how)(torch.tensor(raw.astype(float)).to(pixel_dtype(how)))
    expected = model(normalize(decode(as_dataset(raw), range(3), how), how))
    assert_close(Served(model, known, built_in)(x)[0], expected, atol=1e-4, rtol=0)


def test_a_file_that_resizes_takes_16_bit_values_as_they_are(tmp_path):
    how = replace(contract(small()).preprocessing, levels=(30_000, 31_000), pixel_type="integer")
    model, raw = (
        small(preprocessing=how),
        np.random.RandomState(0).randint(30_000, 31_000, (2, 31, 50, 1), np.uint16),
    )
    runtime = onnx_file.Runtime(export(model, tmp_path / "a.onnx", preprocess=True).out)
    chances = runtime(torch.tensor(raw.astype(np.float32)))[0].softmax(1)
    assert_close(chances.numpy(), predict(model, raw).probabilities, atol=1e-5, rtol=0)


def random_image(draw):
    shape = (*draw.randint(9, 100, 2), draw.randint(1, 5))
    return draw.randint(0, 256, shape, np.uint8)


def as_predict_sees(pixels, how):
    colours, alpha = (pixels, None) if pixels.shape[2] % 2 else (pixels[..., :-1], pixels[..., -1:])
    return torch.tensor(to_pixels(to_picture(colours, alpha, how.background), how))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "lanczos"])
@pytest.mark.parametrize("crop_mode", ["center", "border", "squash"])
def test_resizing_gives_pillows_bytes(interpolation, crop_mode):
    draw = np.random.RandomState(0)
    for _ in range(40):
        channels, size = int(draw.choice([1, 3])), (24, int(draw.choice([24, 17, 31])))
        crop_pct, background = (
            float(draw.choice([1, 0.875, 1.15])),
            str(draw.choice(["white", "#204060"])),
        )
        moments = (0.3,) * channels, (0.5,) * channels
        how = Preprocessing(
            channels, size, *moments, interpolation, crop_pct, crop_mode, background=background
        )
        pixels = random_image(draw)
        resized = 255 * Resize(how)(torch.tensor(pixels)[None])[0]
        assert torch.equal(resized.round().byte(), as_predict_sees(pixels, how)), (
            how,
            pixels.shape,
        )


def test_a_file_with_preprocessing_takes_any_image(tmp_path, cli):
    save(model := small(), tmp_path / "model", data_config={"mean": (0.3,), "crop_mode": "border"})
    cli.json("export", tmp_path / "model", "--out", tmp_path / "a.onnx", "--preprocess")
    runtime, how = (
        onnx_file.Runtime(tmp_path / "a.onnx"),
        contract(tmp_path / "model").preprocessing,
    )
    assert json.loads(runtime.session.get_modelmeta().custom_metadata_map["input"]) is None
    nodes = onnx.load(tmp_path / "a.onnx").graph.node
    transposed = {node.output[0] for node in nodes if node.op_type == "Transpose"}
    # ONNX Runtime 1.17 would not open the file.
    assert not any(transposed & set(node.input) for node in nodes if node.op_type == "MatMul")
    draw = np.random.RandomState(0)
    for pixels in [np.full((1, 1, 1), 90, np.uint8), *(random_image(draw) for _ in range(50))]:
        expected = model(normalize(as_predict_sees(pixels, how), how).expand(2, -1, -1, -1))
        assert_close(
            runtime(torch.tensor(np.stack([pixels, pixels])))[0], expected, atol=1e-5, rtol=0
        )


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
    assert_close(graph(x[:1])[0], model(x[:1]), atol=1e-4, rtol=0)


@pytest.mark.slow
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
    assert_close(runtime(X)[0], model(2 * X - 1), atol=1e-4, rtol=0)
    held = python(READ_PTE, cwd=tmp_path).stdout.splitlines()
    assert json.loads(held[0]) == ["é", "no"] and json.loads(held[1])["std"] == [1]


@pytest.mark.slow
def test_a_pte_file_in_int8(tmp_path, digits):
    pytest.importorskip("executorch")
    model = small(num_classes=0, embedding=(Tap(0, 5), Tap(1, 2), Tap(2, 1)))
    done = export(model, tmp_path / "a.pte", precision="int8", data=digits[0][:64])
    assert (done.int8_layers, done.layers, done.undelegated) == (1, 1, ())
    assert 0 < done.max_error < 0.02
