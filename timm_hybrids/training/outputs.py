"""What a classifier made of held-out images, and the temperature that makes its probabilities fit them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..contracts import Preprocessing
from ..data.preprocess import batch_size
from ..inference.run import logits, relative_error, sample_images

# Only so many wrong classes are kept for each image, or memory would grow with the square of the classes.
MOST_RIVALS = 255


def image_weights(targets: Tensor, balanced: bool) -> Tensor:
    """Weights that sum to 1: the same for each class if `balanced`, and otherwise for each image."""
    weights = 1 / targets.bincount()[targets] if balanced else torch.ones(len(targets))
    return weights / weights.sum()


@dataclass(frozen=True)
class Outputs:
    """For each image: its class, the guess, the loss, and the highest wrong logits less the right one."""

    targets: Tensor
    predicted: Tensor
    losses: Tensor
    margins: Tensor

    @classmethod
    def of(cls, scores: Tensor, targets: Tensor) -> Self:
        right = targets[:, None]
        margins = (scores - scores.gather(1, right)).scatter_(1, right, -torch.inf)
        nearest = margins.topk(min(MOST_RIVALS, scores.shape[1] - 1)).values
        return cls(
            targets, scores.argmax(1), F.cross_entropy(scores, targets, reduction="none"), nearest
        )

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(
            *(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls))
        )

    def part(self, chosen: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def accuracy(self, balanced: bool) -> float:
        right = self.predicted == self.targets
        if not balanced:
            return int(right.sum()) / len(right)
        counts = self.targets.bincount()
        return float((self.targets.bincount(right.double()) / counts)[counts > 0].mean())

    def standard_error(self, balanced: bool) -> float:
        """That of the accuracy."""
        deviations = (self.predicted == self.targets).float() - self.accuracy(balanced)
        return float((image_weights(self.targets, balanced) * deviations).norm())

    def merit(self, balanced: bool, emphasis: Tensor | None) -> tuple[float, float]:
        """What an epoch is chosen by: accuracy, and then loss. `emphasis` is the user's weight for each image."""
        weights = image_weights(self.targets, balanced).double() * (
            1 if emphasis is None else emphasis
        )
        right = weights[self.predicted == self.targets].sum() / weights.sum()
        return round(float(right), 6), -float(weights @ self.losses.double())

    def temperature(self, balanced: bool) -> float:
        """The temperature that fits best.

        The Brier score leads, since a few wrong labels cannot sway it; alone it would put up with false certainty, so
        some cross-entropy is added. As in Platt (1999), n images never prove more than (n + 1) / (n + 2), and the
        nearest rival keeps the rest. That stops the temperature from falling to 0 when no image is wrong.
        """
        weights, margins = image_weights(self.targets, balanced), F.pad(self.margins, (1, 0))
        doubt = 1 / (1 / weights.square().sum() + 2)

        def loss(temperature: Tensor) -> float:
            logs = (margins / temperature).log_softmax(1)
            chances = logs.exp()
            brier = 1 + chances.square().sum(1) - 2 * chances[:, 0].lerp(chances[:, 1], doubt)
            return float((brier - logs[:, 0].lerp(logs[:, 1], doubt) / 4) @ weights)

        # The loss may have flat stretches, so a grid is safer than descent: a wide one, then two finer ones.
        best = torch.tensor(float(self.margins.abs().mean()) or 1.0)
        for reach in (4, 0.6, 0.08):
            grid = best * torch.linspace(-reach, reach, 9).exp()
            best = min(grid, key=loss)
        return float(best)


def run_model(
    model: nn.Module, images: Tensor, targets: Tensor, preprocessing: Preprocessing
) -> Outputs:
    step = 8 * batch_size(images.shape[1:])
    batches = zip(images.split(step), targets.split(step), strict=True)
    return Outputs.join(
        Outputs.of(logits(model, batch, preprocessing), own) for batch, own in batches
    )


def _output_layers(model: Any) -> list[nn.Module]:
    """The layers that give the logits; a distilled model has two."""
    classifier = model.get_classifier()
    heads = classifier if isinstance(classifier, Sequence) else [classifier]
    layers = [
        layer
        for head in heads
        for layer in head.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    return [layer for layer in layers if len(layer.weight) == model.num_classes]


@torch.no_grad()
def fold_temperature(model: nn.Module, temperature: float, preprocessing: Preprocessing) -> bool:
    """Divides the logits inside the head. Returns False, and changes nothing, if this head does not allow it."""
    images = sample_images(preprocessing)
    wanted = logits(model, images, preprocessing) / temperature
    before = {
        parameter: parameter.clone()
        for layer in _output_layers(model)
        for parameter in layer.parameters()
    }
    for parameter in before:
        parameter.div_(temperature)
    if relative_error(logits(model, images, preprocessing), wanted) < 1e-3:
        return True
    for parameter, value in before.items():
        parameter.copy_(value)
    return False
