"""What every task does. The rest of the package calls a task, and never asks which one it has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from ..contracts import Contract, Preprocessing
from ..data.dataset import Dataset, TaskName
from ..data.memory import Images
from ..data.spec import ImageSpec
from ..data.splits import Splits
from ..errors import HybridsError, option
from ..features.training_data import TrainingData
from ..features.views import Pretrained
from ..inference.model_run import ModelRun
from ..inference.scores import Scores
from .predictions import Predictions
from .trained import Assessment, Trained


@dataclass(frozen=True, kw_only=True)
class LearningOptions:
    """Those of `fit`'s keywords that a task learns by. `size` is `img_size`."""

    size: tuple[int, int] | None = None
    max_parameters: int | None = None
    flip: bool = False
    ignore: Images | None = None
    names_backbones: bool = False


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """Those of `predict`'s keywords that a task answers by."""

    top_k: int = 1
    keep_probabilities: bool = True
    min_probability: float | None = None
    maps: bool = False
    plot: bool = False


@dataclass(frozen=True, kw_only=True)
class CardText:
    """What a model card says that depends on the task.

    Args:
        title: What the model is.
        pipeline: The Hub's name for the task, if transformers' pipeline gives the right answer.
        tags: More tags for the Hub.
        introduction: A paragraph of Markdown.
        shown: Python for what to print of `found`, the result of `predict`.
        shown_in_timm: Python for what to print of the model's `output`, if that is of use alone.
        outputs_heading: The heading of the table of outputs, if there is to be one.
        purpose: What the model is for, in words that go on with "like the training data".
        limits: A sentence on what it gets wrong.
    """

    title: str
    pipeline: str | None
    tags: tuple[str, ...]
    introduction: str = ""
    shown: str
    shown_in_timm: str | None
    outputs_heading: str | None
    purpose: str
    limits: str


class Task(ABC):
    """How labels become a model, how its outputs become answers, and how those are shown."""

    # As a contract stores it.
    name: ClassVar[str]
    # What messages call such a model.
    noun: ClassVar[str]
    # How the labels of new images are read.
    reads_labels_as: ClassVar[TaskName] = "classes"
    # The keywords that only some tasks use, and this one does. The others are refused.
    options: ClassVar[frozenset[str]]
    # The record of one split's scores.
    scores_type: ClassVar[type] = Scores
    # Whether the flag for unfamiliar images is the answer itself, and not a doubt about it.
    answers_by_flag: ClassVar[bool] = False

    def require_used(self, given: Mapping[str, bool]) -> None:
        """`given` says, for keywords that only some tasks use, whether the user set each."""
        for keyword, is_set in given.items():
            if is_set and keyword not in self.options:
                name = option("method", keyword) if keyword == "fine-tune" else option(keyword)
                raise HybridsError(f"{name} has no use with {self.noun}; leave it out.")

    # Learning.

    @abstractmethod
    def split(self, data: Dataset) -> Splits:
        """The rows to learn from and to score on, as the data divides them."""

    def splits_to_make(self, splits: Splits, max_labels: int | None) -> Sequence[str]:
        return ()

    @abstractmethod
    def preprocessing(self, spec: ImageSpec, options: LearningOptions) -> Preprocessing: ...

    def hub_backbones(self, spec: ImageSpec, options: LearningOptions) -> Sequence[str]:
        """The default backbones from the Hub. Tiny grey images get none, whatever this says."""
        return ("resnet18.a1_in1k",)

    @abstractmethod
    def learn(
        self, data: TrainingData, backbones: Sequence[Pretrained], options: LearningOptions
    ) -> Trained: ...

    @abstractmethod
    def assess(self, data: TrainingData, trained: Trained) -> Assessment:
        """Calibrates `trained.model` in place, and scores it."""

    # Answering.

    def require_possible(self, contract: Contract, images: int, options: PredictOptions) -> None:
        """Raises at once if this model cannot answer so for so many images."""
        return

    def keep(self, output: Tensor, options: PredictOptions) -> tuple[Tensor, ...]:
        """What `answer` needs of a batch of the model's outputs."""
        return (output,)

    @abstractmethod
    def answer(self, contract: Contract, run: ModelRun, options: PredictOptions) -> Predictions:
        """An answer for each image, and scores where the data has labels."""

    def decisions(self, contract: Contract, output: Tensor) -> Tensor | None:
        """For each image, what an exported file must decide alike; None if there is nothing."""
        return None

    # Showing.

    @abstractmethod
    def summary(self, labels: Sequence[str]) -> str:
        """A few words on a model with these labels."""

    @abstractmethod
    def card_text(self, contract: Contract, images: str) -> CardText:
        """`images` describes the input, as in "24×24 grey images"."""

    def training_pictures(
        self, truth: np.ndarray, answers: np.ndarray, labels: Sequence[str], split: str
    ) -> dict[str, Figure]:
        """For the model's folder, by file name, from the answers on held-out images."""
        return {}

    @abstractmethod
    def picture(self, predictions: Predictions, run: ModelRun) -> Figure:
        """The images that most deserve a look."""

    def maps(self, run: ModelRun) -> Iterator[np.ndarray]:
        """Each image's map at its own size. Only for a task that has the option `maps`."""
        raise NotImplementedError

    def map_shades(self, run: ModelRun) -> Iterator[np.ndarray]:
        """The same maps as bytes, to be looked at."""
        raise NotImplementedError
