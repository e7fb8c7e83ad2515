"""`suggest`: which images to label next, and which labels to check."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..contracts import Preprocessing
from ..data.dataset import Dataset, natural_order, require_memory
from ..data.formats.columns import Columns
from ..data.memory import Images, Values
from ..data.preprocess import decode
from ..data.reader import as_dataset
from ..data.spec import measure_spec
from ..data.splits import Splits
from ..data.worklist import Worklist
from ..errors import HybridsError, option
from ..features.candidates import candidates, input_size
from ..features.copies import copy_numbers, copy_radius, sketch, with_groups
from ..features.extraction import Extractor
from ..features.views import Block, raw_input
from ..hub.backbones import listed, open_backbones
from ..hub.resolve import ModelLike
from ..inference.feed import batches
from ..inference.process import torch_defaults
from ..inference.run import Device, pick_device
from ..inference.sheet import short_name, stacked_sheets
from ..training.doubts import doubted
from ..training.heads import HeadSearch
from ..training.picking import doubt_of, pick
from ..training.ridge import Labels
from ..training.settings import require_valid
from ..training.vectors import WIDTH, Shortener

MOST_IMAGES, MOST_ASKED, MOST_DRAWN, SAMPLE = 500_000, 2000, 96, 256


@dataclass(eq=False)
class Suggestions:
    """The result of `suggest`. Positions count the images as they were given, or a folder's files by name.

    Args:
        to_label: The positions of the images to label next, best first.
        to_check: The positions of labelled images whose label the others contradict, the most doubtful first.
        likelier: For each of `to_check`, the class that the others speak for.
        names: The name of each image in either list, by its position.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> suggest(load_digits().images[:30] / 16, count=2).to_check.tolist()
        []
    """

    to_label: np.ndarray
    to_check: np.ndarray
    likelier: list[str | int]
    names: dict[int, str]
    _data: Dataset = field(repr=False)
    _preprocessing: Preprocessing = field(repr=False)
    _table: Worklist | None = field(repr=False)

    def sheet(self) -> Figure:
        """The first 96 images of each list, numbered by their row in the table of labels, or else by position."""
        data, lines = self._data, self._table.lines() if self._table else {}

        def caption(row: int) -> str:
            number = f"row {lines[row]}" if row in lines else "" if self._table else f"image {row}"
            return "\n".join(
                filter(None, [number, short_name(data.names[row]) if data.sources else ""])
            )

        changes = [
            f"{caption(row)}\n{str(data.labels[row])[:16]}\nor {str(other)[:16]}?"
            for row, other in zip(self.to_check, self.likelier, strict=True)
        ]
        parts = (
            ("to label", self.to_label, [*map(caption, self.to_label)]),
            ("to check", self.to_check, changes),
        )
        return stacked_sheets(
            [
                (decode(data, rows[:MOST_DRAWN], self._preprocessing, warn=False), captions, title)
                for title, rows, captions in parts
                if len(rows)
            ]
        )


def _describe(
    data: Dataset,
    rows: np.ndarray,
    preprocessing: Preprocessing,
    blocks: Sequence[Block],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """A short vector and a sketch for each of these images, which are never all in memory."""
    require_memory(2 * WIDTH * len(rows), "The features")
    extractor = Extractor(blocks, preprocessing.input_size, device)
    vectors, sketches, done = torch.empty(len(rows), WIDTH, dtype=torch.float16), [], 0
    sample = np.sort(np.random.RandomState(0).permutation(rows)[:SAMPLE])
    with batches("extracting features", data, rows, preprocessing) as decoded:
        shorten = Shortener(extractor(decode(data, sample, preprocessing, warn=False)))
        for batch in decoded:
            vectors[done : (done := done + len(batch))] = shorten(extractor(batch))
            sketches.append(sketch(batch))
    return vectors, torch.cat(sketches)


def _pool(
    usable: np.ndarray, labelled: np.ndarray, asked: np.ndarray, copies: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """One of each set of copies that has no label, and the rows that count as known.

    Rows that were asked for before count as known too, while enough others are left.
    """
    for known in (labelled | asked, labelled):
        rows = np.flatnonzero(usable & ~np.isin(copies, copies[known]))
        if len(rows := rows[np.sort(np.unique(copies[rows], return_index=True)[1])]) >= count:
            break
    return rows, np.flatnonzero(usable & known)


def _read(
    images: Images, labels: Values | None, groups: Values | None, columns: Columns
) -> tuple[Dataset, np.ndarray]:
    """The data, and which of it lies outside any test split."""
    data = as_dataset(
        images,
        labels,
        groups=groups,
        group=columns.group,
        label_column=columns.label,
        every_image=True,
    )
    if len(data) > MOST_IMAGES:
        raise HybridsError(
            f"{data.title} has {len(data):,} images, over the limit of {MOST_IMAGES:,}; give a part."
        )
    if not (usable := np.array([split in (None, "train", "val") for split in data.splits])).any():
        raise HybridsError(
            f"{data.title} has only test images, which must not be chosen by a model."
        )
    return data, usable


def suggest(
    images: Images,
    labels: Values | None = None,
    *,
    count: int = 20,
    backbones: Sequence[ModelLike] | None = None,
    groups: Values | None = None,
    group: str | None = None,
    label_column: str | None = None,
    background: str | None = None,
    seed: int = 0,
    device: Device = "auto",
    progress: bool = True,
) -> Suggestions:
    """Chooses the images whose labels would teach `fit` most, and finds labels that the others contradict.

    It never picks a labelled image, two copies of one, or an image of a test split. It writes nothing.

    Args:
        images: A path or the name of a built-in data set, an array or tensor, or a list of Pillow images or paths.
        labels: One for each image, with None for the unlabelled, unless the data has its own or there are none yet.
        count: How many images to pick, up to 2,000. With 0 it only checks the labels.
        backbones: As for `fit`.
        groups: One for each image; a label is checked against those of other groups only.
        group: The column of a table that holds the groups.
        label_column: The column of a table that holds the labels.
        background: The colour behind transparent pixels; by default white, unless that would erase the images.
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
    columns, count, seed = Columns(label_column, group), int(count), int(seed)
    with torch_defaults(progress):
        (data, usable), where = (
            _read(images, labels, groups, columns),
            pick_device(device or "auto"),
        )
        table, everything = Worklist.of(images, data, columns), np.arange(len(data))
        labelled = np.array([label is not None for label in data.labels])
        spec, learnt = (
            measure_spec(data, everything[usable], background),
            everything[usable & labelled],
        )
        preprocessing = spec.onto(raw_input(spec.channels, input_size(spec.size)))
        shape = open_backbones(listed(backbones), spec, {}).opened, preprocessing.input_size

        # Enlarged images choose no better, and cost four times as much.
        vectors, sketches = _describe(
            data, everything, preprocessing, candidates(*shape, enlarge=False), where
        )
        copies = copy_numbers(sketches, copy_radius(sketches))
        pool, known = _pool(
            usable,
            labelled,
            np.isin(everything, list(table.lines()) if table else []),
            copies,
            count,
        )

        classes = natural_order(str(data.labels[row]) for row in learnt)
        doubt, wrong, likelier = None, learnt[:0], learnt[:0]
        if len(classes) > 1:
            targets = Splits(data, tuple(classes), {}, ()).targets(learnt)
            units = with_groups(copies[learnt], data, learnt)
            given = Labels(targets, units, torch.ones(len(learnt)), len(classes), balanced=True)
            doubt = doubt_of(vectors[learnt], given)
            search = HeadSearch(
                candidates(*shape),
                decode(data, learnt, preprocessing, warn=False),
                given,
                seed,
                where,
            )
            wrong, likelier = doubted(search.solver, given, seed)
        to_label = pick(vectors, pool, known, doubt, count, seed)
    named = [int(classes[at]) if data.label_type == "integer" else classes[at] for at in likelier]
    names = {int(row): data.names[row] for row in (*to_label, *learnt[wrong])}
    return Suggestions(to_label, learnt[wrong], named, names, data, preprocessing, table)
