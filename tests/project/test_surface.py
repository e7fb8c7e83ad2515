"""Everything that programs may rely on. Entries in surface.json may be added, never changed or removed."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np

import timm_hybrids
from timm_hybrids.cli.parser import make_parser
from timm_hybrids.models import ARCHITECTURES
from timm_hybrids.weights.registry import RECORDS

SURFACE = json.loads((Path(__file__).parents[1] / "surface.json").read_text())


def python_names():
    """Each function's or estimator's parameters, and each result's fields."""

    def describe(thing):
        if dataclasses.is_dataclass(thing):
            return [field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")]
        return list(inspect.signature(thing).parameters) if is_called(thing) else []

    return {name: " ".join(describe(getattr(timm_hybrids, name))) for name in timm_hybrids.__all__}


def is_called(thing):
    return inspect.isfunction(thing) or hasattr(thing, "get_params")


def commands():
    return make_parser()._subparsers._group_actions[0].choices


def flag_name(action):
    return action.option_strings[-1] if action.option_strings else action.metavar


def flags():
    return {name: " ".join(sorted(map(flag_name, parser._actions))) for name, parser in commands().items()}


def defaults():
    """Also which parameters are positional, since a program may pass them so."""
    public = {name: getattr(timm_hybrids, name) for name in timm_hybrids.__all__}
    called = {name: thing for name, thing in public.items() if is_called(thing)}
    called["FitResult.save"] = timm_hybrids.FitResult.save
    found = {}
    for name, thing in called.items():
        signature = inspect.signature(thing)
        bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
        found[name] = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    for name, parser in commands().items():
        given = [
            action
            for action in parser._actions
            if action.default not in (None, False, argparse.SUPPRESS) or type(action.default) is int
        ]
        found[f"timm-hybrids {name}"] = " ".join(sorted(f"{flag_name(action)}={action.default}" for action in given))
    return found


def fields(document, prefix=""):
    """Dotted field names; the names of splits and classes are the data's, so they read as *."""
    if isinstance(document, list):
        return set().union(*(fields(item, prefix) for item in document))
    if not isinstance(document, dict):
        return set()
    by_split = prefix.endswith(("by_split.", "accuracy.", "scores.", "per_class."))
    keys = {key: prefix + ("*" if by_split else key) for key in document}
    return set(keys.values()).union(*(fields(value, keys[key] + ".") for key, value in document.items()))


def json_fields(cli, digits, folder):
    data, model = folder / "data.npz", "hybrid_vit_nano_24"
    np.savez(data, images=digits[0][:120], labels=digits[1][:120] % 2)
    runs = {
        "list": [],
        "fit": [data, "--model", "plain_cnn_24", "--epochs", 1, "--out", folder / "fit"],
        "predict": [folder / "fit", data],
        "embed": [folder / "fit", data, "--out", folder / "embeddings.npz"],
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
    return {name: " ".join(sorted(fields(cli.json(name, *words)))) for name, words in runs.items()}


def test_python_names_models_and_flags():
    assert python_names() == SURFACE["python"]
    assert sorted([*ARCHITECTURES, *RECORDS, "grey_adapter"]) == SURFACE["models"]
    assert flags() == SURFACE["flags"]
    assert defaults() == SURFACE["defaults"]


def test_json_fields(cli, digits, tmp_path):
    assert json_fields(cli, digits, tmp_path) == SURFACE["json"]
