"""One image file to 8-bit pixels, as a person sees it."""

import io
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import HybridsError, first_line
from .dataset import MAX_PIXELS, DamagedImageError

# Pillow names these but needs other programs to decode them.
_UNREADABLE = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNREADABLE]


def has_image_suffix(name: str) -> bool:
    return "." in name and Image.registered_extensions().get(name[name.rindex(".") :].lower()) in _formats()


def is_image(path: Path) -> bool:
    """By extension, so that a damaged image is an error and not a skipped file; else by content."""
    if not path.is_file():
        return path.is_symlink() and not path.exists()
    if has_image_suffix(path.name):
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            Image.open(path, formats=_formats()).close()
    except Exception:  # Pillow's plugins raise many kinds on a file that is not theirs.
        return False
    return True


def to_bytes(values: np.ndarray, full_scale: float) -> np.ndarray:
    return np.rint(values.astype(np.float32) * (255 / full_scale)).clip(0, 255).astype(np.uint8)


def require_unit_range(low: float, high: float, what: str) -> None:
    if not (low >= -1e-3 and high <= 1 + 1e-3):
        raise HybridsError(f"{what} has float values from {low:.4g} to {high:.4g}; scale them to 0..1, without NaN.")


def flatten(image: Image.Image, background: str) -> Image.Image:
    """An L or RGB image, with transparency composited on the background."""
    if image.mode == "La":  # Pillow has no direct way from premultiplied grey to RGBA.
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _scale_transparency(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to 8 bits but not its transparent colour. The depth shows only before loading."""
    colour, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if image.format != "PNG" or colour is None or not tiles:
        return
    if (white := {"L;2": 3, "L;4": 15}.get(tiles[0][3])) and colour <= white:
        image.info["transparency"] = colour * 255 // white
    elif tiles[0][3] == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)


def _eight_bit(image: Image.Image, name: str) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    if signed or (image.mode == "I" and image.format not in ("PPM", "PNG")):
        raise HybridsError(f"{name} has signed or 32-bit integers, whose white is unknown; save it with 8 or 16 bits.")
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        require_unit_range(values.min(), values.max(), name)
    pixels = to_bytes(values, 1 if image.mode == "F" else 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # White is zero; Pillow sees to that up to 8 bits.
        pixels = 255 - pixels
    if "transparency" in image.info:
        pixels = np.dstack([pixels, (values != image.info["transparency"]) * np.uint8(255)])
    return Image.fromarray(pixels)


def _turn(image: Image.Image, name: str) -> Image.Transpose | None:
    """Not ImageOps.exif_transpose, which writes the tags again and so fails on any that is malformed."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        warnings.warn(f"{name} has damaged EXIF data, so any rotation in it is ignored.", stacklevel=2)
        return None


def _read(item: Path | bytes | Image.Image, name: str, background: str) -> Image.Image:
    with ExitStack() as opened:
        if isinstance(item, Image.Image):
            image = item
        else:
            # Given a name, Pillow maps the file: that locks it on Windows, and scrambles a rotated TIFF.
            file = io.BytesIO(item) if isinstance(item, bytes) else opened.enter_context(item.open("rb"))
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if not image.width * image.height:
            raise ValueError("it has no pixels")
        if image.format != "MPO" and getattr(image, "is_animated", False):
            warnings.warn(f"{name} has several frames; only the first is read.", stacklevel=2)
        _scale_transparency(image)
        image.load()
        turn, flat = _turn(image, name), flatten(_eight_bit(image, name), background)
        return flat.copy() if turn is None else flat.transpose(turn)


@dataclass(frozen=True)
class ImageFiles:
    """The images of a Dataset, from files, from their bytes, or as Pillow holds them."""

    items: Sequence[Path | bytes | Image.Image]
    names: Sequence[str]

    def __call__(self, index: int, background: str) -> Image.Image:
        name = self.names[index]
        try:
            return _read(self.items[index], name, background)
        except Image.DecompressionBombError:
            raise DamagedImageError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink it.", name) from None
        except HybridsError as error:
            raise DamagedImageError(str(error), name) from None
        except (Warning, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
            reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else first_line(error)
            raise DamagedImageError(f"Cannot read the image {name} ({reason}); repair or remove it.", name) from error
