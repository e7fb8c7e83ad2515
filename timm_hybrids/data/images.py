"""One image file to 8-bit pixels, as a person sees it."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageColor, ImageOps

from ..errors import HybridsError, first_line
from .dataset import MAX_PIXELS, DamagedImageError

# Pillow names these but needs other programs to decode them.
_UNREADABLE = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNREADABLE]


def is_image(path: Path) -> bool:
    """By extension, so that a damaged image is an error and not a skipped file; else by content."""
    if not path.is_file():
        return path.is_symlink()
    if Image.registered_extensions().get(path.suffix.lower()) in _formats():
        return True
    try:
        Image.open(path, formats=_formats()).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def to_bytes(values: np.ndarray, full_scale: float) -> np.ndarray:
    return np.rint(values.astype(np.float32) * (255 / full_scale)).clip(0, 255).astype(np.uint8)


def require_unit_range(low: float, high: float, what: str) -> None:
    if not (low >= -1e-3 and high <= 1 + 1e-3):
        raise HybridsError(f"{what} has float values from {low:.4g} to {high:.4g}; scale them to 0..1, without NaN.")


def flatten(image: Image.Image, background: str) -> Image.Image:
    """An L or RGB image, with transparency composited on the background."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _eight_bit(image: Image.Image, path: str, background: str) -> Image.Image:
    if image.mode != "F" and not image.mode.startswith("I"):
        return flatten(ImageOps.exif_transpose(image), background)
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    values = np.asarray(ImageOps.exif_transpose(image))
    if image.mode == "F":
        require_unit_range(values.min(), values.max(), str(path))
        return Image.fromarray(to_bytes(values, 1))
    if image.mode == "I" and image.format not in ("PPM", "PNG"):
        raise HybridsError(f"{path} has signed or 32-bit integers, whose white is unknown; save it with 8 or 16 bits.")
    pixels = to_bytes(values, 2**bits - 1)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = ImageColor.getcolor(background, "L")
    return Image.fromarray(pixels)


def _read(item: Path | Image.Image, name: str, background: str) -> Image.Image:
    with ExitStack() as opened:
        if isinstance(item, Image.Image):
            image = item
        else:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = opened.enter_context(Image.open(item, formats=_formats()))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format != "MPO" and getattr(image, "is_animated", False):
            warnings.warn(f"{name} has several frames; only the first is read.", stacklevel=2)
        return _eight_bit(image, name, background)


@dataclass(frozen=True)
class ImageFiles:
    """The images of a Dataset, from files or as Pillow holds them."""

    items: Sequence[Path | Image.Image]
    names: Sequence[str]

    def __call__(self, index: int, background: str) -> Image.Image:
        name = self.names[index]
        try:
            return _read(self.items[index], name, background)
        except Image.DecompressionBombError:
            raise DamagedImageError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink it.", name) from None
        except HybridsError as error:
            raise DamagedImageError(str(error), name) from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            message = f"Cannot read the image {name} ({first_line(error)}); repair or remove it."
            raise DamagedImageError(message, name) from error
