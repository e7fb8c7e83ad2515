"""A folder of maps: one grey PNG for each image."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from .files import OutputFolder
from .marks import is_our_picture, write_picture


def _is_ours(folder: Path) -> bool:
    return all(map(is_our_picture, folder.glob("*.map.png")))


MAPS = OutputFolder(("*.map.png",), _is_ours)


def write_maps(folder: Path, stems: Sequence[str], maps: Iterable[np.ndarray]) -> None:
    """`maps` hold bytes. The number in front of each file's name keeps like stems apart."""
    digits = len(str(len(stems)))
    for number, (stem, shades) in enumerate(zip(stems, maps, strict=True)):
        write_picture(Image.fromarray(shades), folder / f"{number:0{digits}d}_{stem}.map.png")
