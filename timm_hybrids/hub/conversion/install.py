"""Installs each publisher's checkpoint that a folder or an archive holds."""

import shutil
import tarfile
import tempfile
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from ...errors import HybridsError, option, some
from ...weights.fetch import local_folder
from ...weights.filenames import WEIGHT_SUFFIXES
from ...weights.registry import RECORDS
from .convert import Converted, as_published, convert
from .opening import ReadingOptions, open_checkpoint

# The largest publication is six files, which take under 3 GB with their optimisers' state.
MOST_FILES = 64
MOST_BYTES = 16 * 2**30
_DAMAGED_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError)


def _last_name(path_in_archive: str) -> str:
    return PureWindowsPath(path_in_archive).name  # It splits at either kind of slash.


def _is_checkpoint(name: str) -> bool:
    name = _last_name(name)
    return name.endswith(WEIGHT_SUFFIXES) and not name.startswith(".")


def _require_within_limits(source: Path, sizes: Iterable[int]) -> None:
    """Stops at the first file past a limit, so that an endless archive is not read to its end."""
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if count > MOST_FILES or total > MOST_BYTES:
            raise HybridsError(
                f"{source} holds over {MOST_FILES} checkpoints or {MOST_BYTES // 2**30} GB; "
                "name the ones to install."
            )


def _extract(packed: IO[bytes], name: str, number: int, scratch: Path) -> None:
    """Under its last name into a folder of its own, whatever path the archive gives it."""
    folder = scratch / f"{number:02d}"
    folder.mkdir()
    with packed, (folder / _last_name(name)).open("wb") as file:
        shutil.copyfileobj(packed, file)


def _unpack_tar(source: Path, scratch: Path) -> None:
    with tarfile.open(source) as tar:
        sizes = (member.size for member in tar if _is_checkpoint(member.name))
        _require_within_limits(source, sizes)
        members = [member for member in tar if member.isfile() and _is_checkpoint(member.name)]
        for number, member in enumerate(members):
            packed = tar.extractfile(member)
            if packed:
                _extract(packed, member.name, number, scratch)


def _unpack_zip(source: Path, scratch: Path) -> None:
    with zipfile.ZipFile(source) as archive:
        entries = [
            entry
            for entry in archive.infolist()
            if _is_checkpoint(entry.filename) and not entry.is_dir()
        ]
        _require_within_limits(source, (entry.file_size for entry in entries))
        is_encrypted = any(entry.flag_bits & 1 for entry in entries)
        if is_encrypted:
            raise HybridsError(f"{source} has a password; unpack it, and name the folder.")
        for number, entry in enumerate(entries):
            _extract(archive.open(entry), entry.filename, number, scratch)


def _unpack(source: Path, scratch: Path) -> None:
    try:
        # Tar first, since a tar file that ends in a checkpoint also passes for a zip file.
        if tarfile.is_tarfile(source):
            _unpack_tar(source, scratch)
        else:
            _unpack_zip(source, scratch)
    except (*_DAMAGED_ARCHIVE, tarfile.TarError, NotImplementedError) as error:
        raise HybridsError(
            f"Cannot unpack {source} ({error}); unpack it yourself, or get it again."
        ) from error


@contextmanager
def _checkpoints_in(source: Path) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = source
        if not source.is_dir():
            folder = Path(scratch)
            _unpack(source, folder)
        files = sorted(
            file for file in folder.rglob("*") if _is_checkpoint(file.name) and file.is_file()
        )
        _require_within_limits(source, (file.stat().st_size for file in files))
        yield files


def holds_several(source: Path) -> bool:
    """Whether this is a folder or an archive. PyTorch's own files are zips, and do not count."""
    if not source.is_file():
        return source.is_dir()
    try:
        if tarfile.is_tarfile(source):
            return True
        with zipfile.ZipFile(source) as archive:
            return not any(name.endswith("data.pkl") for name in archive.namelist())
    except _DAMAGED_ARCHIVE:
        return False  # Reading it as a checkpoint then says what is wrong.


def install_all(source: Path, reading: ReadingOptions, force: bool) -> list[Converted]:
    """What cannot be installed is left out with a warning, or is an error if nothing is left."""
    installed = []
    problems = []
    with _checkpoints_in(source) as files:
        files_of_tag = defaultdict(list)
        for file in files:
            try:
                tag = as_published(open_checkpoint(file, reading)).name
            except HybridsError as error:
                reason = str(error).replace(str(file), file.name)  # Not the scratch folder's path.
                problems.append(f"{file.name} is left out: {reason}")
            else:
                files_of_tag[tag].append(file)

        for tag, candidates in files_of_tag.items():
            if len(candidates) > 1:
                names = some(file.name for file in candidates)
                problems.append(
                    f"Each of {names} could be {tag}, so none is taken; "
                    "install the right one alone."
                )
            elif local_folder(RECORDS[tag]) and not force:
                problems.append(f"{tag} is installed already; {option('force', True)} replaces it.")
            else:
                installed.append(convert(candidates[0], None, reading, install=True, force=force))

    if not installed:
        no_files = f"It has no file that ends in {', '.join(WEIGHT_SUFFIXES)}."
        reason = problems[0] if problems else no_files
        raise HybridsError(f"Nothing of {source} was installed. {reason}")
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return installed
