"""What the server and the learning process tell each other. Images are given by their rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..data.dataset import Dataset
from ..data.spec import ImageSpec
from .options import LabelOptions

NO_GUESS = -1


@dataclass(frozen=True, kw_only=True)
class Start:
    """`shuffled` are the rows that the page may show, in the order in which it draws them."""

    options: LabelOptions
    data: Dataset
    shuffled: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Situation:
    """Each image's label, and the images that are on the page or were passed over."""

    version: int
    labels: list[str | None]
    shown: list[int]
    skipped: list[int]


@dataclass(frozen=True)
class FindSimilar:
    row: int


@dataclass(frozen=True)
class FindDoubts:
    pass


@dataclass(frozen=True, kw_only=True)
class SaveModel:
    out: str
    replace: bool


@dataclass(frozen=True)
class Progress:
    stage: Literal["starting", "reading", "features", "ready"]
    done: int = 0
    total: int = 0


@dataclass(frozen=True, kw_only=True)
class Guesses:
    """From the labels of one `version` of the situation.

    For each image, `numbers` has a position in `classes` or NO_GUESS, and `is_copy` says whether
    it is a copy of a labelled image.
    """

    version: int
    classes: tuple[str, ...]
    numbers: np.ndarray
    is_copy: np.ndarray


@dataclass(frozen=True)
class Suggested:
    rows: list[int]


@dataclass(frozen=True, kw_only=True)
class Similar:
    """The images most like one, among the `searched` images that have their features so far."""

    row: int
    rows: list[int]
    searched: int


@dataclass(frozen=True, kw_only=True)
class Doubt:
    row: int
    label: str
    likelier: str


@dataclass(frozen=True, kw_only=True)
class Checked:
    doubts: list[Doubt]
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Saved:
    """`score` is what `fit` says of its model, and `notes` are its warnings."""

    out: str
    score: str | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True)
class Stopped:
    """Learning cannot go on."""

    reason: str
    can_save: bool = True


Request = Start | Situation | FindSimilar | FindDoubts | SaveModel
Report = ImageSpec | Progress | Guesses | Suggested | Similar | Checked | Saved | Warned | Stopped
