"""Pretraining: match two views of a generated thing, or match a teacher's similarities."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

from timm_hybrids.contracts import Tap
from timm_hybrids.data.preprocess import normalize
from timm_hybrids.errors import HybridsError
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.inference.features import forward_embedding
from timm_hybrids.models.seeding import seeded
from timm_hybrids.output.files import staged_file
from timm_hybrids.training.optimizers import Muon
from timm_hybrids.weights.registry import GREY_24

from .fonts import GlyphBank
from .mixture import generate


@dataclass(frozen=True)
class Stage:
    """One stage of pretraining; the files in configs/pretrain explain the fields."""

    model: str
    steps: int
    mixture: Mapping[str, int]
    trained: tuple[Tap, ...]
    embedding: tuple[Tap, ...]
    lr: float = 3e-3
    weight_decay: float = 0.05
    warmup_steps: int = 30
    decay_share: float = 0.6
    temperature: float = 0.1
    seed: int = 0
    start: str | None = None
    teacher: str | None = None
    taught: tuple[Tap, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            recipe: Any = cls(**yaml.safe_load(path.read_bytes()))
            taps = {
                name: tuple(Tap(**tap) for tap in getattr(recipe, name))
                for name in ("trained", "embedding", "taught")
            }
            return replace(recipe, **taps, lr=float(recipe.lr))
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise HybridsError(f"{path} is no pretraining recipe: {error}") from error

    def rate(self, step: int) -> float:
        """Warm up, hold, then fall in a line to zero."""
        return self.lr * min(
            (step + 1) / self.warmup_steps, 1, (1 - step / self.steps) / self.decay_share
        )


def _similarities(features: Tensor, temperature: float) -> Tensor:
    """Logits for which other image of the batch each one is like. Centred, as a linear head would see them."""
    unit = F.normalize(features - features.mean(0), dim=1)
    return (unit @ unit.T / temperature).masked_fill(
        torch.eye(len(unit), dtype=torch.bool, device=unit.device), -1e4
    )


class Pretraining:
    """A run that continues from `checkpoint` if that file exists, exactly as if it had never stopped."""

    def __init__(
        self, recipe: Stage, bank: GlyphBank, checkpoint: Path, device: torch.device
    ) -> None:
        self.recipe, self.bank, self.checkpoint, self.device, self.step = (
            recipe,
            bank,
            checkpoint,
            device,
            0,
        )
        with seeded(recipe.seed):
            self.model = open_model(
                recipe.start or recipe.model, recipe.start is not None, num_classes=0
            )
            self.teacher = open_model(recipe.teacher).to(device) if recipe.teacher else None
        self.model.to(device, memory_format=torch.channels_last)
        weights = dict(self.model.named_parameters())
        # Depthwise kernels, the first layer and the positions are no maps between hidden features.
        hidden = {
            name
            for name, weight in weights.items()
            if weight.ndim in (2, 4) and weight.shape[1] > 1
        }
        self.optimizers = [
            Muon(
                [weights[name] for name in weights if name in hidden],
                recipe.lr,
                recipe.weight_decay,
            ),
            torch.optim.AdamW(
                [weights[name] for name in weights if name not in hidden], recipe.lr, weight_decay=0
            ),
        ]
        if checkpoint.is_file():
            self._resume()

    def _settings(self) -> dict[str, Any]:
        return asdict(replace(self.recipe, embedding=()))  # The embedding has no part in training.

    def _resume(self) -> None:
        state = torch.load(self.checkpoint, "cpu", weights_only=True)
        if state["recipe"] != self._settings():
            raise HybridsError(
                f"{self.checkpoint} belongs to another recipe; choose another folder for this run."
            )
        self.step = state["step"]
        self.model.load_state_dict(state["weights"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def save(self) -> None:
        state = {"recipe": self._settings(), "step": self.step, "weights": self.model.state_dict()}
        with staged_file(self.checkpoint, force=True) as draft:
            torch.save(
                state | {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]},
                draft,
            )

    def _loss(self, images: Tensor) -> Tensor:
        """On the pooled maps themselves: behind a projection head, they serve a linear head less well."""
        taps, temperature = self.recipe.trained, self.recipe.temperature
        targets = torch.arange(len(images), device=self.device).roll(len(images) // 2)
        if self.teacher is not None:
            with torch.no_grad():
                targets = _similarities(
                    forward_embedding(self.teacher, images, self.recipe.taught), temperature
                ).softmax(1)
        widths = [self.model.feature_info[tap.level]["num_chs"] * tap.pool**2 for tap in taps]
        parts = forward_embedding(self.model, images, taps).split(widths, 1)
        losses = [F.cross_entropy(_similarities(part, temperature), targets) for part in parts]
        return torch.stack(
            [tap.weight * loss for tap, loss in zip(taps, losses, strict=True)]
        ).sum()

    def train(self) -> Iterator[float]:
        """Takes the remaining steps, and yields the loss after each."""
        while self.step < self.recipe.steps:
            images = generate(self.recipe.mixture, self.bank, self.recipe.seed, self.step)
            self.model.train().zero_grad()
            loss = self._loss(normalize(images.to(self.device), GREY_24))
            if not loss.isfinite():
                raise HybridsError(
                    f"Pretraining diverged at step {self.step}; lower lr from {self.recipe.lr:g}."
                )
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = self.recipe.rate(self.step)
                optimizer.step()
            self.step += 1
            yield loss.item()
