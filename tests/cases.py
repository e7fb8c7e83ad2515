"""The parity cases, and checkpoints saved the way their publishers save them."""

import argparse
import json
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from helpers import large
from parity import synthetic

NAMES = sorted(path.stem for path in (Path(__file__).parent / "parity").glob("*.json"))
_LARGE = ("ceit_s", "ceit_b", "ceit_tiny_patch16_384", "edgevit_s")
BY_SIZE = [large(name) if name.startswith(_LARGE) else name for name in NAMES]


@cache
def case(name):
    return json.loads((Path(__file__).parent / "parity" / f"{name}.json").read_text())


@lru_cache(8)
def _tensors(name):
    return synthetic.state_dict(case(name)["layout"], case(name)["seed"])


def tensors(name):
    return {key: value.clone() for key, value in _tensors(name).items()}


def as_easycv(name):
    """The authors' EdgeViT case under EasyCV's keys."""
    return {
        f"backbone.{key}".replace("backbone.head", "head_0.fc_cls"): value
        for key, value in tensors(name).items()
    }


def images(name):
    return synthetic.images(case(name)["input_shape"], case(name)["seed"])


def error(model, name, mode="eval"):
    """The largest distance of the model's logits from the published implementation's."""
    dtype = next(model.parameters()).dtype
    with torch.no_grad():
        logits = model.train(mode == "train")(images(name).to(dtype))
    return (
        (logits[:, :16].double() - torch.tensor(case(name)[f"{mode}_logits"], dtype=torch.float64))
        .abs()
        .max()
    )


BIRDER = {
    "class_to_idx": {f"bird {index}": index for index in reversed(range(371))},
    "rgb_stats": {"mean": (0.52, 0.51, 0.46), "std": (0.2, 0.21, 0.24)},
    "signature": {
        "inputs": [{"data_shape": [0, 3, 256, 256]}],
        "outputs": [{"data_shape": [0, 371]}],
    },
}


def publish(name, path):
    if name.startswith("easycv"):
        stored = {
            "meta": {"epoch": 300, "top1": np.float64(77.6)},
            "state_dict": tensors(name),
            "optimizer": {},
        }
    elif name.startswith("birder"):
        stored = {"state": tensors(name), **BIRDER}
    else:
        args = argparse.Namespace(
            model=case(name)["model"], output_dir=Path("out"), input_size=224, lr=5e-4
        )
        stored = {"model": tensors(name), "optimizer": {}, "epoch": 299, "args": args}
    torch.save(stored, path)
    return path
