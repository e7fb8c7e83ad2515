"""A comparison's folder: one writer at a time, and finished runs kept so that an interrupted comparison resumes."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import HybridsError, option
from ..output.files import Inputs, OutputFolder, check_output, json_with, staged_file
from .results import SeedResult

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
    # Not beside the output, whose parent folders must not be made for a run that may yet be refused.
    digest = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:24]
    path = Path(tempfile.gettempdir(), f"timm-hybrids-{digest}.lock")
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise HybridsError(f"Another comparison is running in {out}; wait for it, or choose another output.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


@dataclass
class Journal:
    """The finished runs by name. `conditions` is a hash of everything that decides what a run gives."""

    path: Path
    conditions: str
    runs: dict[str, SeedResult] = field(default_factory=dict)

    def add(self, name: str, run: SeedResult) -> None:
        self.runs[name] = run
        with staged_file(self.path, force=True) as draft:
            draft.write_text(json.dumps({"conditions": self.conditions, "runs": self.runs}), encoding="utf-8")


def open_journal(out: Path, conditions: str, force: bool) -> Journal:
    """With the runs that were finished under these conditions, if any."""
    path = out / UNFINISHED
    if not path.is_file():
        return Journal(path, conditions)
    stored = json.loads(path.read_bytes())
    if stored["conditions"] == conditions:
        return Journal(path, conditions, stored["runs"])
    if not force:
        raise HybridsError(
            f"{out} holds an unfinished comparison of other data, starting weights or settings; "
            f"choose another output, or start afresh with {option('force', True)}."
        )
    return Journal(path, conditions)
