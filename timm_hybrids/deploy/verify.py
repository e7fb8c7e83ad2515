"""One verifier for every back end: the file, in its real runtime, against the PyTorch model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..contracts import CLASSES, Contract, Preprocessing
from ..data.dataset import Dataset
from ..data.pixels import factors
from ..data.preprocess import batch_size, decode, normalize, stream
from ..data.reader import as_dataset
from ..errors import HybridsError
from ..inference.learnt import seen_in_training
from ..inference.predictor import Predictor
from ..inference.run import relative_error, sample_images
from ..output.progress import progress
from ..tasks.classes.matching import true_outputs
from ..tasks.registry import task_named
from .backend import OutputTensors, Runtime
from .resize import pixel_dtype
from .result import Precision
from .served import Served

FLAG = 2  # The place of `unfamiliar` among a file's outputs.
_FEW = 4
_LARGE_FRAME = 384 * 384
# The limits beyond which a file is refused. Those for numbers are shares of the error bound.
_MOST_ERROR = {"fp32": 1e-3, "int8": 0.5}
_MOST_FP32_NUMBER_ERROR = 0.02
_MOST_USUAL_NUMBER_ERROR = 0.5
MOST_CHANGED = 0.1


@dataclass(frozen=True)
class Flagging:
    """Where a file's flag is raised: at `threshold`, or without one at the rate."""

    false_alarm_rate: float
    threshold: float | None

    def predictor(
        self, model: nn.Module, how: Preprocessing, reference: Mapping[str, Tensor] | None
    ) -> Predictor:
        predictor = Predictor(model, how, reference, self.false_alarm_rate, self.threshold)
        predictor.require_flags()
        return predictor


@dataclass(frozen=True)
class Agreement:
    """How a file's answers compare with PyTorch's on some images. None is for what it lacks."""

    images: int
    decisions: float | None
    flags: float | None
    number_error: float | None


@dataclass(frozen=True)
class Accuracy:
    """`value` is None if only training images were scored, which would flatter it."""

    value: float | None
    change: float
    images: int


def _joined(parts: Iterable[OutputTensors]) -> OutputTensors:
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def _share_equal(first: Tensor, second: Tensor) -> float:
    """Of the images."""
    return float((first == second).reshape(len(first), -1).all(1).double().mean())


def decides(contract: Contract) -> bool:
    """Whether the model's output names a class or tags."""
    blank = torch.zeros(1, contract.num_classes)
    return task_named(contract.task).decisions(contract, blank) is not None


def _number_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Beyond float32's own rounding, which counts where numbers are large and lie close."""
    rounding = 4 * torch.finfo(torch.float32).eps * expected.abs()
    return ((actual - expected).abs() - rounding).clamp(min=0).nan_to_num(torch.inf)


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """A model and a file that should do the same.

    Args:
        model: The exact one.
        contract: The model's.
        reference: The model's.
        runtime: Runs the file.
        precision: The file's.
        file_input: What makes the file's input of decoded images. None if the file resizes.
        flagging: None if the file has no flag.
        most_changed: The share of answers that may differ from the model's.
    """

    model: nn.Module
    contract: Contract
    reference: Mapping[str, Tensor]
    runtime: Runtime
    precision: Precision
    file_input: Preprocessing | None
    flagging: Flagging | None
    most_changed: float

    @property
    def _has_large_frames(self) -> bool:
        height, width = self.contract.preprocessing.size
        return height * width > _LARGE_FRAME

    def _expected_of_batch(self, pixels: Tensor) -> OutputTensors:
        how = self.contract.preprocessing
        x = normalize(pixels, how).to(next(self.model.parameters()).device)
        served = Served(self.model, self.contract)
        if self.flagging is None:
            return (served(x)[0].cpu(),)
        output, *others = self.flagging.predictor(self.model, how, self.reference)(x)
        return served(x)[0].cpu() if served.taps else output, *others

    @torch.no_grad()
    def expected(self, pixels: Tensor) -> OutputTensors:
        """What `predict` computes."""
        parts = pixels.split(batch_size(pixels.shape[1:]))
        return _joined(self._expected_of_batch(part) for part in parts)

    def _actual(
        self, pixels: Tensor, data: Dataset | None, rows: np.ndarray, at_once: int
    ) -> OutputTensors:
        """What the file computes of these rows, whose decoded images are `pixels`."""
        if self.file_input is not None:
            inputs: Iterable[Tensor] = normalize(pixels, self.file_input).split(at_once)
        else:
            assert data is not None
            inputs = _as_stored(data, rows, self.contract.preprocessing)
        return _joined(self.runtime(part) for part in inputs)

    def error(self, actual: OutputTensors, expected: OutputTensors) -> float:
        """A flag near its threshold may go either way, and in int8 its score is not judged."""
        if [one.shape for one in actual] != [one.shape for one in expected]:
            return torch.inf
        if self.contract.error_bound:
            largest = float(_number_errors(actual[0], expected[0]).max())
            errors = [largest / self.contract.error_bound]
        else:
            errors = [relative_error(actual[0], expected[0])]
        if self.precision == "fp32":
            others = zip(actual[1:], expected[1:], strict=True)
            errors += [relative_error(*pair) for pair in others if pair[1].is_floating_point()]
        return max(errors)

    def require_small(self, error: float, runtime_name: str) -> None:
        limit = _MOST_ERROR[self.precision]
        if self.contract.error_bound and error < torch.inf:
            # In int8, numbers are judged on all the images, by `require_agreeing`.
            limit = _MOST_FP32_NUMBER_ERROR if self.precision == "fp32" else torch.inf
        if error > limit:
            raise HybridsError(
                f"In {self.precision}, {runtime_name}'s outputs are off by {error:.2g}."
            )

    def max_error(self, data: Dataset | None, rows: np.ndarray) -> float:
        """On a few images or on noise, at two batch sizes; at several sizes if the file resizes."""
        how = self.contract.preprocessing
        few = 2 if self._has_large_frames else _FEW
        if data is None and self.file_input is None:
            data = _odd_images(how)
            rows = np.arange(3)
            few = 3
        if data is None:
            pixels = sample_images(how, few)
        else:
            pixels = decode(data, rows[:few], how, warn=False)
        errors = []
        for count in (1, few):
            actual = self._actual(pixels[:count], data, rows[:count], at_once=count)
            errors.append(self.error(actual, self.expected(pixels[:count])))
        return max(errors)

    def _decisions(self, outputs: OutputTensors) -> Tensor | None:
        return task_named(self.contract.task).decisions(self.contract, outputs[0])

    def agreement(self, actual: OutputTensors, expected: OutputTensors) -> Agreement:
        before = self._decisions(expected)
        after = self._decisions(actual)
        number_error = None
        if self.contract.error_bound:
            number_error = float(_number_errors(actual[0], expected[0]).quantile(0.9))
        return Agreement(
            images=len(expected[0]),
            decisions=None if before is None or after is None else _share_equal(before, after),
            flags=None if self.flagging is None else _share_equal(actual[FLAG], expected[FLAG]),
            number_error=number_error,
        )

    def require_agreeing(self, agreement: Agreement, runtime_name: str) -> None:
        # Two standard errors more, since a few images can show a high share by chance.
        limit = self.most_changed + 2 * (MOST_CHANGED / agreement.images) ** 0.5
        where = f"In {self.precision}, {runtime_name}"
        for what, share in (("predictions", agreement.decisions), ("flags", agreement.flags)):
            if share is not None and 1 - share > limit:
                raise HybridsError(f"{where} changes {1 - share:.0%} of the {what}; use fp32.")
        bound = self.contract.error_bound
        if bound and not (agreement.number_error or 0) <= _MOST_USUAL_NUMBER_ERROR * bound:
            raise HybridsError(
                f"{where} moves a tenth of the numbers by over {agreement.number_error:.3g}, and "
                f"the model's own error bound is only {bound:.3g}; use fp32."
            )

    def _both(
        self, pixels: Tensor, data: Dataset, rows: np.ndarray
    ) -> tuple[OutputTensors, OutputTensors]:
        """The file's outputs and the model's, without any map."""
        expected = self.expected(pixels)
        at_once = len(pixels)
        if len(expected) > FLAG + 1:  # A file with a map holds a whole batch's distances at once.
            at_once = 1 if self._has_large_frames else _FEW
        actual = self._actual(pixels, data, rows, at_once)
        return actual[: FLAG + 1], expected[: FLAG + 1]

    def flags_on_odd_images(self) -> float | None:
        """The share of noise and blank frames that get `predict`'s flag."""
        if self.flagging is None:
            return None
        odd = _odd_images(self.contract.preprocessing)
        rows = np.arange(len(odd))
        pixels = decode(odd, rows, self.contract.preprocessing, warn=False)
        return self.agreement(*self._both(pixels, odd, rows)).flags

    def compare(self, data: Dataset, rows: np.ndarray) -> tuple[Agreement, Accuracy | None]:
        actual_parts = []
        expected_parts = []
        learnt_parts = []
        start = 0
        with progress("Comparing", len(rows)) as advance:
            for pixels in stream(data, rows, self.contract.preprocessing):
                batch_rows = rows[start : start + len(pixels)]
                start += len(pixels)
                actual, expected = self._both(pixels, data, batch_rows)
                actual_parts.append(actual)
                expected_parts.append(expected)
                learnt_parts.append(seen_in_training(self.reference, pixels, data, batch_rows))
                advance(len(pixels))
        actual = _joined(actual_parts)
        expected = _joined(expected_parts)
        accuracy = None
        if has_accuracy(self.contract):
            accuracy = self._accuracy(actual, expected, data, rows, np.concatenate(learnt_parts))
        return self.agreement(actual, expected), accuracy

    def _accuracy(
        self,
        actual: OutputTensors,
        expected: OutputTensors,
        data: Dataset,
        rows: np.ndarray,
        learnt: np.ndarray,
    ) -> Accuracy | None:
        output_of = true_outputs(self.contract.labels, data, rows)
        if output_of is None:
            return None
        labelled = np.array([data.labels[row] in output_of for row in rows])
        truth = np.array([output_of.get(data.labels[row] or "", -1) for row in rows])
        unseen = labelled & ~learnt & np.array([data.splits[row] != "train" for row in rows])
        # Where there are only training images, they still show what int8 changes.
        scored = unseen if unseen.any() else labelled
        after = float((actual[0].argmax(1).numpy() == truth)[scored].mean())
        before = float((expected[0].argmax(1).numpy() == truth)[scored].mean())
        return Accuracy(
            value=after if unseen.any() else None, change=after - before, images=int(unseen.sum())
        )


def has_accuracy(contract: Contract) -> bool:
    return contract.task == CLASSES and decides(contract)


def _as_stored(data: Dataset, rows: np.ndarray, how: Preprocessing) -> Iterator[Tensor]:
    """Each image as 1×H×W×C, as a file that resizes takes it."""
    for block in data.image.blocks(rows):
        values = block.values * factors(block, how).reshape(-1, 1, 1, 1)
        if block.alpha is not None:
            values = np.concatenate([values, block.alpha], axis=3)
        images = torch.from_numpy(values)
        if pixel_dtype(how).is_floating_point:
            yield from images.float().split(1)
        else:
            yield from images.round().clamp(0, 255).byte().split(1)


def _odd_images(how: Preprocessing) -> Dataset:
    """Noise at three sizes, and three blank frames."""
    draw = np.random.RandomState(0)
    height, width = how.size
    shades = []
    for down, across in ((1, 1), (1.7, 1.3), (0.7, 0.9)):
        shades.append(draw.rand(round(height * down), round(width * across), how.channels))
    shades += [np.full_like(shades[0], grey) for grey in (0, 0.4, 1)]
    dtype: type = np.uint8
    if pixel_dtype(how).is_floating_point:
        dtype = np.int32 if how.pixel_type == "integer" else np.float32
    black, white = how.levels or (0, 255)
    return as_dataset([(black + shade * (white - black)).astype(dtype) for shade in shades])
