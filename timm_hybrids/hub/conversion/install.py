"""Installs each publisher's checkpoint that a folder or an archive holds."""

import shutil
import tarfile
import tempfile
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import IO

from ...errors import HybridsError, option, some
from ...weights.fetch import local_folder
from ...weights.filenames import WEIGHT_SUFFIXES
from ...weights.registry import RECORDS
from .convert import Converted, as_published, convert
from .opening import Choices, open_checkpoint

# The largest publication is six files, which take under 3 GB with their optimisers' state.
MOST_FILES, MOST_BYTES = 64, 16 * 2**30


def _is_checkpoint(name: str) -> bool:
    last = PureWindowsPath(name).name
    return last.endswith(WEIGHT_SUFFIXES) and not last.startswith(".")


def _require_within_limits(source: Path, sizes: Iterable[int]) -> None:
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if count > MOST_FILES or total > MOST_BYTES:
            raise HybridsError(
                f"{source} holds over {MOST_FILES} checkpoints or {MOST_BYTES >> 30} GB; name the ones to install."
            )


def _unpack(source: Path, scratch: Path) -> None:
    """Each checkpoint goes under its last name into a folder of its own, whatever path the archive gives it."""

    def copy(number: int, name: str, packed: IO[bytes] | None) -> None:
        if packed:
            (folder := scratch / f"{number:02d}").mkdir()
            with packed, (folder / PureWindowsPath(name).name).open("wb") as file:
                shutil.copyfileobj(packed, file)

    if tarfile.is_tarfile(
        source
    ):  # First, since a tar file that ends in a checkpoint also passes for a zip file.
        with tarfile.open(source) as tar:
            _require_within_limits(
                source, (member.size for member in tar if _is_checkpoint(member.name))
            )
            for number, member in enumerate(
                one for one in tar if one.isfile() and _is_checkpoint(one.name)
            ):
                copy(number, member.name, tar.extractfile(member))
        return
    with zipfile.ZipFile(source) as archive:
        entries = [
            entry
            for entry in archive.infolist()
            if _is_checkpoint(entry.filename) and not entry.is_dir()
        ]
        _require_within_limits(source, (entry.file_size for entry in entries))
        if any(entry.flag_bits & 1 for entry in entries):
            raise HybridsError(f"{source} has a password; unpack it, and name the folder.")
        for number, entry in enumerate(entries):
            copy(number, entry.filename, archive.open(entry))


@contextmanager
def _checkpoints_in(source: Path) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = source if source.is_dir() else Path(scratch)
        try:
            if not source.is_dir():
                _unpack(source, folder)
        except (
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            NotImplementedError,
        ) as error:
            raise HybridsError(
                f"Cannot unpack {source} ({error}); unpack it yourself, or get it again."
            ) from error
        files = sorted(
            file for file in folder.rglob("*") if _is_checkpoint(file.name) and file.is_file()
        )
        _require_within_limits(source, (file.stat().st_size for file in files))
        yield files


def holds_several(source: Path) -> bool:
    """Whether this is a folder or an archive. PyTorch's own files are zip archives too, and do not count."""
    if not source.is_file():
        return source.is_dir()
    with suppress(
        zipfile.BadZipFile, EOFError, zlib.error
    ):  # Reading it as a checkpoint then says what is wrong.
        if tarfile.is_tarfile(source):
            return True
        with zipfile.ZipFile(source) as archive:
            return not any(name.endswith("data.pkl") for name in archive.namelist())
    return False


def install_all(source: Path, choices: Choices, force: bool) -> list[Converted]:
    """What cannot be installed is left out with a warning, or is an error if that leaves nothing."""
    installed, problems, by_tag = [], [], defaultdict(list)
    with _checkpoints_in(source) as files:
        for file in files:
            try:
                by_tag[as_published(open_checkpoint(file, choices)).name].append(file)
            except HybridsError as error:
                problems.append(
                    f"{file.name} is left out: {str(error).replace(str(file), file.name)}"
                )
        for tag, (file, *rivals) in by_tag.items():
            if rivals:
                names = some(one.name for one in (file, *rivals))
                problems.append(
                    f"Each of {names} could be {tag}, so none is taken; install the right one alone."
                )
            elif not force and local_folder(RECORDS[tag]):
                problems.append(f"{tag} is installed already; {option('force', True)} replaces it.")
            else:
                installed.append(convert(file, None, choices, install=True, force=force))
    if not installed:
        reason = (
            problems[0] if problems else f"It has no file that ends in {some(WEIGHT_SUFFIXES, 6)}."
        )
        raise HybridsError(f"Nothing of {source} was installed. {reason}")
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return installed
