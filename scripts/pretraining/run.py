"""Pretraining: match two views of a generated thing, or match a teacher's similarities."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn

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
            fields = dict(yaml.safe_load(path.read_bytes()))
            for name in ("trained", "embedding", "taught"):
                if name in fields:
                    fields[name] = tuple(Tap(**tap) for tap in fields[name])
            if "lr" in fields:
                fields["lr"] = float(fields["lr"])  # YAML reads 3e-3 as text.
            return cls(**fields)
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise HybridsError(f"{path} is no pretraining recipe: {error}") from error

    def rate(self, step: int) -> float:
        """Warm up, hold, then fall in a line to zero."""
        rising = (step + 1) / self.warmup_steps
        falling = (1 - step / self.steps) / self.decay_share
        return self.lr * min(rising, 1, falling)


def _similarities(features: Tensor, temperature: float) -> Tensor:
    """Logits for which other image of the batch each one is like.

    The features are centred, as a linear head would see them.
    """
    directions = F.normalize(features - features.mean(0), dim=1)
    logits = directions @ directions.T / temperature
    itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
    return logits.masked_fill(itself, -1e4)


def _optimizers(model: nn.Module, recipe: Stage) -> list[torch.optim.Optimizer]:
    """Muon for the maps between hidden features, and AdamW for the rest."""
    hidden = []
    others = []
    for weight in model.parameters():
        # This leaves out depthwise kernels, the first layer and the positions.
        if weight.ndim in (2, 4) and weight.shape[1] > 1:
            hidden.append(weight)
        else:
            others.append(weight)
    return [
        Muon(hidden, recipe.lr, recipe.weight_decay),
        torch.optim.AdamW(others, recipe.lr, weight_decay=0),
    ]


class Pretraining:
    """A run that continues from `checkpoint`, if that exists, as if it had never stopped."""

    def __init__(
        self, recipe: Stage, bank: GlyphBank, checkpoint: Path, device: torch.device
    ) -> None:
        self.recipe = recipe
        self.bank = bank
        self.checkpoint = checkpoint
        self.device = device
        self.step = 0
        with seeded(recipe.seed):
            self.model = open_model(
                recipe.start or recipe.model, pretrained=recipe.start is not None, num_classes=0
            )
            self.teacher = open_model(recipe.teacher).to(device) if recipe.teacher else None
        self.model.to(device, memory_format=torch.channels_last)
        self.optimizers = _optimizers(self.model, recipe)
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
        state = {
            "recipe": self._settings(),
            "step": self.step,
            "weights": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }
        with staged_file(self.checkpoint, force=True) as draft:
            torch.save(state, draft)

    def _targets(self, images: Tensor) -> Tensor:
        """The position of each image's other view, or else the teacher's probabilities."""
        if self.teacher is None:
            return torch.arange(len(images), device=self.device).roll(len(images) // 2)
        with torch.no_grad():
            features = forward_embedding(self.teacher, images, self.recipe.taught)
            return _similarities(features, self.recipe.temperature).softmax(1)

    def _loss(self, images: Tensor) -> Tensor:
        """On the pooled maps themselves: behind a projection head, they serve a probe less well."""
        taps = self.recipe.trained
        targets = self._targets(images)
        widths = [self.model.feature_info[tap.level]["num_chs"] * tap.pool**2 for tap in taps]
        features_by_tap = forward_embedding(self.model, images, taps).split(widths, 1)
        losses = []
        for tap, features in zip(taps, features_by_tap, strict=True):
            logits = _similarities(features, self.recipe.temperature)
            losses.append(tap.weight * F.cross_entropy(logits, targets))
        return torch.stack(losses).sum()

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
