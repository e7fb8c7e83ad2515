"""A comparison's folder: one writer at a time, and finished runs kept so that it can resume."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import HybridsError, option
from ..output.files import Inputs, OutputFolder, check_output, json_with, staged_file
from .results import ScoredRun

UNFINISHED = "unfinished.json"


def _is_a_comparison(folder: Path) -> bool:
    if (folder / UNFINISHED).is_file():
        return json_with(UNFINISHED, "conditions", "runs")(folder)
    return json_with("protocol.json", "data_sha256", "recipe")(folder)


_REPORT = ("protocol.json", "report.md", "report.json", "accuracy.png", "learning_curves.png")
LAYOUT = OutputFolder((*_REPORT, "runs/model*-seed*.json", UNFINISHED), _is_a_comparison)


@contextmanager
def claim(out: Path, force: bool, inputs: Inputs) -> Iterator[None]:
    """Refuses a folder that must not be written, or that another comparison is using."""
    resumable = (out / UNFINISHED).is_file() and not (out / "report.md").exists()
    check_output(out, force or resumable, LAYOUT, inputs=inputs)
    # Not beside the output, whose parents must not be made for a run that may yet be refused.
    digest = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:24]
    path = Path(tempfile.gettempdir(), f"timm-hybrids-{digest}.lock")
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise HybridsError(
            f"Another comparison is running in {out}; wait for it, or choose another output."
        ) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


class Journal:
    """The finished runs of the comparison in `out`, by name.

    `conditions` is a hash of everything that decides what a run gives. Runs that were kept under
    other conditions are refused, or with `force` forgotten.
    """

    def __init__(self, out: Path, conditions: str, force: bool) -> None:
        self.path = out / UNFINISHED
        self.conditions = conditions
        self.runs: dict[str, ScoredRun] = {}
        if not self.path.is_file():
            return
        stored = json.loads(self.path.read_bytes())
        if stored["conditions"] == conditions:
            self.runs = stored["runs"]
        elif not force:
            raise HybridsError(
                f"{out} holds an unfinished comparison of other data, starting weights or "
                f"settings; choose another output, or start afresh with {option('force', True)}."
            )

    def add(self, name: str, run: ScoredRun) -> None:
        self.runs[name] = run
        content = json.dumps({"conditions": self.conditions, "runs": self.runs})
        with staged_file(self.path, force=True) as draft:
            draft.write_text(content, encoding="utf-8")

    def write_runs(self, folder: Path) -> None:
        """A file for each run, in the folder of the finished comparison."""
        (folder / "runs").mkdir()
        for name, run in self.runs.items():
            (folder / "runs" / f"{name}.json").write_text(json.dumps(run), encoding="utf-8")
