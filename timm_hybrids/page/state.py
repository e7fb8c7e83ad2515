"""What the page shows, as records that go to it as JSON."""

import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.dataset import readable
from ..errors import printable
from .messages import Checked, Progress, Saved, Similar
from .score import Point, learning_curve
from .session import Restored, Session


@dataclass(frozen=True, kw_only=True)
class Card:
    row: int
    name: str
    label: str | None
    guess: str | None
    skipped: bool
    kept: bool


@dataclass(frozen=True, kw_only=True)
class ClassEntry:
    """`example` is the row of one of its images."""

    name: str
    count: int
    example: int | None


@dataclass(frozen=True, kw_only=True)
class Score:
    """`skipped` counts the drawn images that the user passed over, on which it says nothing."""

    curve: list[Point]
    skipped: int


@dataclass(frozen=True, kw_only=True)
class Saving:
    usual_output: str
    is_running: bool
    result: Saved | None
    command: str | None


@dataclass(frozen=True, kw_only=True)
class State:
    """`guesses_version` equals `version` once the guesses are from the latest labels."""

    title: str
    table: str
    images: int
    labelled: int
    skipped: int
    version: int
    guesses_version: int
    pictures_version: int
    classes: list[ClassEntry]
    round_number: int
    round: list[int]
    cards: list[Card]
    score: Score
    progress: Progress
    is_checking: bool
    checked: Checked | None
    similar: Similar | None
    saving: Saving
    restored: Restored | None
    table_problem: str | None
    learning_problem: str | None
    warnings: list[str]


def _card(session: Session, row: int) -> Card:
    path = session.book.data.sources[row].relative_to(session.book.root)
    return Card(
        row=row,
        name=printable(readable(path.as_posix())),
        label=session.labels[row],
        guess=session.guess(row),
        skipped=row in session.rounds.skipped,
        kept=row in session.kept,
    )


def _classes(session: Session) -> list[ClassEntry]:
    labels = [session.labels[row] for row in session.rows]
    counts = Counter(labels)
    return [
        ClassEntry(name=name, count=counts[name], example=session.example(name))
        for name in session.classes
    ]


def _predict_command(session: Session, out: str) -> str:
    words = ["timm-hybrids", "predict", out, str(session.book.root.absolute())]
    if session.options.label_column:
        words += ["--label", session.options.label_column]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _saving(session: Session) -> Saving:
    saved = session.findings.saved
    return Saving(
        usual_output=str(session.usual_output()),
        is_running=session.findings.is_saving,
        result=saved,
        command=_predict_command(session, saved.out) if saved and not saved.error else None,
    )


def state_of(session: Session, rows: Sequence[int], like: int | None, problem: str | None) -> State:
    """With cards for the round and for `rows`, and the images that are `like` one."""
    findings = session.findings
    rounds = session.rounds
    classes = _classes(session)
    skipped = {row for row in rounds.skipped if session.labels[row] is None}
    return State(
        title=session.book.data.title,
        table=session.book.path.name,
        images=len(session.rows),
        labelled=sum(entry.count for entry in classes),
        skipped=len(skipped),
        version=session.version,
        guesses_version=findings.guesses.version if findings.guesses else 0,
        pictures_version=session.pictures.version,
        classes=classes,
        round_number=rounds.number,
        round=list(rounds.rows),
        cards=[_card(session, row) for row in dict.fromkeys([*rounds.rows, *rows])],
        score=Score(
            curve=learning_curve(session.trials, session.labels),
            skipped=len(skipped & rounds.drawn),
        ),
        progress=findings.progress,
        is_checking=findings.is_checking,
        checked=findings.checked,
        similar=None if like is None else findings.similar.get(like),
        saving=_saving(session),
        restored=session.restored,
        table_problem=problem or session.book.problem,
        learning_problem=findings.stopped.reason if findings.stopped else None,
        warnings=list(findings.warnings),
    )
