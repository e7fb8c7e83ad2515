"""The latest that the learning process has reported, and what the page still waits for."""

from dataclasses import dataclass, field

from .messages import (
    NO_GUESS,
    Checked,
    Guesses,
    Progress,
    Report,
    Saved,
    Similar,
    Stopped,
    Suggested,
    Warned,
)

SIMILAR_KEPT = 20


@dataclass
class Findings:
    progress: Progress = Progress("starting")
    guesses: Guesses | None = None
    suggested: list[int] = field(default_factory=list)
    similar: dict[int, Similar] = field(default_factory=dict)
    checked: Checked | None = None
    is_checking: bool = False
    saved: Saved | None = None
    is_saving: bool = False
    warnings: list[str] = field(default_factory=list)
    stopped: Stopped | None = None

    def take(self, report: Report) -> None:
        match report:
            case Progress():
                self.progress = report
            case Guesses():
                self.guesses = report
            case Suggested():
                self.suggested = report.rows
            case Similar():
                recent = list(self.similar.items())[-SIMILAR_KEPT:]
                self.similar = dict([*recent, (report.row, report)])
            case Checked():
                self.checked = report
                self.is_checking = False
            case Saved():
                self.saved = report
                self.is_saving = False
            case Warned() if report.message not in self.warnings:
                self.warnings.append(report.message)
            case Stopped():
                self.stopped = report
                self.is_checking &= report.can_save
                self.is_saving &= report.can_save

    def guess(self, row: int) -> str | None:
        if self.guesses is None or self.guesses.numbers[row] == NO_GUESS:
            return None
        return self.guesses.classes[self.guesses.numbers[row]]
