"""The one way to write output: aside first, then moved into place."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import HybridsError


def check_output(out: Path, force: bool, *, folder: bool = True) -> None:
    """Refuse an output that cannot be written, before any long work."""
    target = out.resolve()
    if target.exists():
        if target.is_dir() != folder:
            raise HybridsError(f"{out} exists and is not a {'folder' if folder else 'file'}; choose another output.")
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):  # Neither can be renamed safely.
            raise HybridsError(f"{out} holds the working directory or is a mount point; choose a folder inside it.")
        if not force and (not folder or any(target.iterdir())):
            raise HybridsError(f"{out} exists; choose another output, or replace it with --force (force=True).")
    try:
        tempfile.TemporaryFile(dir=next(parent for parent in target.parents if parent.exists())).close()
    except OSError as error:
        raise HybridsError(f"Cannot write {out}: {error.strerror}; choose another output.") from error


@contextmanager
def _aside(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
        try:
            yield Path(scratch, target.name)
        except OSError as error:
            raise HybridsError(f"Cannot write {target}: {error.strerror or error}.") from error


@contextmanager
def staged_file(out: Path, force: bool) -> Iterator[Path]:
    check_output(out, force, folder=False)
    with _aside(out.resolve()) as draft:
        yield draft
        draft.replace(out.resolve())


@contextmanager
def staged_folder(out: Path, force: bool, stale: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder that becomes `out`.

    What else the old folder held moves along, except the names in `stale`.
    """
    check_output(out, force)
    target = out.resolve()
    with _aside(target) as draft:
        draft.mkdir()
        yield draft
        check_output(out, force)
        if not target.exists():
            draft.rename(target)
            return
        # Outside the scratch folder, so that a kill between the renames leaves the old files on disk.
        old = target.with_name(f"{target.name}.replaced-{os.urandom(4).hex()}")
        try:
            target.rename(old)
            draft.rename(target)
        finally:
            if not target.exists():
                old.rename(target)
        for entry in old.iterdir():
            if entry.name not in stale and not os.path.lexists(target / entry.name):
                entry.rename(target / entry.name)
        shutil.rmtree(old)
