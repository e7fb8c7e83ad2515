"""One image file to its pixel values, upright."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import HybridsError, first_line
from .dataset import MAX_PIXELS, DamagedImageError
from .pixels import Block, ImageSource

# Pillow names these but needs other programs to decode them.
_UNREADABLE = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
# For each EXIF orientation: whether rows and columns swap, then the step down and the step across.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def _formats() -> list[str]:
    """Asked anew each time, since a plugin may be registered at any moment."""
    Image.init()
    return [name for name in Image.ID if name not in _UNREADABLE]


def has_image_suffix(name: str) -> bool:
    kind = Image.registered_extensions().get(name[name.rfind(".") :].lower())
    return kind in Image.OPEN and kind not in _UNREADABLE


def is_image(path: Path) -> bool:
    """By extension, so that a damaged image is an error and not a skipped file; else by content."""
    if not path.is_file():
        return path.is_symlink() and not path.exists()
    if has_image_suffix(path.name):
        return True
    try:
        Image.open(path, formats=_formats()).close()
    except (OSError, ValueError, OverflowError, NotImplementedError, Image.DecompressionBombError):
        return False
    return True


def _raw_modes(image: Image.Image) -> list[str]:
    """How a PNG or TIFF file stores its pixels, which shows only before it is loaded."""
    tiles = getattr(image, "tile", ()) if image.format in ("PNG", "TIFF") else ()
    return [tile[3] if isinstance(tile[3], str) else tile[3][0] for tile in tiles]


def _scale_transparency(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to 8 bits but not its transparent colour."""
    colour, mode = image.info.get("transparency"), "".join(_raw_modes(image)[:1])
    if (white := {"L;2": 3, "L;4": 15}.get(mode)) and colour and colour <= white:
        image.info["transparency"] = colour * 255 // white
    elif mode == "RGB;16B" and colour:
        image.info["transparency"] = tuple(value >> 8 for value in colour)


def _low_bytes(file: IO[bytes], raw_mode: str) -> np.ndarray:
    """Of 16-bit colour Pillow keeps the high bytes. Told the opposite byte order, it gives the others."""
    image = Image.open(file, formats=["PNG", "TIFF"])
    little = raw_mode.endswith("L") or (raw_mode.endswith("N") and sys.byteorder == "little")
    swapped = raw_mode[:-1] + ("B" if little else "L")
    image.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in image.tile
    ]
    return np.asarray(image)[None, ..., :3]


def _shallow(image: Image.Image) -> Block:
    """Of an image with up to 8 bits a channel."""
    if image.mode == "La":  # Pillow has no direct way from premultiplied grey to RGBA.
        image = image.convert("LA")
    if image.has_transparency_data:
        values = np.asarray(image.convert("RGBA"))[None]
        return Block(
            values[..., :3],
            255,
            values[..., 3:] if values[..., 3].min() < 255 else None,
            from_file=True,
        )
    values = np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))
    return Block(np.atleast_3d(values)[None], 255, from_file=True)


def _block(image: Image.Image) -> Block:
    tags = getattr(image, "tag_v2", {})
    signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    if image.mode != "F" and not image.mode.startswith("I") and not signed:
        return _shallow(image)
    values = np.atleast_3d(np.asarray(image))[None]
    if signed or (image.mode == "I" and image.format not in ("PPM", "PNG")):
        return Block(values.view(np.int8) if values.itemsize == 1 else values, None, from_file=True)
    white = 1 if image.mode == "F" else 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    alpha = (
        (values != image.info["transparency"]) * np.uint8(255)
        if "transparency" in image.info
        else None
    )
    if (
        tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    ):  # White is zero; Pillow sees to that up to 8 bits.
        values = white - values
    return Block(values, white, alpha, from_file=True)


def _require_one_picture(image: Image.Image, name: str) -> None:
    """Pillow would read the first page, and drop a further band or take it for opacity."""
    if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
        raise HybridsError(
            f"{name} has several pages or frames; save each as a file, or pass PIL.ImageSequence.all_frames(image)."
        )
    tags = getattr(image, "tag_v2", {})
    bands, extra = (
        tags.get(ExifTags.Base.SamplesPerPixel, 1),
        tags.get(ExifTags.Base.ExtraSamples, (0,)),
    )
    if bands not in (1, 3) and image.mode != "CMYK" and 0 in extra:
        raise HybridsError(f"{name} has {bands} bands, and images have 1 or 3; save that many.")


def _upright(block: Block, image: Image.Image) -> Block:
    """Not ImageOps.exif_transpose, which writes the tags again and so fails on any that is malformed."""
    if (orientation := image.getexif().get(ExifTags.Base.Orientation)) not in _UPRIGHT:
        return block
    swap, down, across = _UPRIGHT[orientation]

    def turn(values: np.ndarray) -> np.ndarray:
        return (values.swapaxes(1, 2) if swap else values)[:, ::down, ::across]

    return replace(
        block, values=turn(block.values), alpha=None if block.alpha is None else turn(block.alpha)
    )


def _read(item: Path | bytes | Image.Image, name: str) -> Block:
    with ExitStack() as opened:
        if isinstance(item, Image.Image):
            image = item
        else:
            # Given a name, Pillow maps the file: that locks it on Windows, and scrambles a rotated TIFF.
            file = (
                io.BytesIO(item)
                if isinstance(item, bytes)
                else opened.enter_context(item.open("rb"))
            )
            image = Image.open(file, formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if not image.width * image.height:
            raise ValueError("it has no pixels")
        _require_one_picture(image, name)
        _scale_transparency(image)
        stored = set() if image is item else set(_raw_modes(image))
        image.load()
        block = _block(image)
        if len(stored) == 1 and (raw_mode := stored.pop())[:-1] in ("RGB;16", "RGBA;16"):
            block = replace(
                block,
                values=block.values * np.uint16(256) + _low_bytes(file, raw_mode),
                white=65535,
            )
        return _upright(block, image)


@dataclass(frozen=True)
class ImageFiles(ImageSource):
    """The images of a Dataset, from files, from their bytes, or as Pillow holds them."""

    items: Sequence[Path | bytes | Image.Image]
    names: Sequence[str]

    def blocks(self, rows: np.ndarray) -> Iterator[Block]:
        return map(self._block, map(int, rows))

    def _block(self, index: int) -> Block:
        name = self.names[index]
        try:
            return _read(self.items[index], name)
        except Image.DecompressionBombError:
            raise DamagedImageError(
                f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink it.", name
            ) from None
        except HybridsError as error:
            raise DamagedImageError(str(error), name) from None
        except (Warning, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
            reason = (
                "its format is unknown"
                if isinstance(error, UnidentifiedImageError)
                else first_line(error)
            )
            raise DamagedImageError(
                f"Cannot read the image {name} ({reason}); repair or remove it.", name
            ) from error
