"""Reads a checkpoint file without running anything in it."""

import argparse
import hashlib
import json
import pickle
import re
import threading
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np
import safetensors
import torch

from ..errors import HybridsError, some
from .filenames import SHARD_INDEX
from .state_dicts import Checkpoint, unwrap

_SHARD_NAME = re.compile(r"(?P<stem>.+)-\d+-of-\d+(?P<suffix>\.\w+)")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", re.IGNORECASE)
_UNPICKLING = threading.Lock()
_RESAVE = "get it again, or save the state dict alone"
_UNPACK = "unpack it and name one checkpoint"


@dataclass(frozen=True)
class Stored:
    """The object in a file, and what the file holds beside the tensors."""

    content: object
    extras: Mapping[str, object]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _allowed_globals() -> list[Any]:
    """What trainers store beside tensors. A pair gives an object and a name that it had once."""
    rebuild_scalar = np.float64(0).__reduce__()[0]
    rebuild_array = np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.ndarray, rebuild_scalar, rebuild_array]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    allowed.append((rebuild_scalar, "numpy.core.multiarray.scalar"))
    allowed.append((rebuild_array, "numpy.core.multiarray._reconstruct"))

    # Every path is read as a pure one, which any system can make.
    path_types = {
        "PosixPath": PurePosixPath,
        "PurePosixPath": PurePosixPath,
        "WindowsPath": PureWindowsPath,
        "PureWindowsPath": PureWindowsPath,
    }
    for module in ("pathlib", "pathlib._local"):
        allowed += [(path_type, f"{module}.{name}") for name, path_type in path_types.items()]
    return allowed


def _is_safetensors(start: bytes) -> bool:
    """Eight bytes give the header's length, and the header is JSON."""
    return start[8:9] == b"{"


def _is_archive(start: bytes) -> bool:
    is_tar = start[257:262] == b"ustar"
    return is_tar or start.startswith((b"\x1f\x8b", b"Rar!", b"7z\xbc\xaf"))


def _pickle_problem(start: bytes) -> str | None:
    if start[:2] in (pickle.PROTO + b"\x04", pickle.PROTO + b"\x05") and not _is_safetensors(start):
        return (
            f"uses pickle protocol {start[1]}, which PyTorch cannot read safely; "
            "save it again with torch.save's default protocol, or as safetensors"
        )
    return None


def _zip_problem(path: Path) -> str | None:
    """torch.save writes a zip archive around one pickle."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        pickles = [name for name in names if name.endswith("data.pkl")]
        if not pickles:
            return f"is a zip archive of {some(names)}; {_UNPACK}"
        if any(name.endswith("constants.pkl") for name in names):
            return (
                "is a TorchScript program, which could run code; "
                "save its state dict alone and retry"
            )
        with archive.open(pickles[0]) as pickled:
            return _pickle_problem(pickled.read(9))


def _problem(path: Path, start: bytes) -> str | None:
    """What the file is, if it is one of the things that get downloaded in a checkpoint's place."""
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull` to get the weights"
    if _WEB_PAGE.match(start):
        return "is an HTML or XML web page; download the weights in a browser"
    if _is_archive(start):
        return f"is a tar, gzip, rar or 7z archive; {_UNPACK}"
    return _zip_problem(path) if zipfile.is_zipfile(path) else _pickle_problem(start)


def _why_not_unpickled(path: Path, file: BinaryIO) -> str:
    if zipfile.is_zipfile(path):
        file.seek(0)
        unsafe = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        if unsafe:
            return f"holds a pickled {some(unsafe)}, which could run code"
    return "is no checkpoint, is damaged, or holds objects that could run code"


def _unpickle(path: Path) -> object:
    # torch has one list of safe classes for the whole process. Leaving `safe_globals` takes out
    # whatever was named in it, even if the caller had allowed that too.
    with _UNPICKLING, path.open("rb") as file:
        already_allowed = torch.serialization.get_safe_globals()
        additions = [entry for entry in _allowed_globals() if entry not in already_allowed]
        with torch.serialization.safe_globals(additions):
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                reason = _why_not_unpickled(path, file)
    # Raised out here, so that torch's advice to load unsafely is not shown with it.
    raise HybridsError(f"{path} {reason}; {_RESAVE}.")


def _load_safetensors(path: Path) -> Stored:
    with safetensors.safe_open(path, "pt") as file:
        keys = file.keys()
        # Copies, since the tensors keep the file mapped, and Windows cannot replace a mapped file.
        tensors = {key: file.get_tensor(key).clone() for key in keys}
        return Stored(tensors, extras=file.metadata() or {})


def _load_one(path: Path) -> Stored:
    if path.is_dir():
        raise HybridsError(f"{path} is a folder, not a checkpoint file.")
    if not path.is_file():
        raise HybridsError(f"{path} is missing.")
    with path.open("rb") as file:
        start = file.read(512)
    try:
        problem = _problem(path, start)
        if problem:
            raise HybridsError(f"{path} {problem}.")
        if _is_safetensors(start):
            return _load_safetensors(path)
        content = _unpickle(path)
    except HybridsError:
        raise
    except Exception as error:  # Damaged files raise almost anything.
        raise HybridsError(
            f"{path} is damaged, cut short or no checkpoint; get it again."
        ) from error
    return Stored(content, extras=content if isinstance(content, Mapping) else {})


def shards_of(index: Path) -> list[Path]:
    try:
        file_of_tensor = json.loads(index.read_bytes())["weight_map"]
        return [index.with_name(name) for name in sorted(set(file_of_tensor.values()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise HybridsError(
            f"{index} is no index of shards beside it ({error!r}); get it again."
        ) from error


def parts_of(path: Path) -> list[Path]:
    """The files that hold a checkpoint's tensors: all its shards, given their index or any one."""
    shard = _SHARD_NAME.fullmatch(path.name)
    if shard:
        index = path.with_name(shard["stem"] + shard["suffix"] + SHARD_INDEX)
        if index.exists():
            return shards_of(index)
    return shards_of(path) if path.name.endswith(SHARD_INDEX) else [path]


def load_file(path: Path) -> Stored:
    """What a checkpoint holds, with its shards joined."""
    parts = [_load_one(part) for part in parts_of(path)]
    if len(parts) == 1:
        return parts[0]
    joined: dict[object, object] = {}
    for part in parts:
        if isinstance(part.content, Mapping):
            joined.update(part.content)
    return Stored(joined, extras={})


def read_checkpoint(path: Path, first_convs: Collection[str] = ()) -> Checkpoint:
    """The tensors of the one model in a file, under our keys."""
    stored = load_file(path)
    checkpoint = unwrap(stored.content, str(path), first_convs=first_convs)
    return replace(checkpoint, extras=stored.extras)
