"""A model with its novelty score and flag inside `forward`, for export."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...errors import HybridsError
from ...models.detector import PatchDetector
from .levels import taking_levels
from .novelty import PIXELS, Novelty, how_to_get_a_reference, pixel_level
from .statistics import grey_statistics
from .threshold import Threshold


class Flagged(nn.Module):
    """From the model's input to what `output_names` lists: N×K, N floats, N booleans and a detector's N×H×W."""

    def __init__(
        self,
        model: Any,
        preprocessing: Preprocessing,
        reference: Mapping[str, Tensor] | None,
        false_alarm_rate: float,
    ) -> None:
        super().__init__()
        self.model, self.preprocessing, self.scorer = (
            model,
            preprocessing,
            Novelty.stored_in(reference or {}),
        )
        threshold, detects = Threshold.stored_in(reference or {}), isinstance(model, PatchDetector)
        if not threshold or not (self.scorer or detects):
            raise HybridsError(
                f"These weights have no reference for single images; {how_to_get_a_reference()}."
            )
        self.limit, self.false_alarm_rate = (
            threshold.at(false_alarm_rate),
            threshold.rate_that_holds(false_alarm_rate),
        )
        self.output_names = ("output", "novelty", "unfamiliar", *(("map",) if detects else ()))

    def _grey(self, x: Tensor) -> Tensor:
        """The images as they were before normalisation, in 0..1."""
        known, (low, high) = self.preprocessing, self.preprocessing.value_range
        channels = [
            x[:, index] * std + mean
            for index, (mean, std) in enumerate(zip(known.mean, known.std, strict=True))
        ]
        return (sum(channels[1:], channels[0]) / len(channels) - low) / (high - low)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.scorer is None:
            grid = self.model.forward_map(x)
            output = self.model.novelty(grid)
            return (
                output,
                output[:, 0],
                output[:, 0] > self.limit,
                F.interpolate(grid, x.shape[2:], mode="bilinear")[:, 0],
            )
        with taking_levels(self.model, self.scorer.densities) as levels:
            output = self.model(x)
        novelty = self.scorer(levels | {PIXELS: pixel_level(grey_statistics(self._grey(x)))})
        return output, novelty, novelty > self.limit
