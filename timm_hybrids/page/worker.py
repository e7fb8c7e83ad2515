"""The learning process.

Its main thread does all that runs a backbone. Guesses and suggestions have a thread each, so that
they never wait for that.
"""

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextvars import copy_context
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ..api.fit import fit
from ..api.learning import image_spec
from ..errors import ON_COMMAND_LINE, HybridsError, one_line
from ..inference.process import torch_defaults
from ..tasks.trained import main_split
from .advisor import Advisor
from .messages import (
    Checked,
    FindDoubts,
    FindSimilar,
    Progress,
    Report,
    Request,
    Saved,
    SaveModel,
    Situation,
    Start,
    Stopped,
    Suggested,
    Warned,
)
from .rounds import ROUND

# Saving and checking wait for the step under way, but each step sets the backbones up anew.
SECONDS_A_STEP = 5
SMALLEST_STEP = 64
LARGEST_STEP = 512
SECONDS_BETWEEN_SUGGESTIONS = 1.0
READ_BETWEEN_REPORTS = 25


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._start: Start = connection.recv()
        self._situation: Situation = connection.recv()
        self._tasks: list[Request] = []
        self._wanted_similar: int | None = None
        self._advisor: Advisor | None = None
        self._step = SMALLEST_STEP
        self._has_task = threading.Event()
        self._guesses_are_stale = threading.Event()
        self._suggestions_are_stale = threading.Event()

    def _report(self, report: Report) -> None:
        with self._sending:
            try:
                self._connection.send(report)
            except OSError:  # The server is gone.
                os._exit(0)

    def _in_background(self, loop: Callable[[], None]) -> None:
        def run() -> None:
            with torch_defaults(progress=False):
                loop()

        threading.Thread(target=copy_context().run, args=[run], daemon=True).start()

    def _listen(self) -> None:
        while True:
            try:
                request = self._connection.recv()
            except (EOFError, OSError):  # The server was killed.
                os._exit(0)
            if isinstance(request, Situation):
                self._situation = request
                self._advise_again()
            elif isinstance(request, FindSimilar):
                self._wanted_similar = request.row
                self._find_similar()
            else:
                self._tasks.append(request)
                self._has_task.set()

    def _advise_again(self) -> None:
        self._guesses_are_stale.set()
        self._suggestions_are_stale.set()

    def _find_similar(self) -> None:
        row = self._wanted_similar
        if row is not None and self._advisor and self._advisor.ready[row]:
            self._wanted_similar = None
            self._report(self._advisor.similar(row))

    def _keep_guessing(self, advisor: Advisor) -> None:
        while self._guesses_are_stale.wait():
            self._guesses_are_stale.clear()
            self._report(advisor.guesses(self._situation))

    def _keep_suggesting(self, advisor: Advisor) -> None:
        while self._suggestions_are_stale.wait():
            self._suggestions_are_stale.clear()
            self._report(Suggested(advisor.suggestions(self._situation, ROUND)))
            time.sleep(SECONDS_BETWEEN_SUGGESTIONS)

    def _tell_read(self, count: int) -> None:
        if count % READ_BETWEEN_REPORTS == 0:
            self._report(Progress("reading", count, len(self._start.data)))

    def _prepare(self) -> Advisor:
        start = self._start
        spec = image_spec(start.data, np.sort(start.shuffled), start.options.background)
        self._report(spec)
        advisor = Advisor(start, spec, self._tell_read)
        self._report(Progress("features", 0, len(start.shuffled)))
        self._in_background(lambda: self._keep_guessing(advisor))
        self._in_background(lambda: self._keep_suggesting(advisor))
        return advisor

    def _next_rows(self, advisor: Advisor) -> np.ndarray:
        """Those that the user waits for, then the labelled ones, then those to be drawn next."""
        shuffled = self._start.shuffled
        situation = self._situation
        asked_about = [] if self._wanted_similar is None else [self._wanted_similar]
        urgency = advisor.labelled(situation).astype(int)
        urgency[[*asked_about, *situation.shown]] = 2
        lacking = shuffled[~advisor.ready[shuffled]]
        return lacking[np.argsort(-urgency[lacking], kind="stable")[: self._step]]

    def _compute(self, advisor: Advisor, rows: np.ndarray) -> None:
        start = time.perf_counter()
        advisor.compute(rows)
        in_time = round(len(rows) * SECONDS_A_STEP / (time.perf_counter() - start))
        self._step = min(max(in_time, SMALLEST_STEP), LARGEST_STEP)
        done = int(advisor.ready.sum())
        total = len(self._start.shuffled)
        self._report(Progress("ready" if done == total else "features", done, total))
        self._advise_again()
        self._find_similar()

    def _check(self) -> Checked:
        if self._advisor is None:
            return Checked(doubts=[], error="Labels cannot be checked without the features.")
        try:
            return Checked(doubts=self._advisor.doubts(self._situation))
        except HybridsError as error:
            return Checked(doubts=[], error=str(error))

    def _save(self, request: SaveModel) -> Saved:
        """As the command `fit`, from what is on disk."""
        options = self._start.options
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                result = fit(
                    options.source,
                    task="classes",
                    backbones=options.backbones,
                    group=options.group,
                    label_column=options.label_column,
                    background=options.background,
                    device=options.device,
                    out=request.out,
                    force=request.replace,
                )
        except (HybridsError, OSError) as error:
            return Saved(out=request.out, error=one_line(error))
        split = main_split(result.scores)
        return Saved(
            out=request.out,
            score=f"{split}: {result.scores[split].headline()}" if split else None,
            notes=tuple(dict.fromkeys(one_line(warning.message) for warning in caught)),
        )

    def _learn_a_step(self, advisor: Advisor) -> bool:
        """Says whether there was anything left to do."""
        rows = self._next_rows(advisor)
        if len(rows):
            try:
                self._compute(advisor, rows)
            except HybridsError as error:
                self._advisor = None
                self._report(Stopped(str(error)))
        return bool(len(rows))

    def _show_warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        self._report(Warned(one_line(message)))

    def run(self) -> None:
        warnings.showwarning = self._show_warning
        self._in_background(self._listen)
        try:
            self._advisor = self._prepare()
        except HybridsError as error:
            # The model can still be saved, if the labelled images are in order.
            self._report(Stopped(str(error)))
        while True:
            self._has_task.clear()
            if self._tasks:
                task = self._tasks.pop(0)
                if isinstance(task, SaveModel):
                    self._report(self._save(task))
                elif isinstance(task, FindDoubts):
                    self._report(self._check())
            elif not (self._advisor and self._learn_a_step(self._advisor)):
                self._has_task.wait()


def _end_with_its_thread(failure: threading.ExceptHookArgs) -> None:
    """Or else the page would wait for guesses that never come."""
    threading.__excepthook__(failure)
    os._exit(1)


def work(connection: Connection) -> None:
    """Runs until the server ends it."""
    ON_COMMAND_LINE.set(True)
    sys.stdout = sys.stderr  # Only the address goes to stdout.
    threading.excepthook = _end_with_its_thread
    # As an exception, so that a model that is half written is cleared away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with torch_defaults(progress=False):
            Worker(connection).run()
    except (KeyboardInterrupt, EOFError):
        os._exit(0)  # A usual exit would tear torch down under the other threads.
