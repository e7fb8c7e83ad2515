"""Everything that programs may rely on. Entries in surface.json may be added, never changed or removed."""

import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np

import timm_hybrids
from timm_hybrids.cli.parser import make_parser
from timm_hybrids.models import ARCHITECTURES
from timm_hybrids.weights.registry import RECORDS

SURFACE = json.loads((Path(__file__).parent / "surface.json").read_text())


def python_names():
    def describe(thing):
        if dataclasses.is_dataclass(thing):
            return [field.name for field in dataclasses.fields(thing)]
        return list(inspect.signature(thing).parameters) if inspect.isfunction(thing) else []

    return {name: " ".join(describe(getattr(timm_hybrids, name))) for name in timm_hybrids.__all__}


def flags():
    commands = make_parser()._subparsers._group_actions[0].choices
    return {
        name: " ".join(
            sorted(action.option_strings[-1] if action.option_strings else action.metavar for action in parser._actions)
        )
        for name, parser in commands.items()
    }


def fields(document, prefix=""):
    """Dotted field names; the names of splits are the data's, so they read as *."""
    if isinstance(document, list):
        return set().union(*(fields(item, prefix) for item in document))
    if not isinstance(document, dict):
        return set()
    by_split = prefix.endswith(("by_split.", "accuracy."))
    keys = {key: prefix + ("*" if by_split else key) for key in document}
    return set(keys.values()).union(*(fields(value, keys[key] + ".") for key, value in document.items()))


def json_fields(cli, digits, folder):
    data, model = folder / "data.npz", "hybrid_vit_nano_24"
    np.savez(data, images=digits[0][:120], labels=digits[1][:120] % 2)
    commands = {
        "list": [],
        "fit": [data, "--model", "plain_cnn_24", "--epochs", 1, "--out", folder / "fit"],
        "predict": [folder / "fit", data],
        "prepare": [data, "--model", model, "--out", folder / "prepare"],
        "convert": [folder / "fit", "--out", folder / "convert"],
        "check": [folder / "fit", data],
        "probe": [data, "--model", model, "--out", folder / "probe"],
        "export": [folder / "fit", "--out", folder / "model.onnx"],
        "sheet": [model, "--input", 1, 24, 24, "--patch", 8, 8, 32],
        "compare": [
            data,
            "--models",
            "plain_cnn_24",
            "plain_cnn_24",
            "--epochs",
            1,
            "--seeds",
            0,
            "--out",
            folder / "compare",
        ],
        "inspect": [model, data, "--out", folder / "inspect"],
        "glyphs": ["--out", folder / "glyphs"],
    }
    return {name: " ".join(sorted(fields(cli.json(name, *words)))) for name, words in commands.items()}


def test_python_names_models_and_flags():
    assert python_names() == SURFACE["python"]
    assert sorted([*ARCHITECTURES, *RECORDS, "grey_adapter"]) == SURFACE["models"]
    assert flags() == SURFACE["flags"]


def test_json_fields(cli, digits, tmp_path):
    assert json_fields(cli, digits, tmp_path) == SURFACE["json"]
