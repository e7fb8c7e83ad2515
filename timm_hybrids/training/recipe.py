"""The settings of training in epochs, and their defaults."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Literal

import torch
from torch import nn

from ..models.macs import count_parameters

# Up to so many images, pretrained weights are trained gently, and every fold is fine-tuned.
FEW_IMAGES = 1000
# How many images training on many labels may see in all: under half an hour on two cores.
IMAGES_SEEN = {"fp32": 720_000, "bf16": 1_250_000}

# What training starts from: any model, pretrained weights with few labels, a fitted head, or the
# foundation model with many labels.
Start = Literal["any model", "few labels", "head", "many labels"]


@dataclass(frozen=True)
class Recipe:
    """An optimiser with warm-up and a cosine schedule."""

    epochs: int
    batch_size: int
    lr: float
    shift: int = 0
    flip: bool = False
    precision: str = "fp32"
    optimizer: str = "adamw"
    weight_decay: float = 0.05
    label_smoothing: float = 0.1


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """The part of a recipe that the user set. None stands for the default."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    shift: int | None = None
    flip: bool | None = None
    precision: str | None = None
    optimizer: str | None = None

    def given(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # Not in torch 2.9.
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _epochs_for(steps: int, images: int, batch_size: int) -> int:
    return math.ceil(steps / (images // batch_size))


def settle_recipe(
    options: RecipeOptions,
    start: Start,
    *,
    images: int,
    side: int,
    model: nn.Module,
    device: torch.device,
) -> Recipe:
    """The user's options, and for the rest the defaults that the manual's table gives."""
    parameters = count_parameters(model)
    if start == "many labels":
        precision = options.precision or ("bf16" if _has_native_bfloat16(device) else "fp32")
        defaults = Recipe(
            epochs=max(2, min(30, IMAGES_SEEN[precision] // images)),
            batch_size=128,
            lr=0.002 if options.optimizer == "adamw" else 0.006,
            shift=round(side / 24),
            precision=precision,
            optimizer="muon",
        )
    elif start == "head":
        lr = 1e-3 if parameters < 3_000_000 else 3e-4
        defaults = Recipe(epochs=8, batch_size=32, lr=lr, weight_decay=0.01)
    else:
        lr = 3e-3 if parameters < 1_000_000 else 3e-4
        defaults = Recipe(
            epochs=max(5, min(30, 300_000 // images)),
            batch_size=32 if side > 64 or images < 500 else 64,
            lr=lr / 3 if start == "few labels" else lr,
            shift=side // 12,
        )
    batch_size = min(images, options.batch_size or defaults.batch_size)
    fewest_steps = {"head": 80, "few labels": 200}.get(start, 0)
    epochs = max(defaults.epochs, _epochs_for(fewest_steps, images, batch_size))
    stated = options.given() | {"batch_size": batch_size}
    return replace(replace(defaults, epochs=epochs), **stated)  # type: ignore[arg-type]
