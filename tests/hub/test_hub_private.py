"""What can confirm a training image stays in a file of its own, and travels only in `to_bytes`."""

import io
import zipfile

import pytest
import safetensors.torch
import torch
from helpers import same_weights
from torch.testing import assert_close

from timm_hybrids import HybridsError, contract, save
from timm_hybrids.hub.folder import from_bytes, to_bytes
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.weights.provenance import origin_of, stamp

PRIVATE = "training_images.safetensors"
REFERENCE = {
    "mean": torch.ones(3),
    "learnt hashes": torch.arange(5),
    "learnt features": torch.eye(2),
}


@pytest.fixture(scope="module")
def model():
    model = open_model("hybrid_vit_nano_24")
    stamp(model, contract(model), REFERENCE)
    return model


def test_learnt_keys_lie_apart_and_come_back(model, tmp_path):
    folder = save(model, tmp_path / "out")
    assert set(safetensors.torch.load_file(folder / "reference.safetensors")) == {"mean"}
    assert (folder / ".gitignore").read_text() == f"{PRIVATE}\n"
    assert_close(origin_of(open_model(folder)).reference, REFERENCE)
    (folder / PRIVATE).unlink()
    assert set(origin_of(open_model(folder)).reference) == {"mean"}


@pytest.mark.parametrize("mine", [b"*.log", b"*.log\r\n", b"caf\xe9\n"])
def test_a_users_gitignore_gains_one_line(mine, model, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / ".gitignore").write_bytes(mine)
    for _ in range(2):
        rules = (save(model, folder, force=True) / ".gitignore").read_bytes()
        assert rules.startswith(mine) and rules.splitlines() == [mine.strip(), PRIVATE.encode()]


def test_bytes_hold_the_whole_model(model):
    content = to_bytes(model)
    again = from_bytes(content)
    assert same_weights(again, model) and not again.training and "file" not in again.pretrained_cfg
    assert (contract(again).status, contract(again).metrics) == ("trained", contract(model).metrics)
    assert_close(origin_of(again).reference, REFERENCE)
    assert to_bytes(model) == content and contract(from_bytes(to_bytes(again))) == contract(again)


def test_other_bytes_are_refused_or_left_packed(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    content = io.BytesIO(to_bytes(model))
    squeezed = io.BytesIO()
    with zipfile.ZipFile(squeezed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.safetensors", bytes(10_000))
    for damaged in (b"", content.getvalue()[:5000], squeezed.getvalue()):
        with pytest.raises(HybridsError, match="damaged"):
            from_bytes(damaged)
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("../stray.txt", "x")
    assert same_weights(from_bytes(content.getvalue()), model) and not list(tmp_path.iterdir())
