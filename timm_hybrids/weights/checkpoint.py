"""Reads a checkpoint file without running anything in it."""

import argparse
import hashlib
import json
import pickle
import re
import tarfile
import threading
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors
import torch

from ..errors import HybridsError, some
from .filenames import SHARD_INDEX
from .state_dicts import Checkpoint, unwrap

_SHARD = re.compile(r"(.+)-\d+-of-\d+(\.\w+)")
_UNPICKLING = threading.Lock()
_RESAVE = "get it again, or save the state dict alone"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _allowed_globals() -> list[Any]:
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    paths = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
    paths |= {kind.__name__: kind for kind in paths.values()}
    return [
        *(argparse.Namespace, np.dtype, np.ndarray, scalar, array, *dtypes),
        (scalar, "numpy.core.multiarray.scalar"),
        (array, "numpy.core.multiarray._reconstruct"),
        *(
            (kind, f"{module}.{name}")
            for name, kind in paths.items()
            for module in ("pathlib", "pathlib._local")
        ),
    ]


def _impostor(path: Path, start: bytes) -> str | None:
    """What the file is, if it is one of the things that get downloaded in a checkpoint's place."""
    unpack = "unpack it and name one checkpoint"
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull` to get the weights"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        return "is an HTML or XML web page; download the weights in a browser"
    if (
        start.startswith((b"\x1f\x8b", b"Rar!", b"7z\xbc\xaf"))
        or start[257:262] == tarfile.GNU_MAGIC[:5]
    ):
        return f"is a tar, gzip, rar or 7z archive; {unpack}"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if not (pickles := [name for name in names if name.endswith("data.pkl")]):
                return f"is a zip archive of {some(names)}; {unpack}"
            if any(name.endswith("constants.pkl") for name in names):
                return "is a TorchScript program, which could run code; save its state dict alone and retry"
            start = archive.open(pickles[0]).read(9)
    if start[:2] in (pickle.PROTO + b"\x04", pickle.PROTO + b"\x05") and start[8:9] != b"{":
        return (
            f"uses pickle protocol {start[1]}, which PyTorch cannot read safely; "
            "save it again with torch.save's default protocol, or as safetensors"
        )
    return None


def _unpickle(path: Path) -> Any:
    # torch has one list of safe classes for the process, and leaving the context takes out whatever was named in it.
    with _UNPICKLING, path.open("rb") as file:
        theirs = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals(
            [kind for kind in _allowed_globals() if kind not in theirs]
        ):
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                file.seek(0)
                zipped = zipfile.is_zipfile(path)
                names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
    if names:
        raise HybridsError(
            f"{path} holds a pickled {some(sorted(names))}, which could run code; {_RESAVE}."
        )
    raise HybridsError(
        f"{path} is no checkpoint, is damaged, or holds objects that could run code; {_RESAVE}."
    )


def _load_one(path: Path) -> tuple[Any, Mapping[str, Any]]:
    if not path.is_file():
        raise HybridsError(
            f"{path} is {'a folder, not a checkpoint file' if path.is_dir() else 'missing'}."
        )
    with path.open("rb") as file:
        start = file.read(512)
    try:
        if reason := _impostor(path, start):
            raise HybridsError(f"{path} {reason}.")
        if start[8:9] == b"{":
            # Copies, since these tensors keep the file mapped, and Windows cannot replace a mapped file.
            with safetensors.safe_open(path, "pt") as stored:
                tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
                return tensors, stored.metadata() or {}
        content = _unpickle(path)
    except HybridsError:
        raise
    except Exception as error:  # Damaged files raise almost anything.
        raise HybridsError(
            f"{path} is damaged, cut short or no checkpoint; get it again."
        ) from error
    return content, content if isinstance(content, Mapping) else {}


def shards_of(index: Path) -> list[Path]:
    try:
        return [
            index.with_name(name)
            for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise HybridsError(
            f"{index} is no index of shards beside it ({error!r}); get it again."
        ) from error


def parts_of(path: Path) -> list[Path]:
    """The files that hold a checkpoint's tensors: all its shards, given their index or any one of them."""
    if (shard := _SHARD.fullmatch(path.name)) and (
        index := path.with_name(shard[1] + shard[2] + SHARD_INDEX)
    ).exists():
        return shards_of(index)
    return shards_of(path) if path.name.endswith(SHARD_INDEX) else [path]


def load_file(path: Path) -> tuple[Any, Mapping[str, Any]]:
    """The stored object, and what the file holds beside the tensors."""
    loaded = [_load_one(part) for part in parts_of(path)]
    if len(loaded) == 1:
        return loaded[0]
    return {
        key: value
        for stored, _ in loaded
        if isinstance(stored, Mapping)
        for key, value in stored.items()
    }, {}


def read_checkpoint(path: Path, first_convs: Collection[str] = ()) -> Checkpoint:
    stored, extras = load_file(path)
    return replace(unwrap(stored, str(path), first_convs=first_convs), extras=extras)
