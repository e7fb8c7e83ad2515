"""One forward pass that gives the logits, and notes on the way all that is compared with the reference."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ...contracts import Preprocessing
from ...errors import HybridsError
from .levels import forward_levels
from .novelty import PIXELS, Detector, how_to_get_a_reference, pixel_level
from .statistics import LEARNT, image_hashes, output_statistics, pixel_statistics


class Watch:
    """Call it on each batch of bytes in place of the model. The other methods then tell of all images, in order."""

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, reference: Mapping[str, Tensor] | None) -> None:
        self.model, self.preprocessing, self.reference = model, preprocessing, reference or {}
        self.detector = Detector.stored_in(reference)
        self._statistics: dict[str, list[Tensor]] = defaultdict(list)
        self._novelty: list[Tensor] = []
        self._hashes: list[Tensor] = []
        self.brightest = 0

    def __call__(self, images: Tensor) -> Tensor:
        densities = self.detector.densities if self.detector else {}
        outputs, levels = forward_levels(self.model, images, self.preprocessing, densities)
        if not outputs.isfinite().all():
            raise HybridsError("The model's outputs are not finite; its weights are damaged.")
        if not self.reference:
            return outputs
        pixels = pixel_statistics(images)
        for name, values in (pixels | (output_statistics(outputs) if "output 0" in self.reference else {})).items():
            self._statistics[name].append(values)
        self.brightest = max(self.brightest, int(images.numpy().max()))
        if LEARNT in self.reference:
            self._hashes.append(image_hashes(images))
        if self.detector:
            levels[PIXELS] = pixel_level(pixels)
            for name, density in densities.items():
                if name not in levels or levels[name].shape[1:] != density.mean.shape:
                    raise HybridsError(f"The reference does not fit the model at {name}; {how_to_get_a_reference()}.")
            self._novelty.append(self.detector.novelty(levels))
        return outputs

    def statistics(self, positions: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.cat(parts)[positions] for name, parts in self._statistics.items()}

    def novelty(self) -> Tensor:
        """Only with a detector."""
        return torch.cat(self._novelty)

    def copies(self) -> np.ndarray | None:
        """Which images the model is known to have learnt from."""
        return torch.isin(torch.cat(self._hashes), self.reference[LEARNT]).numpy() if self._hashes else None
