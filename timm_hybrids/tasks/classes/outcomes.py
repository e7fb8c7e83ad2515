"""What a classifier made of held-out images, and the temperature that fits its probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...inference.run import logits, relative_error, sample_images
from ..trained import Outcomes
from .targets import USUAL_SCALE

# Only so many wrong classes are kept for each image, or memory would grow with the square of the
# number of classes.
MOST_RIVALS = 255


@dataclass(frozen=True, kw_only=True)
class ClassOutcomes(Outcomes):
    """`truth` and `answers` are classes. `margins` are the top wrong logits less the right one."""

    losses: Tensor
    margins: Tensor

    @classmethod
    def of(cls, scores: Tensor, truth: Tensor) -> Self:
        right = truth[:, None]
        margins = (scores - scores.gather(1, right)).scatter_(1, right, -torch.inf)
        return cls(
            truth=truth,
            answers=scores.argmax(1),
            losses=F.cross_entropy(scores, truth, reduction="none"),
            margins=margins.topk(min(MOST_RIVALS, scores.shape[1] - 1)).values,
        )

    def image_weights(self, balanced: bool) -> Tensor:
        """They sum to 1, and are the same for each class if `balanced`, or else for each image."""
        weights = 1 / self.truth.bincount()[self.truth] if balanced else torch.ones(len(self.truth))
        return weights / weights.sum()

    def accuracy(self, balanced: bool) -> float:
        right = self.answers == self.truth
        if not balanced:
            return int(right.sum()) / len(right)
        counts = self.truth.bincount()
        recalls = self.truth.bincount(right.double()) / counts
        return float(recalls[counts > 0].mean())

    def probabilities(self, temperature: float) -> Tensor:
        """That of each image's answer."""
        return (F.pad(self.margins, (1, 0)) / temperature).softmax(1).amax(1)

    def standard_error(self, balanced: bool) -> float:
        """That of the accuracy."""
        deviations = (self.answers == self.truth).float() - self.accuracy(balanced)
        return float((self.image_weights(balanced) * deviations).norm())

    def ranking_key(self, balanced: bool, sample_weights: Tensor | None) -> tuple[float, float]:
        """What an epoch is chosen by: the higher accuracy, and then the lower loss."""
        weights = self.image_weights(balanced).double()
        if sample_weights is not None:
            weights = weights * sample_weights
        accuracy = weights[self.answers == self.truth].sum() / weights.sum()
        return round(float(accuracy), 6), -float(weights @ self.losses.double())

    def with_more_labels(self, had: float, has: float, shared_noise: float) -> Self:
        """What a ridge head with `has` labels a class would give, where this one had `had`.

        With k labels whose features correlate by r, the right class leads by
        k r / (1 + (k - 1) r). Of the noise, `shared_noise` times r is common to a class's labels,
        and the rest averages out.
        """
        lead = float(-self.margins.mean()) / USUAL_SCALE
        if not 0 < lead < 1:
            return self
        common = shared_noise * lead / (had - (had - 1) * lead)
        gain = (has * (1 + (had - 1) * common) / (had * (1 + (has - 1) * common))) ** 0.5
        return replace(self, margins=gain * (self.margins - (gain - 1) * lead * USUAL_SCALE))

    def temperature(self, balanced: bool) -> float:
        """The temperature that fits best.

        The Brier score leads, since a few wrong labels cannot sway it. Alone it would put up with
        false certainty, so some cross-entropy is added. As in Platt (1999), n images never prove
        more than (n + 1) / (n + 2), and the nearest rival keeps the rest. That stops the
        temperature from falling to 0 when no image is wrong.
        """
        weights = self.image_weights(balanced)
        margins = F.pad(self.margins, (1, 0))  # The right class comes first.
        doubt = 1 / (1 / weights.square().sum() + 2)

        def loss(temperature: Tensor) -> float:
            logs = (margins / temperature).log_softmax(1)
            chances = logs.exp()
            brier = 1 + chances.square().sum(1) - 2 * chances[:, 0].lerp(chances[:, 1], doubt)
            cross_entropy = -logs[:, 0].lerp(logs[:, 1], doubt)
            return float((brier + cross_entropy / 4) @ weights)

        # The loss may have flat stretches, so grids are safer than descent: wide, then finer.
        best = torch.tensor(float(self.margins.abs().mean()) or 1.0)
        for reach in (4, 0.6, 0.08):
            best = min(best * torch.linspace(-reach, reach, 9).exp(), key=loss)
        return float(best)


def _output_layers(model: Any) -> list[nn.Module]:
    """The layers that give the logits; a distilled model has two."""
    classifier = model.get_classifier()
    heads = classifier if isinstance(classifier, Sequence) else [classifier]
    layers = [layer for head in heads for layer in head.modules()]
    return [
        layer
        for layer in layers
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == model.num_classes
    ]


@torch.no_grad()
def fold_temperature(model: nn.Module, temperature: float, preprocessing: Preprocessing) -> bool:
    """Divides the logits inside the head. If this head does not allow it, nothing is changed."""
    images = sample_images(preprocessing)
    wanted = logits(model, images, preprocessing) / temperature
    parameters = [one for layer in _output_layers(model) for one in layer.parameters()]
    before = {parameter: parameter.clone() for parameter in parameters}
    for parameter in before:
        parameter.div_(temperature)
    if relative_error(logits(model, images, preprocessing), wanted) < 1e-3:
        return True
    for parameter, value in before.items():
        parameter.copy_(value)
    return False
