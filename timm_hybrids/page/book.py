"""Each image's label, as `fit` would read it from the disk just now."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..data.formats.folders import layout_of
from ..data.vocabulary import is_good_name
from ..data.worklist import Worklist
from ..errors import HybridsError
from .options import LabelOptions

Changes = Mapping[int, str | None]  # By the image's row. None takes its label away.

# A spreadsheet may take several steps to save, and is given this long after each.
SECONDS_TO_SETTLE = 0.2
MOST_WAITS = 10


class _Written(NamedTuple):
    """One cell of the table that the page changed. `before` is None if it added the row."""

    row: int
    before: str | None
    after: str


class LabelBook:
    """The labels. They change in memory only once they are on disk."""

    def __init__(self, options: LabelOptions) -> None:
        self._options = options
        self.data = options.read()
        worklist = Worklist.of(options.source, self.data, options.columns())
        if worklist is None:
            raise HybridsError(
                f"{self.data.title} is no folder of image files, which the page needs; use suggest."
            )
        worklist.require_writable()
        self._worklist = worklist
        self._images = self.data.sources[: len(self.data)]
        self.path = worklist.path
        self.root = Path(options.source) if Path(options.source).is_dir() else self.path.parent
        self.labels = list(self.data.labels)
        # Why the table cannot be read at present. Nothing is written until that is mended.
        self.problem: str | None = None
        self._edits_seen = worklist.outside_edits()
        self._cells = worklist.label_cells()
        self._history: list[_Written] = []

        # The images that lie in class folders, each with its folder's class.
        self._folder_classes: dict[int, str] = {}
        # A folder that holds every image is a class only until the table has other classes.
        self._only_folder: str | None = None
        if Path(options.source).is_dir():
            self._find_class_folders()

    def _find_class_folders(self) -> None:
        layout = layout_of(self._images, self.root)
        labels = [layout.places[image].label for image in self._images]
        if len(set(labels)) == 1 and not is_good_name(labels[0] or ""):
            self._only_folder = labels[0]
        else:
            self._folder_classes = {row: label for row, label in enumerate(labels) if label}

    def _read_labels(self) -> list[str | None]:
        """By the reader of `fit`. An image that is gone keeps its label."""
        data = self._options.read()
        label_of = dict(zip(data.sources, data.labels, strict=False))
        return [label_of.get(*pair) for pair in zip(self._images, self.labels, strict=True)]

    def _wait_until_settled(self) -> int:
        edits = self._worklist.outside_edits()
        for _ in range(MOST_WAITS):
            time.sleep(SECONDS_TO_SETTLE)
            if self._worklist.outside_edits() == edits:
                break
            edits = self._worklist.outside_edits()
        return edits

    def refresh(self) -> bool:
        """Takes in what another program did to the table, and says whether there was anything."""
        if self._worklist.outside_edits() == self._edits_seen:
            return False
        self._edits_seen = self._wait_until_settled()
        try:
            self.labels = self._read_labels()
            self._cells = self._worklist.label_cells()
        except HybridsError as error:
            self.problem = str(error)
            return False
        self.problem = None
        return True

    def overwritten(self) -> dict[int, str]:
        """The page's labels that were lost when a spreadsheet saved an older copy of the table.

        Such a copy lacks rows, or lacks every change from some moment on. A cell that holds
        something new is the user's own edit.
        """
        latest = {written.row: written.after for written in self._history}
        in_older_copy = {row: "" for row in latest if row not in self._cells}
        for written in reversed(self._history):
            if self._cells.get(written.row) == written.after:
                break
            if written.row in self._cells and written.before is not None:
                in_older_copy[written.row] = written.before
        return {
            row: latest[row]
            for row, cell in in_older_copy.items()
            if self._cells.get(row, "") == cell and latest[row] not in ("", cell)
        }

    def _may_be_read_otherwise(self, row: int, label: str | None) -> bool:
        """Whether folders or a second table have a say in what this change comes to."""
        if self._only_folder and self._only_folder in (label, self.labels[row]):
            return True
        if self.labels[row] is None:
            return row in self._folder_classes
        return bool(self._folder_classes) or not self._cells.get(row)

    def _confirmation(self, changes: Changes) -> dict[int, str | None]:
        """One row that repeats a folder's class, if the table would have none.

        By such a row the reader knows that the table corrects the class folders, and is not about
        something else.
        """
        cells = {**self._cells, **changes}
        if any(cells.get(row) == label for row, label in self._folder_classes.items()):
            return {}
        for row, label in self._folder_classes.items():
            if row not in changes and self.labels[row] == label:
                return {row: label}
        return {}

    def _write_and_verify(self, changes: Changes) -> None:
        with self._worklist.tentatively():
            self._worklist.set_labels({**self._confirmation(changes), **changes})
            labels = self._read_labels()
            expected = dict(enumerate(self.labels)) if self._folder_classes else {}
            expected.update(changes)
            if any(labels[row] != label for row, label in expected.items()):
                raise HybridsError(
                    f"Nothing was changed, since fit would not read this from {self.path.name}: "
                    "class folders or another table have a say. Rename the folder, move the "
                    "images or edit that table yourself, and start the command again."
                )
        self.labels = labels

    def write(self, changes: Changes) -> None:
        """All of them or none."""
        if self.problem:
            raise HybridsError(self.problem)
        if any(self._may_be_read_otherwise(row, label) for row, label in changes.items()):
            self._write_and_verify(changes)
        else:
            self._worklist.set_labels(changes)
        for row, label in changes.items():
            self._history.append(_Written(row, self._cells.get(row), label or ""))
            self._cells[row] = label or ""
            self.labels[row] = label
