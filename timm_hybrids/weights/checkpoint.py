"""Reads a checkpoint file without running anything in it."""

import argparse
import hashlib
import pickle
import re
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from ..errors import HybridsError, first_line, some
from .key_maps import Tensors, find_layout, translate

_PLAIN = ("state_dict", "model", "model_state_dict", "state", "net")
_EMA = ("state_dict_ema", "model_ema", "ema_state_dict")
_PREFIX = re.compile(r"^(?:module\.|_orig_mod\.|model\.|timm_model\.)")


@dataclass
class Checkpoint:
    """Tensors under our keys, and whatever else the file held."""

    tensors: Tensors
    layout: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def require_finite(tensors: Mapping[str, Any]) -> None:
    stored = {key: value for key, value in tensors.items() if isinstance(value, Tensor) and not value.is_meta}
    if broken := [key for key, tensor in stored.items() if not tensor.isfinite().all()]:
        raise HybridsError(f"NaN or infinite weights in {some(broken)}; use a checkpoint from before the divergence.")


def _allowed_globals() -> list[Any]:
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    paths = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
    paths |= {kind.__name__: kind for kind in paths.values()}
    return [
        *(argparse.Namespace, np.dtype, np.ndarray, scalar, array, *dtypes),
        (scalar, "numpy.core.multiarray.scalar"),
        (array, "numpy.core.multiarray._reconstruct"),
        *((kind, f"{module}.{name}") for name, kind in paths.items() for module in ("pathlib", "pathlib._local")),
    ]


def _impostor(path: Path, start: bytes) -> str | None:
    """What the file is, if it is one of the things that get downloaded in a checkpoint's place."""
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull` to get the weights"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        return "is an HTML or XML web page; download the weights in a browser"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("data.pkl") for name in archive.namelist()):
                return f"is a zip archive of {some(archive.namelist())}; unpack it and name one checkpoint"
    elif start.startswith(b"\x1f\x8b") or start[257:262] == tarfile.GNU_MAGIC[:5]:
        return "is a tar or gzip archive; unpack it and name one checkpoint"
    return None


def _load(path: Path) -> tuple[Any, Mapping[str, Any]]:
    """The stored object and the file's metadata."""
    if not path.is_file():
        raise HybridsError(f"{path} is {'a folder, not a checkpoint file' if path.is_dir() else 'missing'}.")
    with path.open("rb") as file:
        start = file.read(512)
    if reason := _impostor(path, start):
        raise HybridsError(f"{path} {reason}.")
    try:
        if start[8:9] == b"{":
            with safetensors.safe_open(path, "pt") as stored:
                return {key: stored.get_tensor(key) for key in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
        with torch.serialization.safe_globals(_allowed_globals()), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True), {}
    except Exception as error:  # Damaged files raise almost anything.
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise HybridsError(
                f"{path} holds a pickled {refused[1]}, which could run code; save the state dict alone and retry."
            ) from None
        detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).split('. ')[0]})"
        raise HybridsError(f"{path} is damaged, cut short or no checkpoint{detail}; get it again.") from None


def _strip_prefixes(tensors: Mapping[str, Tensor]) -> Tensors:
    stripped = {key.replace("._orig_mod.", "."): tensor for key, tensor in tensors.items()}
    while stripped and all(_PREFIX.match(key) for key in stripped):
        stripped = {_PREFIX.sub("", key): tensor for key, tensor in stripped.items()}
    return stripped


def unwrap(stored: Any, origin: str, *, ema: bool = False) -> Checkpoint:
    """Find the state dict among the usual wrappers and give it our keys."""
    extras = stored if isinstance(stored, Mapping) else {}
    if ema and not any(extras.get(key) for key in _EMA):
        raise HybridsError(f"{origin} has no EMA weights; leave out --ema.")
    wrappers = (*_EMA, *_PLAIN) if ema else _PLAIN
    for _ in range(3):
        if isinstance(stored, Mapping):
            stored = next((stored[key] for key in wrappers if isinstance(stored.get(key), Mapping)), stored)
    if not isinstance(stored, Mapping) or not stored:
        raise HybridsError(f"{origin} holds no state dict.")
    if strays := [key for key, value in stored.items() if not (isinstance(key, str) and isinstance(value, Tensor))]:
        mend = " It has EMA weights only: pass --ema." if any(key in stored for key in _EMA) else ""
        raise HybridsError(f"{origin} holds no state dict under a known name, but {some(strays)}.{mend}")
    tensors = _strip_prefixes(stored)
    require_finite(tensors)
    layout = find_layout(tensors)
    return Checkpoint(translate(tensors, layout), layout.name, extras) if layout else Checkpoint(tensors, None, extras)


def read_checkpoint(path: Path, *, ema: bool = False) -> Checkpoint:
    stored, metadata = _load(path)
    checkpoint = unwrap(stored, str(path), ema=ema)
    checkpoint.extras = metadata or checkpoint.extras
    return checkpoint
