"""One forward pass that gives the outputs, and notes on the way all that is compared with the reference."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...contracts import Preprocessing
from ...data.preprocess import normalize, to_floats
from ...errors import HybridsError
from ...models.detector import PatchDetector
from .levels import forward_levels
from .novelty import PIXELS, Novelty, pixel_level
from .statistics import output_statistics, pixel_statistics
from .threshold import Threshold


class Watch:
    """Call it on each decoded batch in place of the model, which must be in eval mode and take hooks freely.

    The other methods then tell of all images, in order. `threshold` is None if single images cannot be judged.
    """

    def __init__(
        self, model: Any, preprocessing: Preprocessing, reference: Mapping[str, Tensor] | None
    ) -> None:
        self.model, self.preprocessing, self.reference = model, preprocessing, reference or {}
        self.scorer, self.detects = (
            Novelty.stored_in(self.reference),
            isinstance(model, PatchDetector),
        )
        self.threshold = (
            Threshold.stored_in(self.reference) if self.scorer or self.detects else None
        )
        self._statistics: dict[str, list[Tensor]] = defaultdict(list)
        self._novelty: list[Tensor] = []
        self.maps: list[Tensor] = []
        self.brightest = 0.0

    @torch.no_grad()
    def _detect(self, images: Tensor) -> Tensor:
        grid = self.model.forward_map(
            normalize(images, self.preprocessing).to(next(self.model.parameters()))
        )
        self.maps += grid[:, 0].float().cpu()
        return self.model.novelty(grid).float().cpu()

    def __call__(self, images: Tensor) -> Tensor:
        levels: dict[str, Tensor] = {}
        if self.detects:
            outputs = self._detect(images)
            self._novelty.append(outputs[:, 0])
        else:
            names = self.scorer.densities if self.scorer else ()
            outputs, levels = forward_levels(self.model, images, self.preprocessing, names)
        if not outputs.isfinite().all():
            raise HybridsError("The model's outputs are not finite; its weights are damaged.")
        if "brightness" in self.reference:
            pixels = pixel_statistics(images)
            for name, values in (
                pixels | (output_statistics(outputs) if "output 0" in self.reference else {})
            ).items():
                self._statistics[name].append(values)
            self.brightest = max(self.brightest, float(to_floats(images.max())))
            if self.scorer:
                self._novelty.append(self.scorer(levels | {PIXELS: pixel_level(pixels)}))
        return outputs

    def statistics(self, positions: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.cat(parts)[positions] for name, parts in self._statistics.items()}

    def novelty(self) -> Tensor:
        """Only with a threshold, or of a detector."""
        return torch.cat(self._novelty)

    def unfamiliar(self, rate: float) -> Tensor:
        assert self.threshold
        return self.novelty() > self.threshold.at(rate)
