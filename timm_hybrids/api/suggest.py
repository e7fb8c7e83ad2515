"""`suggest`: which images to label next, and which labels to check."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.figure import Figure

from ..contracts import Preprocessing
from ..data.dataset import Dataset
from ..data.formats.columns import Columns
from ..data.memory import Images, Values
from ..data.preprocess import decode
from ..data.reader import as_dataset, with_unlisted_images
from ..data.worklist import Worklist
from ..errors import HybridsError, option
from ..features.images import DecodedImages
from ..features.table import Features
from ..features.training_data import RunSettings, TrainingData
from ..hub.backbones import listed, open_backbones
from ..hub.resolve import ModelLike
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..output.sheet import Sheet, short_name, stacked_sheets
from ..tasks.base import LearningOptions
from ..tasks.head_task import Doubts, HeadTask, Label
from ..tasks.registry import task_named
from ..training.advice import Pool, doubted_labels, next_to_label, short_vectors
from .keywords import require_valid
from .learning import image_spec, outside_test

MOST_IMAGES = 500_000
MOST_ASKED = 2000
MOST_DRAWN = 96


@dataclass(kw_only=True, eq=False)
class Suggestions:
    """The result of `suggest`.

    Positions count the images as they were given, or a folder's files by name.

    Args:
        to_label: The positions of the images to label next, best first.
        to_check: The positions of labelled images whose label the others contradict, the most
            doubtful first.
        likelier: For each of `to_check`, the label that the others speak for.
        names: The name of each image in either list, by its position.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> suggest(load_digits().images[:30] / 16, count=2).to_check.tolist()
        []
    """

    to_label: np.ndarray
    to_check: np.ndarray
    likelier: list[Label]
    names: dict[int, str]
    _data: Dataset = field(repr=False)
    _preprocessing: Preprocessing = field(repr=False)
    _table: Worklist | None = field(repr=False)

    def _caption(self, row: int, table_rows: dict[int, int]) -> str:
        lines = []
        if row in table_rows:
            lines.append(f"row {table_rows[row]}")
        elif not self._table:
            lines.append(f"image {row}")
        if self._data.sources:
            lines.append(short_name(self._data.names[row]))
        return "\n".join(lines)

    def sheet(self) -> Figure:
        """The first 96 images of each list, numbered by their row in the table, or by position."""
        table_rows = self._table.lines() if self._table else {}
        requests = [self._caption(row, table_rows) for row in self.to_label]
        doubts = []
        for row, likelier in zip(self.to_check, self.likelier, strict=True):
            given = str(self._data.labels[row])
            doubts.append(f"{self._caption(row, table_rows)}\n{given[:16]}\nor {likelier!s:.16}?")
        sheets = []
        for title, rows, captions in (
            ("to label", self.to_label, requests),
            ("to check", self.to_check, doubts),
        ):
            if len(rows):
                images = decode(self._data, rows[:MOST_DRAWN], self._preprocessing, warn=False)
                sheets.append(Sheet(images, captions[:MOST_DRAWN], title))
        return stacked_sheets(sheets)


def _pool(data: Dataset, table: Worklist | None) -> Pool:
    if len(data) > MOST_IMAGES:
        raise HybridsError(
            f"{data.title} has {len(data):,} images, over the limit of {MOST_IMAGES:,}; "
            "give a part."
        )
    usable = outside_test(data)
    if not usable.any():
        raise HybridsError(
            f"{data.title} has only test images, which must not be chosen by a model."
        )
    return Pool(
        usable=usable,
        labelled=np.array([label is not None for label in data.labels]),
        asked=np.isin(np.arange(len(data)), list(table.lines()) if table else []),
    )


def suggest(
    images: Images,
    labels: Values | None = None,
    *,
    count: int = 20,
    task: str | None = None,
    backbones: Sequence[ModelLike] | None = None,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    background: str | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = True,
) -> Suggestions:
    """Chooses the images whose labels would teach `fit` most, and finds labels that look wrong.

    It never picks a labelled image, two copies of one, or an image of a test split. It writes
    nothing beside the data.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow
            images or paths.
        labels: One for each image, with None for the unlabelled, unless the data has its own or
            there are none yet.
        count: How many images to pick, up to 2,000. With 0 it only checks the labels.
        task: As for `fit`.
        backbones: As for `fit`.
        groups: One for each image; a label is checked against those of other groups only.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        background: The colour behind transparent pixels; by default white, unless that would erase
            the images.
        seed: For the folds, and for the sample that stands for over 3,000 images.
        device: "cpu", "cuda", "mps", or "auto" for a GPU where there is one.
        progress: Show a progress bar in a terminal or notebook.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits(n_class=3)
        >>> advice = suggest(digits.images[:60] / 16, count=3)
        >>> sorted(digits.target[advice.to_label].tolist())
        [0, 1, 2]
    """
    require_valid(count=count, background=background, seed=seed)
    if count > MOST_ASKED:
        raise HybridsError(
            f"{option('count', count)} is over the limit of {MOST_ASKED:,}; label in rounds."
        )
    with torch_defaults(progress):
        settings = RunSettings(seed=int(seed), device=pick_device(device or "auto"))
        dataset = as_dataset(
            images, labels, groups=groups, group=group, label_column=label_column, task=task
        )
        dataset = with_unlisted_images(dataset)
        table = Worklist.of(images, dataset, Columns(label=label_column, group=group))
        pool = _pool(dataset, table)
        head_task = task_named(dataset.task)
        assert isinstance(head_task, HeadTask)

        usable_rows = np.flatnonzero(pool.usable)
        spec = image_spec(dataset, usable_rows, background)
        options = LearningOptions()
        preprocessing = head_task.preprocessing(spec, options)
        from_hub = head_task.hub_backbones(spec, options)
        opened = open_backbones(listed(backbones), spec, {}, from_hub).opened
        decoded = DecodedImages(dataset, np.arange(len(dataset)), preprocessing)
        features = Features(decoded, settings.device)

        splits = head_task.splits_for_advice(dataset, np.flatnonzero(pool.usable & pool.labelled))
        data = None
        doubts: Doubts[Label] = Doubts(np.zeros(0, int), [])
        if splits:
            data = TrainingData(splits=splits, settings=settings, images=decoded, features=features)
            doubts = doubted_labels(head_task, data, opened)
        to_label = np.zeros(0, int)
        if count:
            vectors = short_vectors(head_task, decoded, features, opened)
            to_label = next_to_label(
                head_task, data, decoded, vectors, pool, count=int(count), seed=settings.seed
            )
    return Suggestions(
        to_label=to_label,
        to_check=doubts.positions,
        likelier=doubts.likelier,
        names={int(row): dataset.names[row] for row in (*to_label, *doubts.positions)},
        _data=dataset,
        _preprocessing=preprocessing,
        _table=table,
    )
