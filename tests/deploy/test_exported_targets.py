"""Models that give a number or tags, in a file."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from timm_hybrids import HybridsError, contract, export, fit, predict
from timm_hybrids.deploy import onnx_file, tflite_file
from timm_hybrids.deploy.fuse import frozen_copy
from timm_hybrids.weights.provenance import stamp

SMALL = {"backbones": ["hybrid_vit_micro_24"], "max_parameters": 80_000}


@pytest.fixture(scope="module")
def gauge(digits):
    """Its readings are large, and lie close together."""
    images, labels = digits
    return fit(images[:120], 1000.05 + 0.1 * labels[:120], **SMALL).model


@pytest.fixture(scope="module")
def tagger(digits):
    images, labels = digits
    tags = np.stack([labels % 2 == 0, labels < 3, labels > 6], axis=1)
    return fit(images[:120], tags[:120], **SMALL).model


def output_of(runtime, images):
    """Of a file that was written with `normalize`."""
    return runtime(torch.tensor(images[:, None] / 255).float())[0]


def tags_of(model, logits):
    return logits.sigmoid().numpy() >= contract(model).tag_thresholds


def test_a_number_in_onnx_is_predicts(gauge, digits, tmp_path):
    images = digits[0][200:240]
    done = export(gauge, tmp_path / "a.onnx", normalize=True, data=images)
    values = output_of(onnx_file.Runtime(done.out), images)[:, 0].numpy()
    assert np.abs(values - predict(gauge, images).values).max() < 1e-3
    assert done.agreement is None and done.number_error < 1e-3


@pytest.mark.slow
def test_int8_is_refused_where_it_is_coarser_than_the_model(gauge, digits, tmp_path):
    precise = frozen_copy(gauge)
    stamp(precise, replace(contract(gauge), error_bound=1e-5))
    with pytest.raises(HybridsError, match="Nothing was written.*error bound is only 1e-05"):
        export(precise, tmp_path / "a.onnx", precision="int8", data=digits[0][:32])


@pytest.mark.slow
def test_tags_in_int8_onnx_are_predicts(tagger, digits, tmp_path):
    done = export(
        tagger, tmp_path / "a.onnx", normalize=True, precision="int8", data=digits[0][:200]
    )
    images = digits[0][200:400]
    tags = tags_of(tagger, output_of(onnx_file.Runtime(done.out), images))
    assert (tags == predict(tagger, images).tags).all(1).mean() >= 0.95
    assert done.int8_layers and done.agreement >= 0.95 and done.accuracy is None


@pytest.mark.slow
def test_a_number_in_a_header(gauge, digits, tmp_path):
    pytest.importorskip("litert_torch")
    done = export(gauge, tmp_path / "a.h", normalize=True, precision="int8", data=digits[0][:160])
    text = done.out.read_text()
    assert "A_ERROR_BOUND" in text and "a_best" not in text
    numbers = re.findall(r"\d+", text.partition("a_tflite[] = {")[2])
    file = tmp_path / "a.tflite"
    file.write_bytes(bytes(map(int, numbers)))
    images = digits[0][200:300]
    values = output_of(tflite_file.Runtime(file), images)[:, 0].numpy()
    errors = np.abs(values - predict(gauge, images).values)
    assert max(np.quantile(errors, 0.9), done.number_error) < 0.25 * contract(gauge).error_bound


@pytest.mark.slow
def test_tags_in_int8_litert(tagger, digits, tmp_path):
    pytest.importorskip("litert_torch")
    data = digits[0][:160]
    done = export(tagger, tmp_path / "a.tflite", normalize=True, precision="int8", data=data)
    images = digits[0][200:400]
    tags = tags_of(tagger, output_of(tflite_file.Runtime(done.out), images))
    assert (tags == predict(tagger, images).tags).all(1).mean() >= 0.93
    assert done.agreement >= 0.93 and not done.missing_operators
