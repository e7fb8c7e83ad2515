"""All that the user can do on the page. Every tab works on the one session."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..api.keywords import require_valid
from ..api.learning import outside_test
from ..data.dataset import natural_order
from ..data.spec import ImageSpec
from ..errors import HybridsError
from ..hub.layout import FOLDER
from ..inference.run import pick_device
from ..output.files import check_output
from .book import Changes, LabelBook
from .findings import Findings
from .messages import FindDoubts, FindSimilar, Report, Request, SaveModel, Situation, Start, Stopped
from .names import class_name, refuse_twin
from .options import LabelOptions
from .pictures import Pictures
from .rounds import Rounds
from .score import Trial

MOST_IMAGES = 500_000


@dataclass(kw_only=True)
class Step:
    """What one action did, so that it can be undone.

    Args:
        before: The labels that it replaced.
        after: The labels that it gave.
        skipped: The images that it passed over.
        kept: The doubted images whose label it confirmed.
        renamed: The name of a class before and after.
        position: Where a class that it merged away stood in the list.
        trials: Those whose guess it renamed.
    """

    before: Changes = field(default_factory=dict)
    after: Changes = field(default_factory=dict)
    skipped: Sequence[int] = ()
    kept: Sequence[int] = ()
    renamed: tuple[str, str] | None = None
    position: int | None = None
    trials: Sequence[Trial] = ()


@dataclass(frozen=True, kw_only=True)
class Restored:
    """So many labels were put back into the table, by the step of this number."""

    count: int
    step: int


class Session:
    """Hold `lock` round every use. An action returns the number by which `undo` knows it.

    Args:
        options: The folder, and how it is read.
        ask_learner: Sends a request to the learning process, whose reports come to `take`.
    """

    def __init__(self, options: LabelOptions, ask_learner: Callable[[Request], None]) -> None:
        require_valid(background=options.background)
        pick_device(options.device)
        self.lock = threading.RLock()
        self.options = options
        self.book = LabelBook(options)
        data = self.book.data
        if len(data) > MOST_IMAGES:
            raise HybridsError(
                f"{data.title} has {len(data):,} images, over the limit of {MOST_IMAGES:,}; "
                "give a part."
            )
        self.rows: list[int] = np.flatnonzero(outside_test(data)).tolist()
        if not self.rows:
            raise HybridsError(
                f"{data.title} has only test images, which must not be chosen by a model."
            )
        self._usable = frozenset(self.rows)
        shuffled = np.random.RandomState(0).permutation(self.rows)
        self.pictures = Pictures(data, shuffled, options.background)
        self.rounds = Rounds(shuffled.tolist())
        self.findings = Findings()
        self.classes: list[str] = []  # A class keeps its place, and so its digit.
        self.trials: list[Trial] = []
        self.kept: set[int] = set()
        self.restored: Restored | None = None
        self.version = 0
        self._overwritten: Changes = {}
        self._ever_labelled: set[int] = set()
        self._examples: dict[str, int | None] = {}
        self._steps: list[Step | None] = []
        self._ask_learner = ask_learner
        self._ask_learner(Start(options=options, data=data, shuffled=shuffled))
        self._changed()

    @property
    def labels(self) -> list[str | None]:
        return self.book.labels

    def take(self, report: Report) -> None:
        """From the learning process."""
        if isinstance(report, ImageSpec):
            self.pictures.use(report)
            return
        with self.lock:
            self.findings.take(report)

    def lose_learner(self) -> None:
        reason = "The learning process ended, perhaps for lack of memory; start the command again."
        self.take(Stopped(reason, can_save=False))

    def shows(self, row: int) -> bool:
        return row in self._usable

    def guess(self, row: int) -> str | None:
        guess = self.findings.guess(row)
        return guess if guess in self.classes else None

    def rows_of(self, name: str) -> list[int]:
        return [row for row in self.rows if self.labels[row] == name]

    def example(self, name: str) -> int | None:
        """One image of this class. It stays the same for as long as it has that label."""
        row = self._examples.get(name)
        if row is None or self.labels[row] != name:
            self._examples[name] = next(iter(self.rows_of(name)), None)
        return self._examples[name]

    def _note_trials(self) -> None:
        """An image counts once, with a guess by a head that has never seen a label for it."""
        labelled = {row for row in self.rows if self.labels[row] is not None}
        guesses = self.findings.guesses
        for row in sorted((labelled - self._ever_labelled) & self.rounds.drawn):
            guess = self.guess(row)
            if guess and guesses and not guesses.is_copy[row]:
                self.trials.append(Trial(row=row, guess=guess, labels=len(labelled)))
        self._ever_labelled |= labelled

    def _changed(self) -> None:
        present = set(filter(None, set(self.labels)))
        self.classes += natural_order(present.difference(self.classes))
        self._note_trials()
        self.rounds.deal_if_done(self.labels, self.findings.suggested)
        self.version += 1
        situation = Situation(
            version=self.version,
            labels=list(self.labels),
            shown=list(self.rounds.rows),
            skipped=list(self.rounds.skipped),
        )
        self._ask_learner(situation)

    def _record(self, step: Step) -> int:
        self._steps.append(step)
        self._changed()
        return len(self._steps) - 1

    def _write(self, changes: Changes) -> Step:
        before = {row: self.labels[row] for row in changes}
        self.book.write(changes)
        return Step(before=before, after=changes)

    def refresh(self) -> None:
        """Takes in an edit of the table, and puts back what it overwrote."""
        labels_before = self.labels
        if self.book.refresh():
            emptied = set(labels_before).difference(self.labels)
            self._overwritten = self.book.overwritten()
            gone = emptied.difference(self._overwritten.values())
            self.classes = [name for name in self.classes if name not in gone]
            self._changed()
        if self._overwritten and not self.book.problem:
            step = self._write(self._overwritten)
            self._overwritten = {}
            self.restored = Restored(count=len(step.after), step=self._record(step))

    def _require_class(self, name: str) -> None:
        if name not in self.classes:
            raise HybridsError(f"There is no class {name} any more; choose another.")

    def label(self, labels: Mapping[int, str], seen: Mapping[int, str | None]) -> int:
        """`seen` has the label that the user's tab showed for each image."""
        for row, label in labels.items():
            self._require_class(label)
            if self.labels[row] not in (seen[row], label):
                name = Path(self.book.data.names[row]).name
                now = self.labels[row] or "unlabelled"
                raise HybridsError(
                    f"{name} became {now} in another tab or in the table, so nothing was changed; "
                    "label it again if you disagree."
                )
        in_use = set(filter(None, set(self.labels)))
        for name in set(labels.values()) - in_use:  # The table may have gained another spelling.
            refuse_twin(name, in_use)
        changes = {row: label for row, label in labels.items() if label != self.labels[row]}
        return self._record(self._write(changes))

    def skip(self, rows: Sequence[int]) -> int:
        skipped = [row for row in rows if self.rounds.is_open(row, self.labels)]
        self.rounds.skipped.update(skipped)
        return self._record(Step(skipped=skipped))

    def show_skipped(self) -> None:
        self.rounds.skipped.clear()
        self._changed()

    def keep(self, rows: Sequence[int]) -> int:
        """These labels are right, though they were doubted."""
        self.kept.update(rows)
        return self._record(Step(kept=rows))

    def add_class(self, typed: str) -> None:
        self.classes.append(class_name(typed, self.classes))

    def remove_class(self, name: str) -> None:
        self._require_class(name)
        if name in self.labels:
            raise HybridsError(f"The class {name} has images; merge it into another.")
        self.classes.remove(name)

    def _move_class(self, old: str, new: str) -> Step:
        step = self._write({row: new for row, label in enumerate(self.labels) if label == old})
        step.renamed = (old, new)
        step.trials = [trial for trial in self.trials if trial.guess == old]
        for trial in step.trials:
            trial.guess = new
        return step

    def rename_class(self, old: str, typed: str) -> int:
        self._require_class(old)
        new = class_name(typed, [name for name in self.classes if name != old])
        step = self._move_class(old, new)
        self.classes[self.classes.index(old)] = new
        return self._record(step)

    def merge_class(self, old: str, into: str) -> int:
        self._require_class(old)
        self._require_class(into)
        if old == into:
            raise HybridsError("Choose another class to merge it into.")
        step = self._move_class(old, into)
        step.position = self.classes.index(old)
        self.classes.remove(old)
        return self._record(step)

    def _undo_renaming(self, step: Step, old: str, new: str) -> None:
        for trial in step.trials:
            trial.guess = old
        if old in self.classes:
            return
        if step.position is None and new in self.classes:
            self.classes[self.classes.index(new)] = old
        else:
            self.classes.insert(step.position or 0, old)

    def undo(self, number: int) -> list[int]:
        """Returns the step's images. A label that has changed since then stays."""
        step = self._steps[number] if 0 <= number < len(self._steps) else None
        if step is None:
            raise HybridsError("That was already undone.")
        unchanged = [row for row, label in step.after.items() if self.labels[row] == label]
        changes = {row: step.before[row] for row in unchanged}
        for name in set(filter(None, changes.values())).difference(self.classes):
            others = [other for other in self.classes if other not in step.after.values()]
            refuse_twin(name, others)
        self._write(changes)
        self._steps[number] = None
        self.rounds.skipped.difference_update(step.skipped)
        self.kept.difference_update(step.kept)
        if step.renamed:
            self._undo_renaming(step, *step.renamed)
        rows = [] if step.renamed else [*unchanged, *step.skipped, *step.kept]
        self.rounds.bring_back(rows, self.labels)
        self._changed()
        return rows

    def find_similar(self, row: int) -> None:
        self.findings.similar.pop(row, None)
        self._ask_learner(FindSimilar(row))

    def _require_learner(self) -> None:
        stopped = self.findings.stopped
        if stopped and not stopped.can_save:
            raise HybridsError(stopped.reason)

    def find_doubts(self) -> None:
        self._require_learner()
        if not self.findings.is_checking:
            self.findings.is_checking = True
            self._ask_learner(FindDoubts())

    def usual_output(self) -> Path:
        """Beside the data, where the next reading of the folder does not meet it."""
        root = self.book.root.resolve()
        return root.parent / f"{root.name}-model"

    def save(self, typed: str, replace: bool) -> bool:
        """Starts to save. False, with nothing done, if the user must first agree to `replace`."""
        self._require_learner()
        if self.findings.is_saving:
            raise HybridsError("A model is being saved already; wait for it.")
        if len({self.labels[row] for row in self.rows} - {None}) < 2:
            raise HybridsError("A model needs labels of two classes or more; label some first.")
        if not typed.strip() or not typed.isprintable():
            raise HybridsError("Name a folder for the model.")
        out = Path(os.path.expanduser(typed.strip())).absolute()  # noqa: PTH111, which never raises.
        check_output(out, force=True, layout=FOLDER, inputs=self.book.data.sources)
        if out.exists() and any(out.iterdir()) and not replace:
            return False
        self.findings.is_saving = True
        self.findings.saved = None
        self._ask_learner(SaveModel(out=str(out), replace=replace))
        return True
