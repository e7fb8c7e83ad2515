"""Every picture that we write names this program inside the file, so that it is never data."""

from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, PngImagePlugin

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KEY = "Software"
_PROGRAM = "timm_hybrids"
_MARK = f"tEXt{_KEY}\0{_PROGRAM}".encode()
# The mark follows the PNG's header and its palette, which takes at most 768 bytes.
_MARK_WITHIN = 1024


def write_picture(picture: "Image.Image | Figure", path: Path) -> None:
    """Writes a marked PNG file, whatever the suffix of `path`."""
    if isinstance(picture, Image.Image):
        text = PngImagePlugin.PngInfo()
        text.add_text(_KEY, _PROGRAM)
        picture.save(path, format="PNG", pnginfo=text)
    else:
        picture.savefig(path, dpi=100, format="png", metadata={_KEY: _PROGRAM})


def is_our_picture(path: Path) -> bool:
    """Whether any release since 0.3.0 wrote this file. It is quick enough to ask of every image."""
    with path.open("rb", buffering=0) as file:
        start = file.read(_MARK_WITHIN)
    return start.startswith(b"\x89PNG") and _MARK in start
