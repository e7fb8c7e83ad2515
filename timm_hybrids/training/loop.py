"""The one training loop. It sees the training and validation images only."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..contracts import Preprocessing
from ..data.corruptions import jitter
from ..data.preprocess import normalize
from ..errors import HybridsError
from ..inference.run import accuracy, logits
from ..progress import progress, say

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Recipe:
    """A timm optimiser with warm-up and a cosine schedule. What is 0 or None is settled by `for_job`."""

    epochs: int = 0
    batch_size: int = 0
    lr: float = 0.0
    shift: int | None = None
    flip: bool = False
    precision: str = "fp32"
    optimizer: str = "adamw"
    weight_decay: float = 0.05
    label_smoothing: float = 0.1

    def for_job(self, images: int, side: int, model: nn.Module) -> Self:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        return replace(
            self,
            epochs=self.epochs or max(5, min(30, 300_000 // images)),
            batch_size=min(images, self.batch_size or (32 if side > 64 or images < 500 else 64)),
            lr=self.lr or (3e-3 if parameters < 1_000_000 else 3e-4),
            shift=side // 12 if self.shift is None else self.shift,
        )


@dataclass
class History:
    epochs: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    interrupted: bool = False

    @property
    def val_accuracy(self) -> float:
        return self.epochs[self.best_epoch - 1]["val_accuracy"]


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")


def _attention(device: torch.device, low_precision: bool) -> AbstractContextManager[Any]:
    # The fused backward pass is several times slower in bfloat16 on a CPU, and not repeatable on a GPU.
    return sdpa_kernel(SDPBackend.MATH) if low_precision or device.type != "cpu" else nullcontext()


def train(
    model: nn.Module,
    training: Labelled,
    validation: Labelled,
    preprocessing: Preprocessing,
    recipe: Recipe,
    seed: int,
    quiet: bool = False,
) -> History:
    """Train in place, leaving the model on the CPU with the weights of its best validation epoch."""
    (images, targets), device, low_precision = training, best_device(), recipe.precision == "bf16"
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    fused = {"fused": True} if recipe.optimizer == "adamw" else {}
    optimizer = create_optimizer_v2(model, recipe.optimizer, lr=recipe.lr, weight_decay=recipe.weight_decay, **fused)
    steps = len(images) // recipe.batch_size  # Whole batches only: a last batch of one would break BatchNorm.
    total = steps * recipe.epochs
    schedule = CosineLRScheduler(
        optimizer, total, warmup_t=math.ceil(total / 20), warmup_lr_init=recipe.lr / 100, t_in_epochs=False
    )
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)

    def step(rows: Tensor, number: int) -> Tensor:
        batch = normalize(jitter(images[rows], recipe.shift or 0, recipe.flip, generator).to(device), preprocessing)
        with torch.autocast(device.type, torch.bfloat16, low_precision), _attention(device, low_precision):
            loss = F.cross_entropy(model(batch), targets[rows].to(device), label_smoothing=recipe.label_smoothing)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step_update(number + 1)
        return loss.detach()

    history, best_score, best_state = History(), (-1.0, 0.0), None
    repeatable = torch.backends.cudnn.flags(enabled=True, deterministic=True)
    try:
        with repeatable, progress("training", total) as advance:
            for epoch in range(recipe.epochs):
                start, loss = time.perf_counter(), torch.zeros((), device=device)
                model.train()
                order = torch.randperm(len(images), generator=generator)[: steps * recipe.batch_size]
                for number, rows in enumerate(order.view(steps, -1), epoch * steps):
                    loss += step(rows, number) / steps
                    advance(1)
                if not loss.isfinite():
                    raise HybridsError(f"Training diverged in epoch {epoch + 1}; lower --lr from {recipe.lr:g}.")
                scores = logits(model.eval(), validation[0], preprocessing)
                score = accuracy(scores, validation[1]), -F.cross_entropy(scores, validation[1]).item()
                row = {"train_loss": loss.item(), "val_loss": -score[1], "val_accuracy": score[0]}
                history.epochs.append({"epoch": epoch + 1, **row, "seconds": time.perf_counter() - start})
                if score > best_score:
                    state = {key: value.clone() for key, value in model.state_dict().items()}
                    best_score, best_state, history.best_epoch = score, state, epoch + 1
                if not quiet:
                    say(f"epoch {epoch + 1}/{recipe.epochs}: loss {loss:.3f}, validation accuracy {score[0]:.2%}")
    except KeyboardInterrupt:
        if best_state is None:
            raise
        history.interrupted = True
    model.load_state_dict(best_state or {})
    model.zero_grad()
    model.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    return history
