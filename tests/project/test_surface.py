"""The JSON fields that docs/commands.md names exist."""

import re

import numpy as np
import pytest
from conftest import ROOT

LINES = {
    "list": "",
    "fit": "data.npz --model plain_cnn_24 --epochs 1 --out out",
    "predict": "hybrid_vit_nano_24 data.npz",
    "embed": "hybrid_vit_nano_24 data.npz --out out.npz",
    "prepare": "data.npz --model hybrid_vit_nano_24 --out out",
    "convert": "stored --out out",
    "check": "hybrid_vit_nano_24 data.npz",
    "probe": "data.npz --model hybrid_vit_nano_24 --out out",
    "export": "stored --out out.onnx",
    "sheet": "hybrid_vit_nano_24",
    "compare": "data.npz --models plain_cnn_24 plain_cnn_24 --epochs 1 --seeds 0 --out out",
    "inspect": "hybrid_vit_nano_24 data.npz --out out",
    "glyphs": "--out out",
}


def keys(document):
    if isinstance(document, dict):
        return set(document) | keys(list(document.values()))
    return set().union(*map(keys, document)) if isinstance(document, list) else set()


@pytest.mark.parametrize("command", LINES)
def test_the_json_has_the_manuals_fields(command, cli, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("timm_hybrids.data.glyphs.SCENES", {"train": 1, "test": 1})
    np.savez("data.npz", images=digits[0][:60], labels=digits[1][:60] % 2)
    words = [
        ROOT / "tests/fixtures/format2" if word == "stored" else word
        for word in LINES[command].split()
    ]
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    (row,) = [line for line in page.splitlines() if line.startswith(f"| [`{command}`]")]
    shown = set(re.findall(r"`(\w+)`", row.split("|")[3]))
    assert shown and shown <= keys(cli.json(command, *words))
