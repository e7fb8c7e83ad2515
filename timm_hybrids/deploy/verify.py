"""One verifier for every back end: the file, in its real runtime, against the PyTorch model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.pixels import factors
from ..data.preprocess import batch_size, decode, normalize, stream
from ..data.reader import as_dataset
from ..inference.labels import true_outputs
from ..inference.learnt import seen_in_training
from ..inference.run import relative_error, sample_images
from ..output.progress import progress
from .backend import Outputs, Runtime
from .resize import pixel_dtype


def _joined(parts: Iterable[Outputs]) -> Outputs:
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def largest_error(actual: Outputs, expected: Outputs) -> float:
    """Flags are left out, since one that is near its threshold may go either way."""
    if [one.shape for one in actual] != [one.shape for one in expected]:
        return torch.inf
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True) if pair[1].is_floating_point())


def same_class(actual: Outputs, expected: Outputs) -> float:
    return float((actual[0].argmax(1) == expected[0].argmax(1)).double().mean())


@dataclass(frozen=True)
class Agreement:
    images: int | None = None
    agreement: float | None = None
    accuracy: float | None = None
    accuracy_images: int | None = None
    accuracy_change: float | None = None


@dataclass(frozen=True)
class Verifier:
    """`model` takes normalised images. `takes` makes the file's input of decoded ones, unless the file resizes."""

    model: nn.Module
    runtime: Runtime
    contract: Contract
    takes: Preprocessing | None
    reference: Mapping[str, Tensor]

    @torch.no_grad()
    def expected(self, pixels: Tensor) -> Outputs:
        how, device = self.contract.preprocessing, next(self.model.parameters()).device
        batches = pixels.split(batch_size(how.input_size))
        return _joined(tuple(one.cpu() for one in self.model(normalize(batch, how).to(device))) for batch in batches)

    def _actual(self, pixels: Tensor, data: Dataset | None, rows: np.ndarray) -> Outputs:
        if self.takes:
            return self.runtime(normalize(pixels, self.takes))
        assert data is not None
        return _joined(self.runtime(image[None]) for image in _as_stored(data, rows, self.contract.preprocessing))

    def max_error(self, data: Dataset | None, rows: np.ndarray) -> float:
        """On a few images or on noise, at two batch sizes; where the file resizes, at several sizes."""
        how = self.contract.preprocessing
        if not data and not self.takes:
            data, rows = _noise_of_several_sizes(how), np.arange(3)
        pixels = decode(data, rows[:4], how, warn=False) if data else sample_images(how, 4)
        parts = [(pixels[:count], rows[:count]) for count in (1, 4)]
        return max(largest_error(self._actual(part, data, own), self.expected(part)) for part, own in parts)

    def agreement(self, data: Dataset, rows: np.ndarray) -> Agreement:
        parts, start = [], 0
        with progress("Comparing", len(rows)) as advance:
            for pixels in stream(data, rows, self.contract.preprocessing):
                own = rows[start : (start := start + len(pixels))]
                learnt = torch.from_numpy(seen_in_training(self.reference, pixels, data, own))
                parts.append((self.expected(pixels)[0].argmax(1), self._actual(pixels, data, own)[0].argmax(1), learnt))
                advance(len(pixels))
        before, after, learnt = (column.numpy() for column in _joined(parts))
        agreement, truth = float((before == after).mean()), true_outputs(self.contract.labels, data, rows) or {}
        wanted = np.array([truth.get(data.labels[row] or "", -1) for row in rows])
        if (wanted < 0).any():
            return Agreement(len(rows), agreement)
        unseen = ~learnt & np.array([data.splits[row] != "train" for row in rows])
        # Training images would flatter an accuracy. Where there are no others, they still show what int8 changes.
        scored = unseen if unseen.any() else ~unseen
        right, was_right = (float((found == wanted)[scored].mean()) for found in (after, before))
        return Agreement(len(rows), agreement, right if unseen.any() else None, int(unseen.sum()), right - was_right)


def _as_stored(data: Dataset, rows: np.ndarray, how: Preprocessing) -> Iterable[Tensor]:
    """Each image as H×W×C, as a file that resizes takes it."""
    for block in data.image.blocks(rows):
        values = block.values * factors(block, how).reshape(-1, 1, 1, 1)
        if block.alpha is not None:
            values = np.concatenate([values, block.alpha], axis=3)
        images = torch.from_numpy(values)
        yield from images.float() if pixel_dtype(how).is_floating_point else images.round().clamp(0, 255).byte()


def _noise_of_several_sizes(how: Preprocessing) -> Dataset:
    draw, (height, width) = np.random.RandomState(0), how.size
    sizes = [(round(height * down), round(width * across)) for down, across in ((1, 1), (1.7, 1.3), (0.7, 0.9))]
    kind = {"integer": np.int32, "float": np.float32}.get(how.pixel_type or "", np.uint8) if how.levels else np.uint8
    return as_dataset([draw.uniform(*how.levels or (0, 256), (*size, how.channels)).astype(kind) for size in sizes])
