"""What `fit` writes opens offline in stock timm and in transformers, and its card's snippets run."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import python_with_own_hub, some_digits, write_folders
from PIL import Image

from timm_hybrids import contract, fit, predict
from timm_hybrids.data.preprocess import decode, to_floats
from timm_hybrids.data.reader import as_dataset

pytestmark = pytest.mark.filterwarnings("ignore:Too few|The model is not clearly|Unfamiliar images")
RELOAD = """
import safetensors.torch, timm, torch, transformers

for name in ("colour", "16-bit"):
    stored = safetensors.torch.load_file(f"{name}.safetensors")
    model = timm.create_model(f"local-dir:{name}", pretrained=True).eval()
    wrapped = transformers.AutoModelForImageClassification.from_pretrained(name)
    for logits in (model(stored["inputs"]), wrapped(stored["inputs"]).logits):
        torch.testing.assert_close(logits.softmax(1), stored["probabilities"], atol=1e-4, rtol=0)
    assert wrapped.config.id2label == {0: "one", 1: "zero"}
stored = safetensors.torch.load_file("detector.safetensors")
model = timm.create_model("local-dir:detector", pretrained=True).eval()
torch.testing.assert_close(model(stored["inputs"])[:, 0], stored["novelty"], atol=1e-3, rtol=1e-3)
"""


@pytest.fixture(scope="module")
def fitted(digits, tmp_path_factory):
    """A folder with the models, and for each classifier a training image of the class "zero"."""
    root, (images, numbers) = tmp_path_factory.mktemp("fitted"), some_digits(digits, 5, 5)
    large = np.stack([Image.fromarray(image).resize((40, 40)) for image in images])
    forms = {
        "colour": (large[..., None] * [1, 0.6, 0.2]).astype(np.uint8),
        "16-bit": images.astype(np.uint16) + 30_000,
    }
    for name, pixels in forms.items():
        data = write_folders(root / f"{name} images", pixels, np.array(["zero", "one"])[numbers])
        model = fit(data, backbones=["edgevit_nano_24"], out=root / name).model
        inputs = to_floats(decode(as_dataset(data), range(10), contract(model).preprocessing))
        tensors = {
            "inputs": inputs.contiguous(),
            "probabilities": torch.tensor(predict(model, data).probabilities),
        }
        safetensors.torch.save_file(tensors, root / f"{name}.safetensors")
        Image.fromarray(pixels[0]).save(root / name / "image.png")
    good = some_digits(digits, 20)[0]
    model = fit(
        good, method="one-class", backbones=["edgevit_nano_24"], out=root / "detector"
    ).model
    tensors = {
        "inputs": to_floats(torch.tensor(images[:, None])),
        "novelty": torch.tensor(predict(model, images).novelty),
    }
    safetensors.torch.save_file(tensors, root / "detector.safetensors")
    Image.fromarray(images[-1]).save(root / "detector/image.png")
    return root


def test_colour_size_and_levels_are_kept(fitted):
    colour, deep = (contract(fitted / name).preprocessing for name in ("colour", "16-bit"))
    assert (colour.input_size, colour.levels, deep.input_size) == ((3, 40, 40), None, (1, 24, 24))
    assert 29_900 < deep.levels[0] <= 30_000 and 30_255 <= deep.levels[1] < 30_355


def test_they_reload_offline_in_timm_and_transformers(fitted):
    done = python_with_own_hub(RELOAD, fitted, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("colour", r"zero [\d.]+\nzero\n"),
        ("16-bit", r"zero [\d.]+\n"),
        ("detector", r"[\d.]+ True\n"),
    ],
)
def test_the_cards_snippets_run(name, lines, fitted, monkeypatch, capsys):
    monkeypatch.chdir(fitted / name)
    card = (fitted / name / "README.md").read_text(encoding="utf-8")
    for snippet in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(snippet, {})
    assert re.fullmatch(lines, capsys.readouterr().out)
    assert "| edgevit_nano_24.fashion_mnist |" in card
    assert ("hold features of patches" in card) == (name == "detector")
