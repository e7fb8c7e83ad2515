"""LiteRT files, TensorFlow Lite Micro and the C header."""

import json
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from helpers import scrambled
from torch.testing import assert_close

from timm_hybrids import HybridsError, contract, export
from timm_hybrids.deploy import header, micro, tflite_file
from timm_hybrids.weights.provenance import stamp

LABELS = (
    'say "hi"',
    "back\\",
    "*/ ??/",
    "é猫1",
    "two\nlines",
    "%s",
    "\x01" + "7",
    "a" * 300,
    "8",
    "9",
)
converts = pytest.mark.slow


@pytest.fixture(scope="module")
def flatbuffers():
    pytest.importorskip("ai_edge_quantizer")
    return pytest.importorskip("ai_edge_litert.tools.flatbuffer_utils")


def metadata(model):
    return {
        entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata
    }


def test_operators_are_named_as_micros_resolver_names_them():
    names = ["CONV_2D", "BATCH_MATMUL", "PADV2", "RELU6", "GELU", "POW"]
    assert list(map(micro.method_for, names)) == [
        "AddConv2D",
        "AddBatchMatMul",
        "AddPadV2",
        "AddRelu6",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("file", "prefix"), [("My model-2.h", "my_model_2"), ("2.h", "model_2"), ("猫.h", "model")]
)
def test_any_file_name_gives_a_c_name(file, prefix, tmp_path):
    assert header.prefix_for(tmp_path / file) == prefix


@converts
def test_a_float_file_is_exact_and_carries_its_contract(flatbuffers, tmp_path):
    one_stage = dict(embed_dims=(8,), depths=(1,), num_heads=(2,), sample_rates=(2,), strides=(5,))
    model = scrambled(
        timm.create_model(
            "edgevit_nano_24", num_classes=2, in_chans=3, img_size=(21, 26), **one_stage
        )
    )
    stamp(model, replace(contract(model), status="trained", labels=("é", "no")))
    done, x = export(model, tmp_path / "a.tflite", normalize=True), torch.rand(2, 3, 21, 26)
    runtime = tflite_file.Runtime(done.out)
    assert (done.runtime, done.arena_bytes, list(runtime.input.shape)) == (
        "LiteRT",
        None,
        [1, 21, 26, 3],
    )
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(done.out))
    assert interpreter.get_signature_list()["serving_default"] == {
        "inputs": ["images"],
        "outputs": ["output"],
    }
    assert_close(runtime(x)[0], model(2 * x - 1), atol=1e-4, rtol=0)
    held = metadata(flatbuffers.read_model(done.out))
    assert json.loads(held["labels"]) == ["é", "no"] and json.loads(held["input"])["std"] == [
        1,
        1,
        1,
    ]
    assert json.loads(held["contract"])["architecture"] == "edgevit_nano_24"
    # As Android's MetadataExtractor finds the labels.
    assert held["TFLITE_METADATA"][4:8] == b"M001" and b"labels.txt" in held["TFLITE_METADATA"]
    assert zipfile.ZipFile(done.out).read("labels.txt").decode() == "é\nno\n"


@converts
def test_a_header_holds_a_model_that_runs_in_micro(flatbuffers, fashion, tmp_path):
    pytest.importorskip("tflite_micro")
    model = timm.create_model("hybrid_vit_nano_24", pretrained=True).eval()
    stamp(model, replace(contract(model), labels=LABELS))
    images = np.stack([fashion.image(row, "white") for row in range(60_000, 60_600)])
    done = export(model, tmp_path / "my model.h", precision="int8", data=images)
    assert min(done.agreement, done.micro_agreement) >= 0.98 and not done.missing_operators
    assert done.bytes > 256 * 1024 and 50_000 < done.arena_bytes < 128_000
    numbers = done.out.read_text().partition("my_model_tflite[] = {")[2]
    content = bytes(map(int, re.findall(r"\d+", numbers)))
    stored = flatbuffers.convert_bytearray_to_object(content)
    assert len(content) == done.bytes and not any(buffer.offset for buffer in stored.buffers)
    assert "FLOAT32" not in {
        flatbuffers.type_to_name(tensor.type) for tensor in stored.subgraphs[0].tensors
    }
    assert json.loads(metadata(stored)["labels"]) == list(LABELS)
    assert done.esp32s3_arena_bytes > 111_000 + 70_000
    versions = {
        flatbuffers.opcode_to_name(stored, index): code.version
        for index, code in enumerate(stored.operatorCodes)
    }
    assert (versions["CONV_2D"], versions["FULLY_CONNECTED"], versions["SOFTMAX"]) == (3, 12, 2)

    (file := tmp_path / "a.tflite").write_bytes(content)
    expected = (
        tflite_file.Runtime(file).to_input(torch.arange(256).view(1, 1, 1, -1) / 127.5 - 1).ravel()
    )
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include <string.h>
        #include "my model.h"
        int main(void) {
            printf("%d %d %d %d|", (int)((size_t)my_model_tflite % 16), MY_MODEL_ARENA_BYTES, MY_MODEL_WIDTH,
                   (int)sizeof my_model_tflite);
            for (int pixel = 0; pixel < 256; pixel++) printf("%d ", my_model_input(pixel, 0));
            for (int i = 0; i < MY_MODEL_LABELS; i++) printf("|%s", my_model_labels[i]);
        }""")
    compilers = [
        command for command in (["cc", "-std=c11"], ["c++", "-xc++"]) if shutil.which(command[0])
    ]
    for compiler in compilers or pytest.skip("no C compiler"):
        subprocess.run(
            [*compiler, "-Wall", "-Werror", "-pedantic", "main.c", "-o", "main"],
            cwd=tmp_path,
            check=True,
        )
        facts, levels, *labels = subprocess.check_output(tmp_path / "main").decode().split("|")
        assert (facts, tuple(labels)) == (f"0 {done.arena_bytes} 24 {done.bytes}", LABELS)
        assert np.abs(np.array(levels.split(), int) - expected).max() <= 1


@converts
def test_an_operator_that_micro_lacks_is_named(flatbuffers, tmp_path, digits):
    model = scrambled(timm.create_model("plain_cnn_24"))
    model.head.fc = torch.nn.Sequential(model.head.fc, Power())
    stamp(model, replace(contract(model), status="trained"))
    with pytest.raises(HybridsError, match="Nothing was written.*lacks the operators POW"):
        export(model, tmp_path / "a.h", precision="int8", data=digits[0][:32])
    assert not (tmp_path / "a.h").exists()


class Power(torch.nn.Module):
    def forward(self, x):
        return x.abs() ** 1.3


@converts
def test_micro_runs_a_head_on_over_twenty_blocks(flatbuffers, tmp_path, digits):
    pytest.importorskip("tflite_micro")
    blocks = [(None, "pixels", 0, side) for side in range(2, 23)]
    model = scrambled(timm.create_model("branched_classifier", blocks=blocks, num_classes=3))
    assert export(
        model, tmp_path / "a.h", precision="int8", data=digits[0][:32], untrained=True
    ).arena_bytes


@converts
def test_a_header_that_breaks_a_kernels_rule_is_refused(flatbuffers, tmp_path, digits, monkeypatch):
    monkeypatch.setattr("timm_hybrids.deploy.kernel_rules.mend", lambda graph: None)
    one_stage = dict(embed_dims=(8,), depths=(1,), num_heads=(1,), sample_rates=(1,), strides=(6,))
    model = scrambled(timm.create_model("edgevit_nano_24", **one_stage))
    with pytest.raises(HybridsError, match="Nothing was written.*no zero point.*one scale"):
        export(model, tmp_path / "a.h", precision="int8", data=digits[0][:32], untrained=True)
    assert not list(tmp_path.iterdir())
