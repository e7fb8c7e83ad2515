"""IDX files, in which MNIST and its relatives come."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from ...errors import HybridsError
from ..arrays import reading
from ..dataset import require_memory, require_rows


def is_idx(path: Path) -> bool:
    return bool(re.search(r"[-._]idx[13][-._]ubyte(\.gz)?$", path.name.lower()))


def upright(images: np.ndarray, path: Path) -> np.ndarray:
    """EMNIST stores each image column by column, in its IDX files and in its CSV files."""
    is_transposed = images.ndim == 3 and path.name.lower().startswith("emnist")
    return images.swapaxes(1, 2) if is_transposed else images


def read_idx(path: Path) -> np.ndarray:
    is_packed = path.suffix.lower() == ".gz"
    with reading(path), gzip.open(path) if is_packed else path.open("rb") as file:
        zero, kind, rank = struct.unpack(">HBB", file.read(4))
        if (zero, kind) != (0, 8):
            raise HybridsError(f"{path} is no IDX file of unsigned bytes.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        require_memory(math.prod(shape), str(path))
        require_rows(shape[0], str(path))
        array = np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
        if file.read(1):  # At the end, gzip checks its sum.
            raise HybridsError(f"{path} is longer than its header says; get it again.")
    return upright(array, path)
