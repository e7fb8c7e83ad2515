"""A comparison's folder: one writer at a time, and finished runs kept so that an interrupted comparison resumes."""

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
        raise HybridsError(
            f"Another comparison is running in {out}; wait for it, or choose another output."
        ) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


def keep_runs(out: Path, conditions: str, runs: dict[str, SeedResult]) -> None:
    """`conditions` is a hash of everything that decides what a run gives."""
    with staged_file(out / UNFINISHED, force=True) as draft:
        draft.write_text(json.dumps({"conditions": conditions, "runs": runs}), encoding="utf-8")


def finished_runs(out: Path, conditions: str, force: bool) -> dict[str, SeedResult]:
    """Those that were kept under these conditions, by name."""
    if not (out / UNFINISHED).is_file():
        return {}
    stored = json.loads((out / UNFINISHED).read_bytes())
    if stored["conditions"] != conditions and not force:
        raise HybridsError(
            f"{out} holds an unfinished comparison of other data, starting weights or settings; "
            f"choose another output, or start afresh with {option('force', True)}."
        )
    return stored["runs"] if stored["conditions"] == conditions else {}
