"""Features that are kept between calls, in safetensors files under the user's cache folder.

A file holds some views of one branch for some images. Its name begins with a digest of all that
decides the branch's features, and its rows are found by digests of the pixels, so an entry is
never stale. Files are written aside and renamed, and never changed, so processes can share them
without locks. Whatever goes wrong here costs only time.
"""

import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
import timm
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import __version__
from ..contracts import Preprocessing
from .views import BranchKey, View

MOST_BYTES = 2 * 10**9
MOST_FILES = 4000
_IMAGES = "images"
_CHECKSUMS = "checksums of "
_SUFFIX = ".safetensors"
_DRAFT_SUFFIX = ".part"
# What reading a file that is damaged, or that another process has removed, can raise.
_UNREADABLE = (OSError, SafetensorError, ValueError, TypeError, IndexError)

# For the digest of an image's pixels: the file that has its features, and the row there.
Index = dict[bytes, tuple[Path, int]]


def cache_folder() -> Path | None:
    """Made if need be, and readable by its user alone. None if nothing is to be or can be kept."""
    chosen = os.environ.get("TIMM_HYBRIDS_CACHE", "")
    if chosen.lower() == "off":
        return None
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "timm_hybrids")
    try:
        # A folder of our own, so that nothing else in the chosen one is ever removed.
        folder = Path(chosen or usual).expanduser() / "timm_hybrids_features"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # This fails on another user's folder, whose files we cannot trust.
    except (OSError, RuntimeError):  # The second is for a user without a home.
        return None
    return folder


def _tensor_name(view: View) -> str:
    return f"level {view.level}, pool {view.pool}"


def _checksums(name: str, digests: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, and bound to its image and its view."""
    start = zlib.crc32(f"{name} {values.dtype} {values.shape[1:]}".encode())
    pairs = zip(digests, values, strict=True)
    return np.array([zlib.crc32(row, zlib.crc32(one, start)) for one, row in pairs], np.uint32)


class FeatureCache:
    """The kept features of images that are decoded one way, as one kind of device computes them."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self.folder = cache_folder()
        versions = [__version__, torch.__version__, timm.__version__]
        self._conditions = [*versions, device.type, preprocessing.input_size]
        self._indexes: dict[tuple[View, ...], Index] = {}
        self._bytes_written = 0

    def _key(self, branch: BranchKey) -> str | None:
        """None if this branch's features are not kept."""
        if self.folder is None:
            return None
        description: list[object] = [self._conditions, branch.channels, branch.patches]
        if branch.backbone:
            weights = branch.backbone.pretrained.digest
            if weights is None:
                return None
            description += [weights, branch.backbone.settings(depth=0)]
        return hashlib.sha256(json.dumps(description, default=repr).encode()).hexdigest()[:32]

    def _index(self, views: Sequence[View]) -> Index:
        """Of the files that have all of these views."""
        if tuple(views) in self._indexes:
            return self._indexes[tuple(views)]
        index: Index = {}
        key = self._key(views[0].branch)
        names = {_tensor_name(view) for view in views}
        for path in sorted(self._files(f"{key}-*{_SUFFIX}")) if key else ():
            try:
                with safe_open(path, "numpy") as file:
                    if names <= set(file.keys()):
                        digests = file.get_tensor(_IMAGES)
                        index |= {one.tobytes(): (path, row) for row, one in enumerate(digests)}
            except _UNREADABLE:
                _remove(path)
        self._indexes[tuple(views)] = index
        return index

    def _files(self, pattern: str) -> list[Path]:
        with suppress(OSError):
            return list(self.folder.glob(pattern)) if self.folder else []
        return []

    def load(
        self, views: Sequence[View], digests: np.ndarray
    ) -> Iterator[tuple[np.ndarray, dict[View, Tensor]]]:
        """Yields positions among these images, and their features. The views are of one branch."""
        index = self._index(views)
        by_file: dict[Path, list[tuple[int, int]]] = {}
        for position, digest in enumerate(digests):
            if digest.tobytes() in index:
                path, row = index[digest.tobytes()]
                by_file.setdefault(path, []).append((position, row))
        for path, pairs in by_file.items():
            positions, rows = np.array(pairs).T
            try:
                features = _read(path, views, rows, digests[positions])
            except _UNREADABLE:
                _remove(path)
                continue
            with suppress(OSError):
                os.utime(path)  # What is in use counts as new.
            yield positions, features

    def store(self, digests: np.ndarray, features: Mapping[View, Tensor]) -> None:
        """Keeps some views of one branch for these images."""
        key = self._key(next(iter(features)).branch)
        size = sum(values.nbytes for values in features.values())
        # A run that has filled the folder would only push out its own files.
        if self.folder is None or key is None or self._bytes_written + size > MOST_BYTES:
            return
        self._bytes_written += size
        tensors = {_IMAGES: digests}
        for view, values in features.items():
            name = _tensor_name(view)
            tensors[name] = values.numpy()
            tensors[_CHECKSUMS + name] = _checksums(name, digests, tensors[name])
        with suppress(OSError):
            handle, draft = tempfile.mkstemp(_DRAFT_SUFFIX, f"{key}-", self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(safetensors.numpy.save(tensors))
                Path(draft).replace(Path(draft).with_suffix(_SUFFIX))
            finally:
                _remove(Path(draft))

    def trim(self) -> None:
        """Removes the oldest files, until the folder is within its bounds."""
        files = []
        for path in self._files(f"*{_SUFFIX}") + self._files(f"*{_DRAFT_SUFFIX}"):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
            total += size
            if total > MOST_BYTES or count > MOST_FILES:
                _remove(path)


def _read(
    path: Path, views: Sequence[View], rows: np.ndarray, digests: np.ndarray
) -> dict[View, Tensor]:
    features = {}
    first, end = int(rows.min()), int(rows.max()) + 1
    with safe_open(path, "numpy") as file:
        for view in views:
            name = _tensor_name(view)
            values = file.get_slice(name)[first:end][rows - first]
            stored = file.get_tensor(_CHECKSUMS + name)[rows]
            if not np.array_equal(stored, _checksums(name, digests, values)):
                raise ValueError(f"{path} is damaged.")
            features[view] = torch.from_numpy(values)
    return features


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
