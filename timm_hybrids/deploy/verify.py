"""One verifier for every back end: the file, in its real runtime, against the PyTorch model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.preprocess import decode, normalize, stream, to_pixels
from ..inference.labels import true_outputs
from ..inference.run import logits, relative_error, sample_images
from ..output.progress import progress

Runtime = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Agreement:
    images: int | None = None
    agreement: float | None = None
    accuracy: float | None = None
    accuracy_change: float | None = None


@dataclass(frozen=True)
class Verifier:
    """`left` is the preprocessing that the file leaves to its caller; None if it takes images as they come."""

    model: nn.Module
    runtime: Runtime
    contract: Contract
    left: Preprocessing | None

    def _run(self, pixels: Tensor) -> Tensor:
        assert self.left is not None
        return self.runtime(normalize(pixels, self.left))

    def _run_image(self, image: Image.Image) -> Tensor:
        return self.runtime(torch.from_numpy(np.atleast_3d(np.array(image)))[None])

    def _error(self, actual: Tensor, pixels: Tensor) -> float:
        expected = logits(self.model, pixels, self.contract.preprocessing)
        return relative_error(actual, expected) if actual.shape == expected.shape else torch.inf

    def max_error(self, data: Dataset | None, rows: np.ndarray) -> float:
        """On a few images or on noise, at two batch sizes; where the file resizes, also at other sizes."""
        how = self.contract.preprocessing
        pixels = decode(data, rows[:4], how, warn=False) if data else (255 * sample_images(how, 4)).byte()
        errors = [self._error(self._run(part), part) for part in (pixels[:1], pixels)] if self.left else []
        for index, (down, across) in enumerate(() if self.left else [(1, 1), (1.7, 1.3), (0.7, 0.9)]):
            image = Image.fromarray(pixels[index % len(pixels)].permute(1, 2, 0).squeeze(2).numpy())
            image = image.resize((round(image.width * across), round(image.height * down)))
            errors.append(self._error(self._run_image(image), torch.tensor(to_pixels(image, how))[None]))
        return max(errors)

    def agreement(self, data: Dataset, rows: np.ndarray, reference: nn.Module) -> Agreement:
        """`reference` is the model, on whichever device should run it."""
        how = self.contract.preprocessing
        before, after = np.zeros((2, len(rows)), int)
        start = 0
        with progress("Comparing", len(rows)) as advance:
            for pixels in stream(data, rows, how):
                part = slice(start, start := start + len(pixels))
                before[part] = logits(reference, pixels, how).argmax(1).numpy()
                if self.left:
                    scores = self._run(pixels)
                else:
                    scores = torch.cat([self._run_image(data.image(int(row), how.background)) for row in rows[part]])
                after[part] = scores.argmax(1).numpy()
                advance(len(pixels))
        agreement, truth = float((before == after).mean()), true_outputs(self.contract.labels, data, rows) or {}
        wanted = np.array([truth.get(data.labels[row] or "", -1) for row in rows])
        if (wanted < 0).any():
            return Agreement(len(rows), agreement)
        accuracy = float((after == wanted).mean())
        return Agreement(len(rows), agreement, accuracy, accuracy - float((before == wanted).mean()))
