"""The one guard for output: written aside, moved into place, and replacing only what is ours."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import HybridsError, option, some
from .marks import is_our_picture

Inputs = Collection[Path]

_WINDOWS_IN_USE = (5, 32, 1224)  # Denied, open elsewhere, mapped.


@dataclass(frozen=True)
class OutputFolder:
    """The folder that one command writes.

    Args:
        owns: Glob patterns, such as `runs/seed*.json`, for every file that the command may write
            or must drop. The first is a plain name.
        recognises: Whether the command wrote this folder, in any release.
        renews: Files that the command may both read and replace, as when a model is trained on in
            its own folder.
    """

    owns: tuple[str, ...]
    recognises: Callable[[Path], bool]
    renews: tuple[str, ...] = ()

    def swap_mark(self, folder: Path) -> Path:
        """Lies there while files are swapped, so that after a kill they are known as ours."""
        return folder / f".replacing-{self.owns[0]}"


def json_with(name: str, *keys: str) -> Callable[[Path], bool]:
    """Recognises a folder by a JSON file of this name that has these keys."""
    return lambda folder: set(keys) <= json.loads((folder / name).read_bytes()).keys()


def pictures_only(*names: str) -> Callable[[Path], bool]:
    """Recognises a folder of plots by the program named in them."""

    def recognises(folder: Path) -> bool:
        pictures = [folder / name for name in names]
        return all(is_our_picture(path) for path in pictures if path.exists())

    return recognises


def _is_ours(folder: Path, layout: OutputFolder) -> bool:
    try:
        return layout.swap_mark(folder).is_file() or layout.recognises(folder)
    except (OSError, ValueError, AttributeError, EOFError):
        return False


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _owned(folder: Path, patterns: list[list[str]]) -> Iterator[Path]:
    """The files that match. Links are not followed: what lies behind one is not in this folder."""
    for entry in sorted(folder.iterdir()):
        matching = [pattern for pattern in patterns if fnmatchcase(entry.name, pattern[0])]
        deeper = [pattern[1:] for pattern in matching if len(pattern) > 1]
        if not _is_real_folder(entry):
            if len(deeper) < len(matching):
                yield entry
        elif deeper:
            yield from _owned(entry, deeper)


def _refuse_foreign(out: Path, names: Iterable[object]) -> None:
    names = list(names)
    if names:
        raise HybridsError(
            f"{out} holds {some(names)}, which this command did not write and "
            f"{option('force', True)} does not replace; choose another output, or move them away."
        )


def _replaced(out: Path, layout: OutputFolder) -> list[Path]:
    """The files of an existing folder that a new output replaces."""
    target = out.resolve()
    patterns = [pattern.split("/") for pattern in layout.owns]
    ours = _is_ours(target, layout)
    in_the_way = []
    for entry in sorted(target.iterdir()):
        # Without case, as macOS and Windows compare names. Files that we would only drop count too:
        # once our output lay beside them, the next run would take them for its own.
        name = entry.name.lower()
        matching = [pattern for pattern in patterns if fnmatchcase(name, pattern[0].lower())]
        is_as_expected = any((len(pattern) > 1) == _is_real_folder(entry) for pattern in matching)
        if matching and not (ours and is_as_expected):
            in_the_way.append(entry.name)
    _refuse_foreign(out, in_the_way)
    return list(_owned(target, patterns))


def _identity(path: Path) -> tuple[int, int] | None:
    """What all paths and links to one file have in common."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _spare_inputs(
    out: Path, replaced: Iterable[Path], inputs: Inputs, renewed: Path | None = None
) -> None:
    places = {place for path in replaced for place in (path, *path.parents)} - {renewed}
    at_risk = {_identity(place) for place in places} - {None}
    if not at_risk:
        return
    lost = [path for path in inputs if _identity(path) in at_risk]
    if lost:
        raise HybridsError(
            f"Writing {out} would replace what is being read ({some(lost)}); choose another output."
        )


@contextmanager
def _scratch(place: Path, name: str) -> Iterator[Path]:
    """Not tempfile's, which on Windows takes "access denied" for a clash and tries 2**31 names."""
    folder = place / f".{name[:40]}.partial-{os.urandom(4).hex()}"
    folder.mkdir()
    try:
        yield folder
    finally:
        # Windows cannot delete a draft that is still mapped, which must not hide the real error.
        shutil.rmtree(folder, ignore_errors=True)


def _require_writable(out: Path, folders: Iterable[Path] = ()) -> None:
    """Tries the place beside `out`, where its draft goes, and these folders."""
    try:
        target = out.resolve()
        nearest = next(filter(Path.exists, target.parents), target)
        for folder in (nearest, *folders):
            with _scratch(folder, target.name) as scratch:
                (scratch / "draft").touch()
                # Some mounted object stores can create a file but not rename it.
                (scratch / "draft").rename(scratch / target.name)
    except OSError as error:
        raise HybridsError(
            f"Cannot write {out}: {error.strerror}; choose another output."
        ) from error


def _require_force(out: Path, force: bool, action: str) -> None:
    if not force:
        raise HybridsError(
            f"{out} exists; choose another output, or {action} it with --force (force=True)."
        )


def check_file(out: Path, force: bool, *, inputs: Inputs = ()) -> None:
    """Refuse a file that cannot or must not be written, before any long work.

    `inputs` are the files being read; a folder among them stands for everything in it.
    """
    _require_writable(out)
    target = out.resolve()
    if target.exists():
        if not target.is_file():
            raise HybridsError(f"{out} exists and is not a file; choose another output.")
        _spare_inputs(out, [target], inputs)
        _require_force(out, force, "replace")


def check_output(
    out: Path, force: bool, layout: OutputFolder, *, inputs: Inputs = ()
) -> list[Path]:
    """As `check_file`, for a folder. Returns the files that will be replaced."""
    _require_writable(out)
    target = out.resolve()
    if not target.exists():
        return []
    if not target.is_dir():
        raise HybridsError(f"{out} exists and is not a folder; choose another output.")
    # The draft goes beside it, on the same disk.
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise HybridsError(
            f"{out} holds the working directory or is a mount point; choose a folder inside it."
        )
    replaced = _replaced(out, layout)
    at_risk = [
        path for path in replaced if path.relative_to(target).as_posix() not in layout.renews
    ]
    _spare_inputs(out, at_risk, inputs, target if layout.renews else None)
    if any(target.iterdir()):
        _require_force(out, force, "replace" if replaced else "add to")
    _require_writable(out, {target, *(path.parent for path in replaced)})
    return replaced


@contextmanager
def _aside(target: Path) -> Iterator[Path]:
    made = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(target.parent, target.name) as scratch:
            yield scratch / target.name
    except OSError as error:
        in_use = getattr(error, "winerror", None) in _WINDOWS_IN_USE
        advice = "; close any program or model that has it open" if in_use else ""
        raise HybridsError(f"Cannot write {target}: {error.strerror or error}{advice}.") from error
    finally:
        _remove_empty(made)  # They are empty only after a failure.


@contextmanager
def staged_file(out: Path, force: bool, *, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield a path whose file becomes `out`."""
    check_file(out, force, inputs=inputs)
    with _aside(out.resolve()) as draft:
        yield draft
        check_file(out, force, inputs=inputs)
        draft.replace(out.resolve())


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _swap(draft: Path, target: Path, replaced: list[Path], mark: Path) -> None:
    """Our old files out, then the new ones in; all or nothing. The user's files never move."""
    # Outside the scratch folder, so that a kill in between leaves the old files on disk.
    old = target.with_name(f"{target.name}.replaced-{os.urandom(4).hex()}")
    moves: list[tuple[Path, Path]] = []

    def move(source: Path, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        moves.append((source, destination))
        source.rename(destination)

    def merge(source: Path, destination: Path) -> None:
        if not os.path.lexists(destination):
            move(source, destination)
        elif source.is_dir() and _is_real_folder(destination):
            for entry in sorted(source.iterdir()):
                merge(entry, destination / entry.name)
        else:
            _refuse_foreign(target, [destination.relative_to(target)])

    names = [path.relative_to(target) for path in replaced]
    folders = {parent for name in names for parent in name.parents[:-1]}
    repairing = mark.is_file()
    try:
        if target.exists():
            mark.touch()
        for name in names:
            move(target / name, old / name)
        _remove_empty(target / folder for folder in folders)
        merge(draft, target)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                source.parent.mkdir(parents=True, exist_ok=True)
                destination.rename(source)
        _remove_empty([old, *(old / folder for folder in folders)])
        if not repairing:
            mark.unlink(missing_ok=True)
        raise
    mark.unlink(missing_ok=True)
    shutil.rmtree(old, ignore_errors=True)
    if old.exists():
        warnings.warn(f"The replaced files are still in use; delete {old} later.", stacklevel=2)


@contextmanager
def staged_folder(
    out: Path, force: bool, layout: OutputFolder, *, inputs: Inputs = ()
) -> Iterator[Path]:
    """Yield an empty folder whose files go into `out`, in place of those that `layout` owns."""
    check_output(out, force, layout, inputs=inputs)
    with _aside(out.resolve()) as draft:
        draft.mkdir()
        yield draft
        replaced = check_output(out, force, layout, inputs=inputs)
        target = out.resolve()
        _swap(draft, target, replaced, layout.swap_mark(target))
